#!/usr/bin/env python3
"""Races `pagepass sync` against rsync, on one machine and over ssh on loopback. Needs root.

Over ssh, pagepass ends with everything on the disk, so every contestant there ends synced.
"""

import argparse
import functools
import itertools
import os
import random
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path

import copying
import link
import remote_copy
import rig
from copying import MIB, sh

WORKLOADS = ["unchanged", "changed", "first", "blocks", "inplace", "insert", "million"]
HOST = "127.0.0.1"


def loopback_bytes() -> int:
    """All that has crossed this network namespace's loopback, both ways and with headers."""
    rows = (row.split() for row in Path("/proc/net/dev").read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo:")


def prepare(
    workload: str, base: Path, copy: Path, args: argparse.Namespace
) -> tuple[Path, Callable[[], object]]:
    """Returns the source, and what makes `copy` out of date before each run."""
    rng = random.Random(0)
    if workload in ("blocks", "inplace", "insert"):
        # No block may occur twice, or the changed ones would be found elsewhere in the file.
        size = args.mebibytes * MIB // (4 if workload == "insert" else 1)
        noise = f'head -c {size} /dev/urandom > "$0"'
        source = copying.made(base / f"noise-{size}", lambda path: sh("sh", "-c", noise, path))

        def scribble() -> None:
            with copy.open("r+b") as file:
                for block in rng.sample(range(source.stat().st_size // 4096), 100):
                    os.pwrite(file.fileno(), rng.randbytes(4096), block * 4096)
            os.utime(copy, (0, 0))

        if workload == "insert":
            return source, lambda: sh("sh", "-c", 'tail -c +61 "$0" > "$1"', source, copy)
        sh("cp", source, copy)
        return source, scribble
    if workload == "first":
        return copying.small_files(base, args.files // 5), lambda: sh("rm", "-rf", copy)
    source = copying.small_files(base, args.files, largest=1024)
    sh(args.binary, "copy", "-a", source, copy)

    def spoil() -> None:
        for index in rng.sample(range(args.files), args.files // 100 * (workload == "changed")):
            (copy / f"{index // 3000}/{index // 100}/file-{index}").write_bytes(b"old")

    return source, spoil


def race(workload: str, config: str, args: argparse.Namespace) -> None:
    base = copying.root(args.file_system)
    scratch = Path(tempfile.mkdtemp(prefix="out-", dir=base))
    copy = scratch / "copy"
    source, spoil = prepare(workload, base, copy, args)
    flags = ["-a", "--inplace"] if workload == "inplace" else ["-a", "--delete"]
    flags += ["-e", f"ssh -F {config}"]
    commands = {
        "pagepass": [args.binary, "sync", *flags, "--remote-path", args.binary],
        "rsync": ["rsync", *flags, f"--rsync-path={sh('which', 'rsync')}"],
    }

    def measure(way: str, name: str) -> rig.Sample:
        there = f"{HOST}:{copy}" if way == "ssh" else str(copy)
        if name == "pagepass-copy":
            remote = [*flags[2:], "--remote-path", args.binary] if way == "ssh" else []
            command = [args.binary, "copy", "-a", *remote, str(source), there]
        else:
            command = [*commands[name], f"{source}/" if source.is_dir() else str(source), there]
        spoil()
        sh("sync", "-f", base)
        flush = f" && sync -f {shlex.quote(str(base))}" if way == "ssh" else ""
        before = loopback_bytes()
        sample = copying.timed(["sh", "-c", shlex.join(command) + flush])
        del sample["cpu s"]
        if way == "ssh":
            sample["MiB sent"] = (loopback_bytes() - before) / MIB
        if args.check:
            copying.check(source, copy)
        return sample

    names = [*commands, *(["pagepass-copy"] if workload == "first" else [])]
    for way in args.ways if args.rounds else []:
        medians = rig.race(names, args.rounds, functools.partial(measure, way))
        rig.report(f"{workload} {way}", medians, "s", ["rsync"])
    sh("rm", "-r", scratch)


def scaling(config: str, args: argparse.Namespace) -> None:
    """Time per file and the peak memory of the largest process, for empty files on tmpfs."""
    base = copying.root("tmpfs")
    copy, near, far = base / "copy", base / "near", base / "far"
    for count, way in itertools.product((100_000, 1_000_000), args.ways):
        source = copying.small_files(base, count, largest=0)
        command = ["time", "-f%M", "-o", near, args.binary, "sync", "-a", "--delete"]
        command += ["-e", f"ssh -F {config}", "--remote-path"]
        command += [f"/usr/bin/time -f%M -o {far} {args.binary}", f"{source}/"]
        for run in ("first", "second") if args.rounds else ():
            far.write_text("0")
            seconds = copying.timed([*command, f"{HOST}:{copy}" if way == "ssh" else copy])["s"]
            peak = max(int(end.read_text() or 0) for end in (near, far)) / 1024
            each = seconds / count * 1e6
            print(
                f"{count:9} files  {way:5} {run:6} {each:6.2f} us each  {peak:5.1f} MiB", flush=True
            )
        sh("rm", "-rf", copy)


def main() -> None:
    parser = rig.arguments(__doc__, WORKLOADS)
    parser.add_argument("--file-system", default="disk", choices=list(copying.ROOTS))
    parser.add_argument("--ways", nargs="+", default=["local", "ssh"], choices=["local", "ssh"])
    parser.add_argument("--files", type=int, default=200_000)
    parser.add_argument("--mebibytes", type=int, default=4096)
    parser.add_argument("--check", action="store_true", help="compare each copy with its source")
    parser.add_argument("--keep", action="store_true", help="leave the data for another run")
    args = parser.parse_args()
    args.binary = rig.pagepass(args.pagepass)
    link.enter_private_network()
    try:
        with (
            tempfile.TemporaryDirectory() as keys,
            remote_copy.far_end(HOST, Path(keys), []) as (config, _),
        ):
            for workload in args.workloads:
                if workload == "million":
                    scaling(config, args)
                else:
                    race(workload, config, args)
    finally:
        if not args.keep:
            copying.clean()


if __name__ == "__main__":
    main()
