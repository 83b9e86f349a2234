#!/usr/bin/env python3
"""Races live streams against Icecast, and against nginx with HLS segments of one second.

viewers  1,000 viewers of a 5 Mbit/s stream of 25 frames a second
fewer    200 such viewers, which one core of Icecast can keep up with
delay    100 readers of the same rate in 500 writes a second, one of whom never reads
waiting  10,000 readers of something that stands still

Needs: apt-get install gcc nginx-light icecast2 (or name an unpacked icecast2 with --icecast)
"""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from functools import partial

import rig
import servers
from rig import WORK, Sample
from workload import ROOT

TOKEN = "a-token-for-the-benchmark"
PEERS = ["icecast", "nginx, HLS"]
CONTESTANTS = {
    # The way that the writer takes, and pagepass's flags.
    "pagepass": ("put", ""),
    "pagepass, 0 ms": ("put", "--live-delay 0"),
    "pagepass, 100 ms": ("put", "--live-delay 100ms"),
    "pagepass, a file": ("append", ""),
    "icecast": ("icecast", ""),
    "nginx, HLS": ("hls", ""),
}
WORKLOADS = {
    # Viewers, those of them that measure the delay, stalled ones, and writes a second.
    "viewers": (1000, 20, 0, 25),
    "fewer": (200, 20, 0, 25),
    "delay": (99, 99, 1, 500),
    "waiting": (10_000, 0, 0, 0),
}


def icecast(program: str, port: int) -> list[str]:
    """With no burst, which would add to the delay, and a queue that drops no viewer."""
    owner = "<changeowner><user>nobody</user><group>nogroup</group></changeowner>"
    text = f"""<icecast>
        <limits><clients>2000</clients><sources>2</sources><queue-size>16777216</queue-size>
            <burst-size>0</burst-size></limits>
        <authentication><source-password>{TOKEN}</source-password></authentication>
        <listen-socket><port>{port}</port><bind-address>127.0.0.1</bind-address></listen-socket>
        <paths><logdir>/dev</logdir><webroot>{ROOT}</webroot><adminroot>{ROOT}</adminroot></paths>
        <logging><accesslog>null</accesslog><errorlog>-</errorlog><loglevel>1</loglevel></logging>
        <security>{owner * (os.geteuid() == 0)}</security></icecast>"""
    return [program, "-c", rig.written("icecast.xml", text)]


@contextlib.contextmanager
def serving(name: str, ours: str, their_icecast: str) -> Iterator[tuple[int, int]]:
    """Yields the pid of the process that does the work, and its port."""
    (mode, flags), port = CONTESTANTS[name], rig.free_port()
    if mode == "icecast":
        command = icecast(their_icecast, port)
    elif mode == "hls":
        (ROOT / "index.m3u8").write_text("#EXTM3U\n" + "#EXTINF:1.0,\n0.ts\n" * 4)
        command = servers.nginx(port, "")
    else:
        flags += f" --live --live-window live.ts=64MiB --upload --token-file {WORK / 'token'}"
        command = servers.command(f"pagepass {flags}", ours, port, 1)
    with rig.running(command, port) as pid:
        time.sleep(0.1)  # for nginx's worker
        yield rig.family(pid)[-1], port


def stream(workload: str, seconds: int, ours: str, their_icecast: str, name: str) -> Sample:
    with serving(name, ours, their_icecast) as (pid, port):
        load = [rig.tool("live_load"), CONTESTANTS[name][0], port, ROOT, *WORKLOADS[workload]]
        said = subprocess.check_output(rig.pinned(rig.CLIENT_CORE, [*load, seconds, pid]))
    written, least, total, cpu, median, p99 = map(float, said.split())
    if name not in PEERS and least < 0.9 * written:
        raise SystemExit(f"a viewer of {name} got {least:.0f} bytes of {written:.0f}")
    return {
        "ms CPU/GB": cpu / total * 1e12,
        "% of a core": cpu / seconds * 100,
        "% delivered": total / WORKLOADS[workload][0] / written * 100,
        "ms median": median * 1e3,
        "ms p99": p99 * 1e3,
    }


def waiting(seconds: int, ours: str, name: str) -> Sample:
    count = WORKLOADS["waiting"][0]
    with serving(name, ours, "") as (pid, port), contextlib.ExitStack() as stack:

        def ask(request: str, fields: str = "") -> socket.socket:
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(f"{request} HTTP/1.1\r\nHost: a\r\n{fields}\r\n".encode())
            return client

        def join() -> None:
            path = "live.ts" if CONTESTANTS[name][0] == "put" else "live.log?follow"
            if not (head := ask(f"GET /{path}").recv(4096)).startswith(b"HTTP/1.1 200"):
                raise SystemExit(f"{name} answered {head!r}")

        (ROOT / "live.log").write_bytes(b"")
        ask("PUT /live.ts", f"Authorization: Bearer {TOKEN}\r\nTransfer-Encoding: chunked\r\n")
        time.sleep(0.2)
        join()
        memory = rig.memory_bytes(pid)
        for _ in range(count):
            join()
        cpu = rig.cpu_seconds(pid)
        time.sleep(seconds)
        return {
            "bytes each": (rig.memory_bytes(pid) - memory) / count,
            "ns CPU/s each": (rig.cpu_seconds(pid) - cpu) / seconds / count * 1e9,
        }


def main() -> None:
    parser = rig.arguments(__doc__, WORKLOADS)
    parser.add_argument("--icecast", default=shutil.which("icecast2") or "icecast")
    parser.add_argument("--contestants", nargs="+", default=CONTESTANTS, choices=CONTESTANTS)
    parser.set_defaults(rounds=3, seconds=3)
    options = parser.parse_args()
    rig.level_network()
    ours, seconds = rig.pagepass(options.pagepass), max(1, round(options.seconds))
    ROOT.mkdir(exist_ok=True)
    rig.written("token", TOKEN)
    for title in options.workloads:
        if title == "waiting":
            names = ["pagepass", "pagepass, a file"]
            rig.report(title, rig.race(names, 1, partial(waiting, seconds, ours)), "bytes each", [])
            continue
        measure = partial(stream, title, seconds, ours, options.icecast)
        medians = rig.race(list(options.contestants), options.rounds, measure)
        # HLS is a second behind, so it stands beside the race and not in it.
        rig.report(title, medians, "ms CPU/GB", ["icecast"])
    for name in ["live.log", "index.m3u8", "next", *(f"{number}.ts" for number in range(4))]:
        (ROOT / name).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
