#!/usr/bin/env python3
"""Races `pagepass copy` against cp, cpz, xcp, fcp and dd. Cold caches and XFS need root."""

import argparse
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import copying
import rig
from copying import sh

WORKLOADS = ["small", "source", "overwrite", "large", "direct", "million"]
Commands = dict[str, list[str]]


def contestants(workload: str, pagepass: str) -> Commands:
    """Commands that end in SOURCE and DESTINATION, with any peer that is installed."""
    ours = [pagepass, "copy", "-q"]

    def dd(flags: str) -> list[str]:
        return ["sh", "-c", f'exec dd if="$0" of="$1" status=none {flags}']

    trees = {"cp": ["cp", "-rT"], "cpz": ["cpz", "-f"], "xcp": ["xcp", "-rT", "--no-progress"]}
    ours_twice = {"pagepass": [*ours, "-rT"], "pagepass-inplace": [*ours, "-rT", "--inplace"]}
    commands = {
        "small": {**ours_twice, **trees, "fcp": ["fcp"]},
        "source": {"pagepass": [*ours, "-rT"], **trees, "fcp": ["fcp"]},
        # fcp refuses a destination that exists.
        "overwrite": {**ours_twice, **trees},
        "large": {"pagepass": ours, **trees, "fcp": ["fcp"], "read-write": dd("bs=128K")},
        "direct": {
            "pagepass": [*ours, "--direct"],
            "dd-1M": dd("bs=1M iflag=direct oflag=direct"),
            "dd-16M": dd("bs=16M iflag=direct oflag=direct"),
        },
    }[workload]
    return {name: command for name, command in commands.items() if shutil.which(command[0])}


def source_for(workload: str, base: Path, args: argparse.Namespace) -> Path:
    if workload == "source":
        return copying.source_tree(base, args.source_tree)
    if workload in ("large", "direct"):
        return copying.large_file(base, args.mebibytes)
    return copying.small_files(base, args.files)


def race(workload: str, file_system: str, cache: str, args: argparse.Namespace) -> None:
    base = copying.root(file_system)
    source = source_for(workload, base, args)
    commands = contestants(workload, args.binary)
    names = [name for name in commands if not args.tools or name in args.tools]
    if args.rounds == 0:
        return
    # Trees on a disk are removed only afterwards: ext4 avoids inodes that were just freed, which
    # would slow down whoever comes next.
    scratch, serial = Path(tempfile.mkdtemp(prefix="out-", dir=base)), itertools.count()
    if workload == "overwrite":
        sh(args.binary, "copy", "-r", source, scratch / "old")
    if cache == "hot" and file_system != "tmpfs" and workload != "direct":
        copying.warm(source)

    def measure(name: str) -> rig.Sample:
        copy = scratch / ("old" if workload == "overwrite" else str(next(serial)))
        if cache == "cold":
            copying.drop_caches()
        else:
            sh("sync", "-f", base)
        sample = copying.timed([*commands[name], source, copy])
        if args.check:
            copying.check(source, copy)
        if source.is_file() or (file_system == "tmpfs" and workload != "overwrite"):
            sh("rm", "-r", copy)
        return sample

    peers = [name for name in names if not name.startswith("pagepass")]
    rig.report(
        f"{workload} {file_system} {cache}", rig.race(names, args.rounds, measure), "s", peers
    )
    if not args.keep or file_system == "tmpfs":
        sh("rm", "-r", scratch)


def scaling(args: argparse.Namespace) -> None:
    """Time per file and peak memory, for empty files on tmpfs."""
    base = copying.root("tmpfs")
    for count in (args.files, 10 * args.files):
        source, peak = copying.small_files(base, count, largest=0), base / "peak"
        if args.rounds > 0:
            command = ["time", "-f%M", "-o", peak, args.binary, "copy", "-r", source, base / "out"]
            micros = copying.timed(command)["s"] / count * 1e6
            print(f"{count:9} files  {micros:.2f} us each  {int(peak.read_text()) / 1024:.1f} MiB")
            sh("rm", "-r", base / "out")


def main() -> None:
    parser = rig.arguments(__doc__, WORKLOADS)
    systems = list(copying.ROOTS)
    parser.add_argument("--file-systems", nargs="+", default=systems, choices=systems)
    parser.add_argument("--caches", nargs="+", default=["hot", "cold"], choices=["hot", "cold"])
    parser.add_argument("--tools", nargs="+", help="race only these")
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--mebibytes", type=int, default=4096)
    parser.add_argument("--source-tree", type=Path, default=Path.home() / ".cargo/registry/src")
    parser.add_argument("--check", action="store_true", help="compare each copy with its source")
    parser.add_argument("--keep", action="store_true", help="leave the data for another run")
    args = parser.parse_args()
    args.binary = rig.pagepass(args.pagepass)
    os.umask(0o022)
    try:
        for workload in args.workloads:
            if workload == "million":
                scaling(args)
                continue
            for file_system, cache in itertools.product(args.file_systems, args.caches):
                # tmpfs has no disk behind it, and a direct copy has no cache.
                is_direct = workload == "direct"
                if file_system == "tmpfs" and (cache == "cold" or is_direct):
                    continue
                if not (is_direct and cache != args.caches[0]):
                    race(workload, file_system, cache, args)
    finally:
        if not args.keep:
            copying.clean()


if __name__ == "__main__":
    main()
