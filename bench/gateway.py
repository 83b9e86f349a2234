#!/usr/bin/env python3
"""Races HTTP gateways on one core. The client and the origin share another: compare CPU, not rate.

Needs on PATH: nginx 1.25 or later, HAProxy, h2o, h2load and openssl.
"""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import http2
import rig
from paired import Measure, paired, warmed
from rig import CLIENT_CORE, WORK, Sample, free_port, running, tool, written
from servers import CERTIFICATE, KEY, make_certificate
from workload import ROOT, Workload

LOADS = {
    "1k": Workload(1 << 10),
    "64k": Workload(64 << 10),
    "1m": Workload(1 << 20, connections=16),
}
SECURE = {"1k-h2-tls": Workload(1 << 10), "64k-h2-tls": Workload(64 << 10)}
PEERS = ["nginx", "haproxy-splice", "haproxy-copy", "h2o"]
TUNNELS = 5000


def nginx(port: int, origin: int, tls: bool) -> list[str]:
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    config = f"""
        daemon off; worker_processes 1; pid {WORK}/gateway.pid;
        {"user root;" if os.geteuid() == 0 else ""}
        events {{ worker_connections {2 * TUNNELS + 200}; }}
        http {{
            access_log off; keepalive_requests 1000000000;
            {" ".join(f"{kind}_temp_path {WORK}/nginx-{kind};" for kind in kinds)}
            ssl_certificate {CERTIFICATE}; ssl_certificate_key {KEY}; http2_chunk_size 16k;
            upstream origin {{
                server 127.0.0.1:{origin}; keepalive 512; keepalive_requests 1000000000;
            }}
            server {{
                listen 127.0.0.1:{port} backlog=4096 {"ssl; http2 on" * tls};
                proxy_http_version 1.1; proxy_buffering off;
                location / {{
                    proxy_pass http://origin; proxy_set_header Connection "";
                    proxy_set_header X-Forwarded-For $remote_addr;
                    proxy_buffer_size 128k; proxy_buffers 4 128k;
                }}
                location /socket {{
                    proxy_pass http://origin; proxy_set_header Connection upgrade;
                    proxy_set_header Upgrade $http_upgrade;
                }}
            }}
        }}"""
    return ["nginx", "-e", "stderr", "-c", written("gateway.conf", config)]


def haproxy(port: int, origin: int, tls: bool, splice: bool) -> list[str]:
    """Keep the pipes at 256 KiB: test machines have crashed in races with pipes of 1 MiB."""
    both = written("gateway.pem", CERTIFICATE.read_text() + KEY.read_text())
    config = f"""
        global
            nbthread 1
            maxconn {TUNNELS + 100}
            maxpipes 128
            tune.pipesize 262144
            tune.bufsize {16384 if splice else 131072}
        listen gateway
            mode http
            bind 127.0.0.1:{port} {f"ssl crt {both} alpn h2" * tls}
            timeout connect 5s
            timeout client 60s
            timeout server 60s
            http-reuse always
            option forwardfor
            {"option splice-response" * splice}
            server origin 127.0.0.1:{origin}
    """
    return ["haproxy", "-db", "-f", written("gateway.cfg", config.rstrip() + "\n")]


def h2o(port: int, origin: int, tls: bool) -> list[str]:
    files = {"certificate-file": str(CERTIFICATE), "key-file": str(KEY)}
    secure = {"ssl": {**files, "neverbleed": "OFF", "ocsp-update-interval": 0}} if tls else {}
    path = {"proxy.reverse.url": f"http://127.0.0.1:{origin}/", "proxy.tunnel": "ON"}
    config = {
        "user": "nobody",
        "num-threads": 1,
        "max-connections": TUNNELS + 100,
        "proxy.timeout.keepalive": 60_000,
        "listen": {"host": "127.0.0.1", "port": port, **secure},
        "hosts": {"default": {"paths": {"/": path}}},
    }
    return ["h2o", "-c", written("gateway.yaml", json.dumps(config))]


