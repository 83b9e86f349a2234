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
from workload import ROOT, Workload

CERTIFICATE, KEY, LOAD = WORK / "tls.crt", WORK / "tls.key", WORK / "tls_load"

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


def nginx(program: str, port: int) -> list[str]:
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
    return [program, "-e", "stderr", "-c", written("nginx-tls.conf", config)]


def lighttpd(port: int) -> list[str]:
    config = f"""
        server.modules = ("mod_openssl")
        server.document-root = "{ROOT}"
        server.bind = "127.0.0.1"
        server.port = {port}
        server.max-keep-alive-requests = 65535
        server.stat-cache-engine = "inotify"
        mimetype.assign = (".bin" => "application/octet-stream")
        ssl.engine = "enable"
        ssl.read-ahead = "enable"
        ssl.pemfile = "{CERTIFICATE}"
        ssl.privkey = "{KEY}"
        ssl.openssl.ssl-conf-cmd = ("NumTickets" => "1")\n"""
    return ["lighttpd", "-D", "-f", written("lighttpd-tls.conf", config)]


def h2o(port: int) -> list[str]:
    config = f"""{{
        "user": "nobody", "num-threads": 1,
        "listen": {{ "host": "127.0.0.1", "port": {port}, "ssl": {{
            "certificate-file": "{CERTIFICATE}", "key-file": "{KEY}",
            "neverbleed": "OFF", "ocsp-update-interval": 0 }} }},
        "hosts": {{ "localhost": {{ "paths": {{ "/": {{ "file.dir": "{ROOT}" }} }} }} }} }}"""
    return ["h2o", "-c", written("h2o-tls.conf", config)]


def pagepass(program: str, port: int) -> list[str]:
    flags = f"--listen 127.0.0.1:{port} --workers 1".split()
    return [program, "serve", str(ROOT), *flags, f"--tls-cert={CERTIFICATE}", f"--tls-key={KEY}"]


def make_certificate() -> None:
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    subject = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    files = ["-keyout", str(KEY), "-out", str(CERTIFICATE)]
    subprocess.run([*request.split(), *subject.split(), *files], check=True, capture_output=True)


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
    parser.add_argument("--nginx", help="a second nginx to race, such as a newer one")
    parser.add_argument("--servers", nargs="+", help="race only these")
    # A round begins with its handshakes, which must stay a small part of it.
    parser.set_defaults(rounds=7, seconds=0.8)
    args = parser.parse_args()
    peers: dict[str, Command] = {"nginx": functools.partial(nginx, "nginx")}
    if args.nginx:
        peers["other-nginx"] = functools.partial(nginx, args.nginx)
    peers |= {"lighttpd": lighttpd, "h2o": h2o}
    servers = peers | {"pagepass": functools.partial(pagepass, rig.pagepass(args.pagepass))}
    make_certificate()
    flags = ["-O2", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["gcc", *flags, "-o", LOAD, HERE / "tls_load.c", "-lssl"], check=True)
    for name in args.workloads:
        rig.report(name, race(WORKLOADS[name], servers, args), "us CPU", peers)


if __name__ == "__main__":
    main()
