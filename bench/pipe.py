#!/usr/bin/env python3
"""Races `pagepass pipe` against pv and tee, by the CPU time of that one process."""

import os
import subprocess
import time
from pathlib import Path

import copying
import rig

WORKLOADS = ["file", "pipe", "tee-file", "tee-fifo"]


def contestants(workload: str, pagepass: str, tee: Path) -> dict[str, list[str]]:
    if workload.startswith("tee"):
        return {"pagepass": [pagepass, "pipe", "--tee", str(tee)], "tee": ["tee", str(tee)]}
    return {"pagepass": [pagepass, "pipe"], "pv": ["pv", "-q"], "pv-1M": ["pv", "-qB1M"]}


def measure(command: list[str], workload: str, source: Path, tee: Path) -> rig.Sample:
    """Runs `cat SOURCE | COMMAND | cat`; for `file`, the command reads the source itself."""
    tee.unlink(missing_ok=True)
    machine, start = rig.machine_seconds(), time.perf_counter()
    others = []
    if workload == "tee-fifo":
        os.mkfifo(tee)
        others.append(subprocess.Popen(["cat", tee], stdout=subprocess.DEVNULL))
    if workload == "file":
        racer = subprocess.Popen([*command, source], stdout=subprocess.PIPE)
    else:
        others.append(subprocess.Popen(["cat", source], stdout=subprocess.PIPE))
        racer = subprocess.Popen(command, stdin=others[-1].stdout, stdout=subprocess.PIPE)
    others.append(subprocess.Popen(["cat"], stdin=racer.stdout, stdout=subprocess.DEVNULL))
    _, status, usage = os.wait4(racer.pid, 0)
    if status or any(other.wait() for other in others):
        raise SystemExit(f"{command} failed")
    per_gibibyte = 1000 * (1 << 30) / source.stat().st_size
    return {
        "cpu ms/GiB": (usage.ru_utime + usage.ru_stime) * per_gibibyte,
        "machine ms/GiB": (rig.machine_seconds() - machine) * per_gibibyte,
        "ms/GiB": (time.perf_counter() - start) * per_gibibyte,
    }


def race(workload: str, pagepass: str, source: Path, rounds: int) -> None:
    tee = source.with_name("tee")
    commands = contestants(workload, pagepass, tee)
    medians = rig.race(
        list(commands), rounds, lambda name: measure(commands[name], workload, source, tee)
    )
    rig.report(workload, medians, "cpu ms/GiB", set(commands) - {"pagepass"})
    tee.unlink(missing_ok=True)


def main() -> None:
    parser = rig.arguments(__doc__, WORKLOADS)
    parser.add_argument("--mebibytes", type=int, default=1024)
    parser.add_argument("--keep", action="store_true", help="leave the data for another run")
    args = parser.parse_args()
    pagepass = rig.pagepass(args.pagepass)
    source = copying.large_file(copying.root("disk"), args.mebibytes)
    copying.warm(source)
    for workload in args.workloads:
        race(workload, pagepass, source, args.rounds)
    if not args.keep:
        source.unlink()


if __name__ == "__main__":
    main()
