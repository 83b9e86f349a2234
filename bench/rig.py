"""What the races share: a server on one core, its CPU time, shuffled rounds, and the table."""

import argparse
import contextlib
import json
import math
import os
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = Path(tempfile.gettempdir()) / "pagepass-bench"
SERVER_CORE, CLIENT_CORE = (str(core) for core in sorted(os.sched_getaffinity(0))[:2])

RESULTS = "PAGEPASS_BENCH_RESULTS"
"""The variable that names a file to which each race appends its verdict."""

Sample = dict[str, float]
"""One run's figures by column name."""


def arguments(
    about: str | None, workloads: Iterable[str], has_rounds: bool = True
) -> argparse.ArgumentParser:
    """The flags that every race takes."""
    names = list(workloads)
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--pagepass", type=Path, help="the binary to race (default: build one)")
    parser.add_argument("--workloads", nargs="+", default=names, choices=names)
    if has_rounds:
        parser.add_argument("--rounds", type=int, default=5)
        parser.add_argument("--seconds", type=float, default=1.5, help="the length of a round")
    WORK.mkdir(exist_ok=True)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return parser


def level_network() -> None:
    """Runs this program again in a network namespace where every socket uses Reno.

    pagepass chooses Reno on loopback where the default is BBR, and its peers cannot.
    """
    control = Path("/proc/sys/net/ipv4/tcp_congestion_control")
    if control.read_text().startswith("bbr"):
        setup = f'ip link set lo up && echo reno >{control} && exec "$@"'
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        again = [sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--net", *user, "sh", "-c", setup, "-", *again])


def pagepass(given: Path | None) -> str:
    """The binary that was asked for, or a fresh release build."""
    if given:
        return str(given.resolve())
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=HERE.parent, check=True)
    return str(HERE.parent / "target/release/pagepass")


def tool(name: str, library: str | None = None) -> str:
    """Compiles NAME.c if it changed, and returns the program's path."""
    source, program = HERE / f"{name}.c", WORK / name
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        flags = ["-O2", "-Wall", "-Wextra", "-Werror"]
        if library:
            found = ["pkg-config", "--cflags", "--libs", library]
            flags += subprocess.check_output(found, text=True).split()
        subprocess.run(["gcc", "-o", program, source, *flags], check=True)
    return str(program)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def written(name: str, text: str) -> str:
    """Writes a file in the work directory, and returns its path."""
    (WORK / name).write_text(text)
    return str(WORK / name)


def pinned(core: str, command: Sequence[object]) -> list[str]:
    return ["taskset", "-c", core, *map(str, command)]


@contextlib.contextmanager
def running(command: Sequence[object], port: int, core: str = SERVER_CORE) -> Iterator[int]:
    """Runs a server on one core until the block ends; yields its pid once it listens."""
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(pinned(core, command), stdout=log, stderr=log)
        try:
            for _ in range(1000):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.005)
            else:
                log.seek(0)
                raise SystemExit(f"{command[0]} did not start: {log.read()}")
            yield server.pid
        finally:
            server.terminate()
            try:
                server.wait(3)
            except subprocess.TimeoutExpired:
                server.kill()


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    found = [pid]
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            for child in (task / "children").read_text().split():
                found += family(int(child))
    return found


def cpu_seconds(pid: int) -> float:
    """CPU time of a process and its descendants, threads that have ended included."""
    total = 0.0
    for member in family(pid):
        with contextlib.suppress(OSError):
            total += time.clock_gettime(~member << 3 | 2)  # what clock_getcpuclockid returns
    return total


def machine_seconds() -> float:
    """Busy time of all cores: the client's too, and kernel work that no process is charged for."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def memory_bytes(pid: int, field: str = "RssAnon") -> int:
    """A memory figure of /proc/PID/status, summed over a process and its descendants."""
    return sum(
        int(line.split()[1]) << 10
        for member in family(pid)
        for line in Path(f"/proc/{member}/status").read_text().splitlines()
        if line.startswith(f"{field}:")
    )


def race(names: Sequence[str], rounds: int, measure: Callable[[str], Sample]) -> dict[str, Sample]:
    """Measures each contestant once a round, in shuffled order, and returns the medians."""
    runs: dict[str, list[Sample]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in random.sample(list(names), len(names)):
            runs[name].append(measure(name))
    return medians_of(runs)


def medians_of(runs: dict[str, list[Sample]]) -> dict[str, Sample]:
    """Each contestant's median, once every round has been scaled to the speed of a typical one.

    A shared machine's speed drifts by more than the contestants differ.
    """
    medians: dict[str, Sample] = {name: {} for name in runs}
    for column in dict.fromkeys(column for rows in runs.values() for column in rows[0]):
        table = {
            name: [r[column] for r in rows] for name, rows in runs.items() if column in rows[0]
        }
        rounds = list(zip(*table.values(), strict=True))
        can_scale = all(0 < value < math.inf for values in rounds for value in values)
        levels = [statistics.geometric_mean(values) if can_scale else 1 for values in rounds]
        for name, values in table.items():
            shares = [value / level for value, level in zip(values, levels, strict=True)]
            medians[name][column] = statistics.median(shares) * statistics.median(levels)
    return medians


def report(title: str, medians: dict[str, Sample], cost: str, peers: Iterable[str]) -> None:
    """Prints a row per contestant, ending in how many times cheaper it is than the best peer."""
    rivals = [name for name in peers if name in medians]
    best = min(rivals, key=lambda name: medians[name][cost], default=None)
    for name, sample in medians.items():
        figures = "  ".join(f"{value:10.2f} {column}" for column, value in sample.items())
        ratio = ""
        if best and sample[cost]:
            ratio = f"  {medians[best][cost] / sample[cost]:5.2f}x best peer"
        print(f"{title:12} {name:18} {figures}{ratio}", flush=True)
    record(title, medians, cost, rivals)


def record(title: str, medians: dict[str, Sample], cost: str, peers: Sequence[str]) -> None:
    """Hands a race's figures to `all.py`, if that is who asked for them."""
    if RESULTS in os.environ:
        with open(os.environ[RESULTS], "a") as results:
            print(json.dumps([title, cost, medians, peers]), file=results)
