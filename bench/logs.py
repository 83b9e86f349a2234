#!/usr/bin/env python3
"""Races reading a collected backlog against serving its file, and `follow` against Fluent Bit.

The sender is on one core and the receiver on the other. Every run's output is checked.
"""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import follow
import rig
from follow import LOG, LOGS, OUT, PORT, STATE, WORK

SERVE, FLUENT_BIT = "serve", "Fluent Bit"
READERS = {"collect, plain": ["--plain"], "collect, TLS": []}
SHIPPERS = {
    "raw": ["--raw"],
    "raw, append-only": ["--raw", "--append-only"],
    "json": ["--format", "json"],
    "syslog": ["--format", "syslog"],
}
# Fluent Bit reads in large buffers, and writes the fields that pagepass does.
FLUENT_INPUT = "-p read_from_head=on -p buffer_chunk_size=1M -p buffer_max_size=1M -p key=message"
FLUENT_OUTPUTS = {
    "untouched": "-o tcp -p raw_message_key=$message",
    "json": "-p path_key=file -o tcp -p format=json_lines -p json_date_format=iso8601",
}

Readers = dict[str, tuple[int, list[object]]]


def fresh(log: Path) -> None:
    for directory in (LOGS, OUT, STATE):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
    LOG.hardlink_to(log)


@contextmanager
def readers(pagepass: str, log: Path) -> Iterator[Readers]:
    """For each contestant, its server and a client that writes the collected log to stdout."""
    fresh(log)
    token = ["--token-file", rig.written("token", "a token for the benchmark")]
    read_token, port = rig.written("read-token", "another token for the benchmark"), rig.free_port()
    collect = [pagepass, "collect", OUT, "--listen", PORT, *token, "--read-token-file", read_token]
    serve = [pagepass, "serve", OUT, "--listen", port, "--immutable"]
    with ExitStack() as stack:
        collector = stack.enter_context(rig.running(collect, PORT))
        ship = [pagepass, "follow", LOG, "--to", PORT, "--state", STATE, "--host", "web", "--once"]
        subprocess.run([*map(str, ship), *token], check=True, capture_output=True)
        server = stack.enter_context(rig.running(serve, port))
        tail: list[object] = [pagepass, "tail", PORT, "--token-file", read_token, "--once"]
        ours = {name: (collector, [*tail, *flags]) for name, flags in READERS.items()}
        yield {SERVE: (server, ["curl", "-fsS", f"http://127.0.0.1:{port}/web{LOG}"]), **ours}


def read(contestants: Readers, log: Path, name: str) -> rig.Sample:
    """The client writes into a pipe, whose reader compares the bytes."""
    server, client = contestants[name]
    before = rig.cpu_seconds(server)
    script = ["bash", "-o", "pipefail", "-c", '"$@" | cmp - "$0"', log, *client]
    subprocess.run(rig.pinned(rig.CLIENT_CORE, script), check=True, capture_output=True)
    return {"sender s/GB": (rig.cpu_seconds(server) - before) / log.stat().st_size * 1e9}


@dataclass
class Shipping:
    pagepass: str
    log: Path
    workload: str

    def command(self, name: str, port: int) -> list[object]:
        if name == FLUENT_BIT:
            words = f"{FLUENT_INPUT} {FLUENT_OUTPUTS[self.workload]} -p host=127.0.0.1".split()
            start = ["fluent-bit", "-f", "0.2", "-i", "tail", "-p", f"path={LOG}"]
            return [*start, *words, "-p", f"port={port}"]
        return [self.pagepass, "follow", LOG, "--state", STATE, "--to", port, *SHIPPERS[name]]

    def measure(self, name: str) -> rig.Sample:
        fresh(self.log)
        expected = self.log.read_bytes().splitlines()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command, start = self.command(name, listener.getsockname()[1]), time.monotonic()
            with follow.started(command, rig.SERVER_CORE) as sender:
                received = receive(listener, len(expected))
                cpu, elapsed = rig.cpu_seconds(sender), time.monotonic() - start
        lines = received.splitlines()
        if name == "syslog":
            lines = [line.split(b'"] ', 1)[1] for line in lines]
        elif self.workload == "json":
            lines = [row["message"].encode() for row in json.loads(b"[%s]" % b",".join(lines))]
        # Fluent Bit sends on several connections at once, and so out of order.
        if lines != expected and (name != FLUENT_BIT or sorted(lines) != sorted(expected)):
            raise SystemExit(f"{name}: the lines differ")
        size = self.log.stat().st_size
        return {"MB/s": size / elapsed / 1e6, "sender s/GB": cpu / size * 1e9}


def receive(listener: socket.socket, lines: int) -> bytes:
    """What arrives on any number of connections, until that is so many lines."""
    blocks: dict[socket.socket, list[bytes]] = {}
    watched = [listener]
    while lines > 0:
        ready = select.select(watched, [], [], 30)[0]
        if not ready:
            raise SystemExit(f"gave up waiting:\n{(WORK / 'stderr').read_text()}")
        for each in ready:
            if each is listener:
                watched.append(listener.accept()[0])
            elif block := each.recv(1 << 20):
                blocks.setdefault(each, []).append(block)
                lines -= block.count(b"\n")
            else:
                watched.remove(each)
    return b"".join(block for some in blocks.values() for block in some)


def main() -> None:
    parser = rig.arguments(__doc__, ["consumer", *FLUENT_OUTPUTS])
    parser.add_argument("--mib", type=int, default=512, help="the backlog; an eighth is shipped")
    options = parser.parse_args()
    rig.level_network()
    pagepass = rig.pagepass(options.pagepass)
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir()
    os.sched_setaffinity(0, {int(rig.CLIENT_CORE)})
    try:
        for workload in options.workloads:
            if workload == "consumer":
                log = follow.backlog(options.mib << 20)
                with readers(pagepass, log) as all_readers:
                    medians = rig.race(
                        list(all_readers), options.rounds, partial(read, all_readers, log)
                    )
                rig.report(workload, medians, "sender s/GB", [SERVE])
                continue
            if not shutil.which("fluent-bit"):
                print(f"{workload}: skipped, because fluent-bit is not on PATH", file=sys.stderr)
                continue
            names = ["json", "syslog"] if workload == "json" else ["raw", "raw, append-only"]
            shipping = Shipping(pagepass, follow.backlog(options.mib << 17), workload)
            medians = rig.race([*names, FLUENT_BIT], options.rounds, shipping.measure)
            rig.report(workload, medians, "sender s/GB", [FLUENT_BIT])
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