class Race:
    def __init__(self, program: str, seconds: float) -> None:
        self.program, self.seconds = program, seconds

    def command(self, name: str, port: int, origin: int, tls: bool) -> list[str]:
        """Other names than the peers are `pagepass` or the path of a build, and then flags."""
        if name.startswith("haproxy-"):
            return haproxy(port, origin, tls, name == "haproxy-splice")
        if name in PEERS:
            return (nginx if name == "nginx" else h2o)(port, origin, tls)
        program, *flags = name.split()
        flags += ["--tls-cert", str(CERTIFICATE), "--tls-key", str(KEY)] * tls
        flags += ["--proxy", f"/=http://127.0.0.1:{origin}", "--listen", f"127.0.0.1:{port}"]
        return [self.program if program == "pagepass" else program, "serve", "--workers=1", *flags]

    @contextlib.contextmanager
    def gateway(self, name: str, load: Workload, tls: bool = False) -> Iterator[tuple[int, int]]:
        """Runs a gateway and its origin; yields its pid and port."""
        origin = free_port()
        backend = [tool("relay_origin"), origin, ROOT / load.folder[1:] / "0.bin"]
        with running(backend, origin, CLIENT_CORE):
            port = free_port()
            with running(self.command(name, port, origin, tls), port) as pid:
                yield pid, port

    def cost(self, load: Workload, name: str) -> Iterator[Measure]:
        with self.gateway(name, load) as (pid, port):
            yield warmed(load, pid, port, self.seconds)

    def secure_cost(self, load: Workload, name: str) -> Iterator[Measure]:
        with self.gateway(name, load, tls=True) as (pid, port):
            race = http2.Race(load, tls=True)
            yield partial(http2.measure, race, pid, port, http2.warm_up(race, port, self.seconds))

    def idle(self, name: str) -> Sample:
        """What WebSockets hold after each has carried 32 KiB to its client."""
        asked = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
        key = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n"
        accept = "Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n"
        with contextlib.ExitStack() as stack:
            origin, port = stack.enter_context(socket.create_server(("127.0.0.1", 0))), free_port()
            command = self.command(name, port, origin.getsockname()[1], tls=False)
            pid, before = stack.enter_context(running(command, port)), 0
            for count in range(-20, TUNNELS):
                before = rig.memory_bytes(pid) if count == 0 else before
                client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                client.sendall(f"GET /socket HTTP/1.1\r\nHost: a\r\n{asked}{key}\r\n".encode())
                server = stack.enter_context(origin.accept()[0])
                server.recv(4096)
                server.sendall(f"HTTP/1.1 101 Switching Protocols\r\n{asked}{accept}\r\n".encode())
                if not client.recv(4096).startswith(b"HTTP/1.1 101"):
                    raise SystemExit(f"{name} did not switch")
                server.sendall(bytes(32 << 10))
                client.makefile("rb").read(32 << 10)
            each = (rig.memory_bytes(pid) - before) / TUNNELS
            held = [fd for member in rig.family(pid) for fd in Path(f"/proc/{member}/fd").iterdir()]
            ends = sum(fd.is_fifo() and int(fd.name) > 2 for fd in held)
        return {"bytes each": each, "pipes": ends / 2}

    def peak(self, name: str) -> Sample:
        """The most memory that the process has had, after bodies of 64 KiB and then of 64 MiB."""
        sample = {}
        for size in 64 << 10, 64 << 20:
            load = Workload(size, connections=4)
            load.make_files()
            with self.gateway(name, load) as (pid, port):
                load.sample(pid, port, 1)
                sample[f"MiB at {size >> 10} KiB"] = rig.memory_bytes(pid, "VmHWM") / 2**20
        return sample


def main() -> None:
    parser = rig.arguments(__doc__, [*LOADS, *SECURE, "idle", "peak"])
    parser.add_argument("--gateways", nargs="+", default=["pagepass", *PEERS])
    parser.set_defaults(rounds=15, seconds=0.25)
    options = parser.parse_args()
    rig.level_network()
    socket.setdefaulttimeout(5)
    make_certificate()
    race, names = Race(rig.pagepass(options.pagepass), options.seconds), options.gateways
    for title in options.workloads:
        if title == "idle":
            rig.report(title, rig.race(names, 1, race.idle), "bytes each", PEERS)
        elif title == "peak":
            rig.report(title, rig.race(names, 1, race.peak), "MiB at 65536 KiB", PEERS)
        else:
            load = (LOADS | SECURE)[title]
            load.make_files()
            start = partial(race.cost if title in LOADS else race.secure_cost, load)
            paired(title, options.rounds, names, start, "us CPU")


if __name__ == "__main__":
    main()
