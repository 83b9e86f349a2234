#!/usr/bin/env python3
"""Races `pagepass serve` against nginx, lighttpd and h2o: a server on one core, load on another.

Needs gcc, iproute2, and on PATH the peers that docs/performance.md names. slow-disk also needs
libfuse3-dev, and 200k-cold needs root.
"""

import contextlib
import http.client
import os
import socket
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import rig
from copying import drop_caches, warm
from rig import CLIENT_CORE, WORK, Sample, memory_bytes, pinned
from servers import PEERS, serving
from workload import ROOT, Workload

KIB, MIB = 1 << 10, 1 << 20

WORKLOADS = {
    "1k": Workload(KIB),
    "4k": Workload(4 * KIB),
    "8k": Workload(8 * KIB),
    "16k": Workload(16 * KIB),
    "32k": Workload(32 * KIB),
    "64k": Workload(64 * KIB),
    "10k-files": Workload(4 * KIB, files=10_000),
    "200k-files": Workload(4 * KIB, files=200_000),
    "1m": Workload(MIB, connections=16),
    "64m": Workload(64 * MIB, connections=4),
    "close": Workload(4 * KIB, connections=16, depth=0),
    "pipelined": Workload(KIB, connections=16, depth=16),
}
PROBE = Workload(4 * KIB, connections=4)
"""The small requests whose latency is watched while the server has something else to do."""


class Run(NamedTuple):
    """One server, once."""

    name: str
    ours: str
    seconds: float

    def probe(self, port: int) -> Sample:
        PROBE.make_files()
        output = subprocess.check_output(PROBE.command(port, self.seconds))
        responses, _, elapsed, p99 = map(float, output.split())
        return {"small req/s": responses / elapsed, "us p99": p99}


@contextlib.contextmanager
def beside(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a second client during the block."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        try:
            time.sleep(0.1)
            yield client
        finally:
            client.kill()


def mix(run: Run) -> Sample:
    """Small requests beside four downloads of 64 MiB."""
    bulk = WORKLOADS["64m"]
    bulk.make_files()
    with (
        serving(run.name, run.ours) as (_, port),
        beside(bulk.command(port, run.seconds + 0.1)) as downloads,
    ):
        small = run.probe(port)
        _, received, elapsed, _ = map(float, downloads.communicate()[0].split())
    return small | {"bulk GB/s": received / elapsed / 1e9}


def fetching(port: int, path: str) -> list[str]:
    """Asks for a path over and over, and discards the replies."""
    url = f"http://localhost:{port}{path}?[1-100000]"
    return pinned(CLIENT_CORE, ["sh", "-c", 'exec curl -sf "$0" >/dev/null', url])


def slow_disk(run: Run) -> Sample:
    """Small requests beside a download from a file system that takes 20 ms over every call."""
    mount = ROOT / "slow"
    mount.mkdir(parents=True, exist_ok=True)
    subprocess.run([rig.tool("slowfs", "fuse3"), mount, "-o", "allow_other"], check=True)
    try:
        with serving(run.name, run.ours) as (_, port):
            alone = run.probe(port)["us p99"]
            with beside(fetching(port, "/slow/cold.bin")) as download:
                try:
                    sample = run.probe(port)
                except subprocess.CalledProcessError:
                    sample = {"small req/s": 0, "us p99": float("inf")}  # starved
                if download.poll() is not None:
                    raise SystemExit(f"{run.name} did not serve the slow file")
        return sample | {"us p99 alone": alone}
    finally:
        subprocess.run(["fusermount3", "-uz", mount], check=True)


def listing(run: Run) -> Sample:
    """Small requests beside listings of 100,000 entries. Only pagepass is set up to list."""
    folder = Workload(0, files=100_000)
    folder.make_files()
    with serving(run.name, run.ours) as (_, port):
        alone = run.probe(port)["us p99"]
        with beside(fetching(port, f"{folder.folder}/")):
            sample = run.probe(port)
        start = time.monotonic()
        if get(port, f"{folder.folder}/").read().count(b".bin</a>") != folder.files:
            raise SystemExit("the listing is not whole")
        return sample | {"us p99 alone": alone, "ms a listing": (time.monotonic() - start) * 1e3}


def get(port: int, path: str) -> http.client.HTTPResponse:
    client = http.client.HTTPConnection("localhost", port)
    client.request("GET", path)
    return client.getresponse()


def idle(run: Run) -> Sample:
    """The memory that 15,000 connections add, each idle after one request."""
    count, workload = 15_000, WORKLOADS["1k"]
    workload.make_files()
    request = f"GET {workload.folder}/0.bin HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    with serving(run.name, run.ours) as (pid, port), contextlib.ExitStack() as clients:
        workload.check_bodies(port)
        before = memory_bytes(pid)
        for number in range(count):
            # Several source addresses, so that finding a free port stays quick.
            source = (f"127.0.0.{2 + number % 16}", 0)
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port), 5, source))
            client.sendall(request)
            if not client.recv(4096).startswith(b"HTTP/1.1 200"):
                raise SystemExit(f"{run.name} refused connection {number}")
        return {"bytes each": (memory_bytes(pid) - before) / count}


