#!/usr/bin/env python3
"""Races TCP relays on one core. The client and the backend share another: compare CPU, not rate."""

import contextlib
import http.client
import socket
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import rig
from paired import Measure, paired, warmed
from rig import CLIENT_CORE, WORK, Sample, free_port, running, tool, written
from workload import ROOT, Workload

SMALL, BULK = Workload(1 << 10), Workload(64 << 10)
LOADS = {
    "1k": SMALL,
    "64k": BULK,
    "1m": Workload(1 << 20, connections=16),
    "stream": Workload(64 << 20, connections=1),
    "connect": Workload(1 << 10, depth=0),
}
PEERS = ["haproxy-splice", "haproxy-copy", "nginx"]
OTHERS = ["pagepass-splice", "pagepass-copy", "sockmap"]
IDLE = 9000

Routes = dict[int, int]
"""The backend's port for each listening port."""


def haproxy(program: str, routes: Routes, splice: bool) -> list[str]:
    """Keep the pipes at 256 KiB: test machines have crashed in races with pipes of 1 MiB."""
    config = f"""
        global
            nbthread 1
            maxconn {IDLE + 100}
            maxpipes 128
            tune.pipesize 262144
            tune.bufsize 131072
        defaults
            mode tcp
            timeout connect 5s
            timeout client 60s
            timeout server 60s
            {"option splice-response" if splice else ""}
    """
    for port, backend in routes.items():
        config += f"listen r{port}\n bind 127.0.0.1:{port}\n server s 127.0.0.1:{backend}\n"
    return [program, "-db", "-f", written("haproxy.cfg", config)]


def nginx(routes: Routes) -> list[str]:
    servers = "".join(
        f"server {{ listen 127.0.0.1:{port} backlog=4096; proxy_pass 127.0.0.1:{backend}; }}"
        for port, backend in routes.items()
    )
    build = subprocess.run(["nginx", "-V"], check=True, capture_output=True, text=True).stderr
    config = f"""
        {"load_module modules/ngx_stream_module.so;" * ("--with-stream=dynamic" in build)}
        daemon off; worker_processes 1; pid {WORK}/stream.pid;
        events {{ worker_connections {2 * IDLE + 200}; }}
        stream {{ proxy_buffer_size 128k; {servers} }}
    """
    return ["nginx", "-e", "stderr", "-c", written("stream.conf", config)]


def pagepass(program: str, routes: Routes, setting: str) -> list[str]:
    config = "".join(
        f"[[relay.route]]\nlisten = {port}\nto = {backend}\n{setting}\n"
        for port, backend in routes.items()
    )
    return [program, "relay", "--workers", "1", "--config", written("relay.toml", config)]


class Race:
    def __init__(self, program: str, haproxy_program: str, seconds: float) -> None:
        self.program, self.haproxy, self.seconds = program, haproxy_program, seconds

    def command(self, name: str, routes: Routes, setting: str) -> list[str]:
        match name.split("-"):
            case ["haproxy", method]:
                return haproxy(self.haproxy, routes, method == "splice")
            case ["nginx"]:
                return nginx(routes)
            case ["sockmap"]:
                return [tool("relay_sockmap"), *map(str, *routes.items())]
            case ["pagepass", method]:
                return pagepass(self.program, routes, f'method = "{method}"')
            case _:
                return pagepass(self.program, routes, setting)

    @contextlib.contextmanager
    def relay(self, name: str, *loads: Workload, setting: str = "") -> Iterator[list[int]]:
        """Runs a relay with a backend for each load; yields its pid and then its ports."""
        with contextlib.ExitStack() as stack:
            routes = {}
            for load in loads:
                backend = free_port()
                origin = [tool("relay_origin"), backend, ROOT / load.folder[1:] / "0.bin"]
                stack.enter_context(running(origin, backend, CLIENT_CORE))
                routes[free_port()] = backend
            command = self.command(name, routes, setting)
            yield [stack.enter_context(running(command, list(routes)[-1])), *routes]

    def cost(self, load: Workload, name: str, setting: str = "") -> Iterator[Measure]:
        with self.relay(name, load, setting=setting) as (pid, port):
            yield warmed(load, pid, port, self.seconds)

    def latency(self, name: str) -> Iterator[Measure]:
        """One small ping-pong, while 16 connections fetch 64 KiB replies as fast as they can."""

        def measure() -> Sample:
            beside = BULK._replace(connections=16).command(bulk, self.seconds)
            with subprocess.Popen(beside, stdout=subprocess.PIPE) as other:
                ping = SMALL._replace(connections=1).command(small, self.seconds)
                p99 = float(subprocess.check_output(ping).split()[3])
                _, received, elapsed, _ = map(float, other.communicate()[0].split())
            return {"us p99": p99, "GB/s beside": received / elapsed / 1e9}

        with self.relay(name, SMALL, BULK) as (_, small, bulk):
            yield measure

    def idle(self, name: str) -> Sample:
        """What connections hold after each has relayed one 64 KiB reply."""
        with self.relay(name, BULK) as (pid, port), contextlib.ExitStack() as stack:
            BULK.check_bodies(port)
            before = rig.memory_bytes(pid)
            for _ in range(IDLE):
                client = http.client.HTTPConnection("127.0.0.1", port)
                stack.callback(client.close)
                client.request("GET", "/")
                client.getresponse().read()
            each = (rig.memory_bytes(pid) - before) / IDLE
            held = [fd for member in rig.family(pid) for fd in Path(f"/proc/{member}/fd").iterdir()]
            ends = sum(fd.is_fifo() and int(fd.name) > 2 for fd in held)
        return {"bytes each": each, "pipes": ends / 2}

    def mirror(self, name: str) -> Iterator[Measure]:
        """The 1 KiB load, with a mirror that accepts and never reads."""
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as stalled:
            setting = f"mirror = {stalled.getsockname()[1]}" if name == "stalled" else ""
            yield from self.cost(SMALL, "pagepass", setting)


def main() -> None:
    parser = rig.arguments(__doc__, [*LOADS, "latency", "idle", "mirror"])
    everyone = ["pagepass", *PEERS, *OTHERS]
    parser.add_argument("--relays", nargs="+", default=["pagepass", *PEERS], choices=everyone)
    parser.add_argument("--haproxy", default="haproxy", help="the HAProxy to race")
    parser.set_defaults(rounds=25, seconds=0.25)
    options = parser.parse_args()
    rig.level_network()
    socket.setdefaulttimeout(5)
    race = Race(rig.pagepass(options.pagepass), options.haproxy, options.seconds)
    for load in LOADS.values():
        load.make_files()
    for title in options.workloads:
        # The sockmap floor has one route, and loses a reply that a close follows.
        names = [name for name in options.relays if name != "sockmap" or title in ("1k", "64k")]
        run = partial(paired, title, options.rounds)
        if title in LOADS:
            run(names, partial(race.cost, LOADS[title]), "us CPU")
        elif title == "latency":
            run(names, race.latency, "us p99")
        elif title == "mirror":
            run(["stalled", "none"], race.mirror, "us CPU")
        else:
            rig.report(title, rig.race(names, 1, race.idle), "bytes each", PEERS)


if __name__ == "__main__":
    main()
