"""Races for small differences: every contestant stays up, and they take many short turns.

A shared machine's speed drifts by more than the differences, so each round gives its own ratio.
"""

import contextlib
import random
import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence

from rig import Sample, cpu_seconds, machine_seconds
from workload import Workload

Measure = Callable[[], Sample]


def warmed(load: Workload, pid: int, port: int, seconds: float) -> Measure:
    """Checks and warms a server, and returns what takes one turn of it."""

    def measure() -> Sample:
        cpu, machine = cpu_seconds(pid), machine_seconds()
        output = subprocess.check_output(load.command(port, seconds))
        cpu, machine = cpu_seconds(pid) - cpu, machine_seconds() - machine
        _, received, elapsed, _ = map(float, output.split())
        responses = received / load.size
        return {
            "req/s": responses / elapsed,
            "us CPU": cpu / responses * 1e6,
            "us machine": machine / responses * 1e6,
        }

    load.check_bodies(port)
    measure()
    return measure


def paired(
    title: str,
    rounds: int,
    names: Sequence[str],
    start: Callable[[str], Iterator[Measure]],
    cost: str,
) -> None:
    """Prints medians, and each one's cost over the first's: the median and quartiles by round."""
    runs: dict[str, list[Sample]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        turns = {
            name: stack.enter_context(contextlib.contextmanager(start)(name)) for name in names
        }
        for _ in range(rounds):
            for name in random.sample(list(names), len(names)):
                runs[name].append(turns[name]())
    for name, rows in runs.items():
        medians = (f"{statistics.median(row[key] for row in rows):10.2f} {key}" for key in rows[0])
        ratios = [row[cost] / first[cost] for row, first in zip(rows, runs[names[0]], strict=True)]
        low, middle, high = statistics.quantiles(ratios * 2, method="inclusive")
        spread = f"{middle:.2f}x the cost of {names[0]} ({low:.2f} to {high:.2f})"
        print(f"{title:8} {name:15} {' '.join(medians)}  {spread}", flush=True)
