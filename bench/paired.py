"""Races for small differences: every contestant stays up, and they take many short turns.

A shared machine's speed drifts by more than the differences, so each round gives its own ratio.
"""

import contextlib
import random
import statistics
from collections.abc import Callable, Iterator, Sequence

from rig import Sample, medians_of, record
from workload import Workload

Measure = Callable[[], Sample]


def warmed(load: Workload, pid: int, port: int, seconds: float) -> Measure:
    """Checks and warms a server, and returns what takes one turn of it."""
    load.check_bodies(port)
    load.warm_up(port)
    return lambda: load.sample(pid, port, seconds)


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
    medians = medians_of(runs)
    for name, rows in runs.items():
        figures = " ".join(f"{value:10.2f} {key}" for key, value in medians[name].items())
        ratios = [row[cost] / first[cost] for row, first in zip(rows, runs[names[0]], strict=True)]
        low, middle, high = statistics.quantiles(ratios * 2, method="inclusive")
        spread = f"{middle:.2f}x the cost of {names[0]} ({low:.2f} to {high:.2f})"
        print(f"{title:8} {name:15} {figures}  {spread}", flush=True)
    record(title, medians, cost, names[1:])
