#!/usr/bin/env python3
"""Races pagepass-hyper against tower-http, and copy_bidirectional against tokio's, on one core."""

import socket
import subprocess
from collections.abc import Iterator
from functools import partial

import rig
from paired import Measure, paired, warmed
from rig import CLIENT_CORE, HERE, WORK, Sample, free_port, running, tool
from workload import ROOT, Workload

FILES = {
    "4k": Workload(4 << 10),
    "64k": Workload(64 << 10),
    "1m": Workload(1 << 20, connections=16),
    "16m": Workload(16 << 20, connections=2),
}
REPLIES = {"proxy-1k": Workload(1 << 10), "proxy-64k": Workload(64 << 10)}
SERVERS = ["pagepass", "pagepass-reads", "tower-http"]
PROXIES = ["pagepass-proxy", "tokio-proxy", "tokio-proxy-128k"]
WAYS = ["send", "msg-zerocopy", "uring-zerocopy", "zerocopy-receive"]


def build() -> str:
    command = ["cargo", "build", "--release", "-p", "pagepass-hyper", "--example", "contestant"]
    subprocess.run(command, cwd=HERE.parent, check=True)
    return str(HERE.parent / "target/release/examples/contestant")


def server(program: str, load: Workload, seconds: float, name: str) -> Iterator[Measure]:
    port = free_port()
    with running([program, name, port, ROOT], port) as pid:
        yield warmed(load, pid, port, seconds)


def proxy(program: str, load: Workload, seconds: float, name: str) -> Iterator[Measure]:
    backend = free_port()
    origin = [tool("relay_origin"), backend, ROOT / load.folder[1:] / "0.bin"]
    with running(origin, backend, CLIENT_CORE):
        port = free_port()
        with running([program, name, port, backend], port) as pid:
            yield warmed(load, pid, port, seconds)


def memory(way: str) -> Iterator[Measure]:
    def measure() -> Sample:
        output = subprocess.check_output([WORK / "zerocopy", way, "256"], timeout=10)
        sender, receiver, mapped = map(float, output.split())
        return {
            "sender": sender,
            "receiver": receiver,
            "us/MiB": sender + receiver,
            "mapped": mapped,
        }

    yield measure


def main() -> None:
    parser = rig.arguments(__doc__, [*FILES, *REPLIES, "memory"])
    parser.set_defaults(rounds=9, seconds=0.25)
    options = parser.parse_args()
    socket.setdefaulttimeout(5)
    # Here --pagepass names a build of the contestant example.
    program = str(options.pagepass.resolve()) if options.pagepass else build()
    for title in options.workloads:
        if title == "memory":
            command = ["gcc", "-O2", "-o", str(WORK / "zerocopy"), "zerocopy.c", "-luring"]
            subprocess.run(command, cwd=HERE, check=True)
            paired(title, options.rounds, WAYS, memory, "us/MiB")
            continue
        load = (FILES | REPLIES)[title]
        load.make_files()
        names, start = (SERVERS, server) if title in FILES else (PROXIES, proxy)
        contestant = partial(start, program, load, options.seconds)
        paired(title, options.rounds, names, contestant, "us CPU")


if __name__ == "__main__":
    main()