def file_size(run: Run) -> Sample:
    """Peak memory after a download of 1 MiB, and after one of 4 GiB."""
    WORKLOADS["1m"].make_files()
    with open(ROOT / "4g.bin", "wb") as sparse:
        sparse.truncate(4 << 30)
    peaks = {}
    with serving(run.name, run.ours) as (pid, port):
        for label, path in [("1 MiB", f"{WORKLOADS['1m'].folder}/0.bin"), ("4 GiB", "/4g.bin")]:
            url = f"http://localhost:{port}{path}"
            subprocess.run(["curl", "-sf", "-o", os.devnull, url], check=True)
            peaks[f"MiB after {label}"] = memory_bytes(pid, "VmHWM") / MIB
    (ROOT / "4g.bin").unlink()
    return peaks


def loads(
    workload: Workload, entrants: list[str], options: Namespace, is_cold: bool = False
) -> dict[str, Sample]:
    """Keeps every server running and loads them in turn, in many short rounds: a shared machine's
    speed drifts from one second to the next, and this way it drifts for all of them alike."""
    workload.make_files()
    PROBE.make_files()
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(serving(name, options.pagepass, workload.files))
            for name in entrants
        }
        # One pass over all the files, so that the kernel's caches are warm for whoever is first.
        if not is_cold:
            warm(ROOT / workload.folder[1:])
        for _, port in servers.values():
            workload.warm_up(port)

        def turn(name: str) -> Sample:
            if is_cold:
                drop_caches()
                # The programs' own pages were dropped too.
                PROBE.warm_up(servers[name][1])
            return workload.sample(*servers[name], seconds)

        # A cache that is rechecked every second must be loaded for longer than that.
        longer = 5 if workload.files > 1 and not is_cold else 1
        rounds, seconds = max(options.rounds // longer, 3), options.seconds * longer
        medians = rig.race(entrants, rounds, turn)
        for _, port in servers.values():
            workload.check_bodies(port)
    (WORK / "access.log").unlink(missing_ok=True)
    return medians


def runs(
    measure: Callable[[Run], Sample], entrants: list[str], options: Namespace
) -> dict[str, Sample]:
    """Starts a server afresh for each round."""
    return rig.race(
        entrants,
        options.rounds,
        lambda name: measure(Run(name, options.pagepass, options.seconds)),
    )


class Race(NamedTuple):
    measure: Callable[[list[str], Namespace], dict[str, Sample]]
    cost: str
    entrants: list[str]
    """The first is compared with the best of the others."""


EVERYONE = ["pagepass", *PEERS]
LOGGED = f"pagepass --access-log {WORK}/access.log"
RACES = {name: Race(partial(loads, load), "us CPU", EVERYONE) for name, load in WORKLOADS.items()}
# lighttpd starts to answer with errors when it is asked for this many files this quickly.
STEADY = [name for name in EVERYONE if name != "lighttpd"]
RACES |= {
    "200k-files": RACES["200k-files"]._replace(entrants=STEADY),
    "200k-cold": Race(partial(loads, WORKLOADS["200k-files"], is_cold=True), "us CPU", STEADY),
    "log": Race(partial(loads, WORKLOADS["4k"]), "us CPU", [LOGGED, "pagepass"]),
    "mix": Race(partial(runs, mix), "us p99", EVERYONE),
    "slow-disk": Race(partial(runs, slow_disk), "us p99", EVERYONE),
    "idle": Race(partial(runs, idle), "bytes each", ["pagepass", "nginx"]),
    "file-size": Race(partial(runs, file_size), "MiB after 4 GiB", ["pagepass"]),
    "listing": Race(partial(runs, listing), "us p99", ["pagepass"]),
}


def main() -> None:
    parser = rig.arguments(__doc__, RACES)
    parser.add_argument("--servers", nargs="+", help="entrants, such as nginx 'pagepass --flag'")
    parser.set_defaults(rounds=15, seconds=0.25)
    options = parser.parse_args()
    rig.level_network()
    options.pagepass = rig.pagepass(options.pagepass)
    for title in options.workloads:
        race = RACES[title]
        entrants = options.servers or race.entrants
        rig.report(title, race.measure(entrants, options), race.cost, entrants[1:])


if __name__ == "__main__":
    main()
