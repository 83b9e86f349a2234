#!/usr/bin/env python3
"""Races HTTPS servers on one core: TLS 1.3, AES-128-GCM, X25519 and an ECDSA P-256 certificate."""

import argparse
import contextlib
import functools
import http.client
import ssl
import subprocess
from collections.abc import Callable

import rig
from rig import CLIENT_CORE, HERE, WORK, Sample, written
from servers import CERTIFICATE, KEY, h2o, lighttpd, make_certificate
from workload import ROOT, Workload

LOAD = WORK / "tls_load"

Command = Callable[[int], list[str]]
"""What starts a server on a port."""


class Secure(Workload):
    def command(self, port: int, seconds: float) -> list[str]:
        asked = [self.size, f"{self.folder}/%d.bin", self.files, self.depth]
        return rig.pinned(CLIENT_CORE, [LOAD, port, self.connections, seconds, *asked])

    def check_bodies(self, port: int) -> None:
        context = ssl.create_default_context(cafile=CERTIFICATE)
        connection = http.client.HTTPSConnection("localhost", port, context=context)
        with contextlib.closing(connection) as client:
            client.request("GET", f"{self.folder}/0.bin")
            if client.getresponse().read() != (ROOT / self.folder[1:] / "0.bin").read_bytes():
                raise SystemExit("wrong body")


WORKLOADS = {
    "4k": Secure(4 << 10, connections=32),
    "1m": Secure(1 << 20, connections=8),
    "handshakes": Secure(1 << 10, connections=16, depth=0),
}


def nginx(port: int) -> list[str]:
    config = f"""
        daemon off; user nobody nogroup; worker_processes 1; pid {WORK}/nginx.pid;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; keepalive_requests 1000000000; output_buffers 1 128k;
            open_file_cache max=1000; open_file_cache_valid 60s;
            ssl_protocols TLSv1.3; ssl_conf_command NumTickets 1; ssl_buffer_size 64k;
            ssl_certificate {CERTIFICATE}; ssl_certificate_key {KEY};
            server {{ listen 127.0.0.1:{port} ssl; root {ROOT}; }}
        }}"""
    return ["nginx", "-e", "stderr", "-c", written("nginx-tls.conf", config)]


def pagepass(program: str, port: int) -> list[str]:
    flags = f"--listen 127.0.0.1:{port} --workers 1".split()
    return [program, "serve", str(ROOT), *flags, f"--tls-cert={CERTIFICATE}", f"--tls-key={KEY}"]


def race(
    workload: Workload, servers: dict[str, Command], args: argparse.Namespace
) -> dict[str, Sample]:
    """Keeps every server running and loads them in turn, so that drift hits them all alike."""
    workload.make_files()
    with contextlib.ExitStack() as stack:
        live = {}
        for name in args.servers or servers:
            port = rig.free_port()
            live[name] = stack.enter_context(rig.running(servers[name](port), port)), port
            workload.warm_up(port)
            workload.check_bodies(port)
        return rig.race(
            list(live), args.rounds, lambda name: workload.sample(*live[name], args.seconds)
        )


def main() -> None:
    parser = rig.arguments(__doc__, WORKLOADS)
    parser.add_argument("--servers", nargs="+", help="race only these")
    # A round begins with its handshakes, which must stay a small part of it.
    parser.set_defaults(rounds=7, seconds=0.8)
    args = parser.parse_args()
    rig.level_network()
    peers: dict[str, Command] = {"nginx": nginx}
    peers |= {"lighttpd": lambda port: lighttpd(port, True), "h2o": lambda port: h2o(port, True)}
    servers = peers | {"pagepass": functools.partial(pagepass, rig.pagepass(args.pagepass))}
    make_certificate()
    flags = ["-O2", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["gcc", *flags, "-o", LOAD, HERE / "tls_load.c", "-lssl"], check=True)
    for name in args.workloads:
        rig.report(name, race(WORKLOADS[name], servers, args), "us CPU", peers)


if __name__ == "__main__":
    main()
