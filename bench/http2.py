#!/usr/bin/env python3
"""Races HTTP/2 servers under h2load, plain and over TLS, and weighs an idle connection."""

import argparse
import contextlib
import re
import socket
import subprocess
from typing import NamedTuple

import rig
from rig import WORK, Sample
from workload import ROOT, Workload

PEERS = ["nginx", "nginx-copy", "lighttpd", "h2o"]
CONNECTIONS, STREAMS = 8, 32
CIPHER = "TLS_AES_128_GCM_SHA256"
CERTIFICATE, KEY = WORK / "http2.crt", WORK / "http2.key"


class Race(NamedTuple):
    files: Workload
    tls: bool

    def url(self, port: int) -> str:
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{port}{self.files.folder}/0.bin"


RACES = {
    f"{name}{'-tls' * tls}": Race(Workload(size), tls)
    for tls in (False, True)
    for name, size in {"1k": 1 << 10, "16k": 16 << 10, "1m": 1 << 20}.items()
}


def nginx(program: str, port: int, tls: bool, sendfile: bool) -> list[object]:
    """Neither setting of sendfile is best at every size, so both are raced."""
    config = f"""
        daemon off; worker_processes 1; pid {WORK}/http2-nginx.pid;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; keepalive_requests 1000000000; open_file_cache max=1000;
            sendfile {"on" if sendfile else "off"}; tcp_nopush on; output_buffers 2 128k;
            http2_chunk_size 16k; ssl_protocols TLSv1.3;
            ssl_certificate {CERTIFICATE}; ssl_certificate_key {KEY};
            server {{ listen 127.0.0.1:{port} http2 {"ssl" * tls}; root {ROOT}; }}
        }}"""
    return [program, "-e", "stderr", "-c", rig.written("http2-nginx.conf", config)]


def lighttpd(port: int, tls: bool) -> list[object]:
    config = f"""
        server.document-root = "{ROOT}"
        server.bind = "127.0.0.1"
        server.port = {port}
        server.max-keep-alive-requests = 65535
        server.stat-cache-engine = "inotify"
        mimetype.assign = (".bin" => "application/octet-stream")
        """
    secure = f"""
        server.modules = ("mod_openssl")
        ssl.engine = "enable"
        ssl.read-ahead = "enable"
        ssl.pemfile = "{CERTIFICATE}"
        ssl.privkey = "{KEY}"
        """
    return ["lighttpd", "-D", "-f", rig.written("http2-lighttpd.conf", config + secure * tls)]


def h2o(port: int, tls: bool) -> list[object]:
    secure = f""", "ssl": {{ "certificate-file": "{CERTIFICATE}", "key-file": "{KEY}",
                            "ocsp-update-interval": 0 }}"""
    config = f"""{{ "user": "nobody", "num-threads": 1,
        "listen": {{ "host": "127.0.0.1", "port": {port} {secure * tls} }},
        "hosts": {{ "localhost": {{ "paths": {{ "/": {{ "file.dir": "{ROOT}" }} }} }} }} }}"""
    return ["h2o", "-c", rig.written("http2-h2o.conf", config)]


def command(server: str, port: int, tls: bool, options: argparse.Namespace) -> list[object]:
    """Each pagepass-METHOD is pagepass with that method forced."""
    name, _, variant = server.partition("-")
    if name == "nginx":
        return nginx(options.nginx, port, tls, sendfile=not variant)
    if name != "pagepass":
        return {"lighttpd": lighttpd, "h2o": h2o}[name](port, tls)
    flags: list[object] = ["--tls-cert", CERTIFICATE, "--tls-key", KEY] if tls else []
    flags += ["--method", variant] if variant else []
    listen = ["--listen", f"127.0.0.1:{port}", "--workers", 1]
    return [options.pagepass, "serve", ROOT, *listen, *flags]


def load(race: Race, port: int, seconds: float) -> float:
    """Runs h2load, and returns how many responses' worth of body it received."""
    flags = [f"-c{CONNECTIONS}", f"-m{STREAMS}", f"-D{round(seconds * 1000)}ms"]
    h2load = ["h2load", *flags, f"--tls13-ciphers={CIPHER}", race.url(port)]
    output = subprocess.check_output(rig.pinned(rig.CLIENT_CORE, h2load), text=True)
    wanted = ["Application protocol: h2", " 0 3xx, 0 4xx, 0 5xx", *[CIPHER] * race.tls]
    received = re.search(r"\((\d+)\) data", output)
    if not received or not all(text in output for text in wanted):
        raise SystemExit(output)
    return int(received[1]) / race.files.size


def measure(server: str, race: Race, options: argparse.Namespace) -> Sample:
    port = rig.free_port()
    with rig.running(command(server, port, race.tls, options), port) as pid:
        # h2load discards bodies, so compare one with its file.
        body = subprocess.check_output(["nghttp", "--no-verify-peer", race.url(port)])
        if body != (ROOT / race.files.folder[1:] / "0.bin").read_bytes():
            raise SystemExit(f"wrong body from {server}")
        load(race, port, 0.1)
        cpu, machine = rig.cpu_seconds(pid), rig.machine_seconds()
        responses = load(race, port, options.seconds)
        cpu, machine = rig.cpu_seconds(pid) - cpu, rig.machine_seconds() - machine
    return {
        "req/s": responses / options.seconds,
        "us CPU": cpu / responses * 1e6,
        "us machine": machine / responses * 1e6,
    }


def opening(path: str) -> bytes:
    """A browser's first request, which leaves 16 fields and 1 KiB in the header table."""
    fields = {":method": "GET", ":scheme": "http", ":authority": "localhost", ":path": path}
    fields |= {f"x-browser-field-{number}": "v" * 60 for number in range(12)}
    block = "".join(f"@{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items()).encode()
    settings = bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
    headers = len(block).to_bytes(3) + bytes([1, 5, 0, 0, 0, 1]) + block
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + headers


def weigh_idle(options: argparse.Namespace, count: int = 10_000) -> None:
    """Prints the memory that a connection holds after it has fetched a file."""
    files, port = RACES["1k"].files, rig.free_port()
    files.make_files()
    path = f"{files.folder}/0.bin"
    body = (ROOT / path[1:]).read_bytes()
    with contextlib.ExitStack() as stack:
        pid = stack.enter_context(rig.running(command("pagepass", port, False, options), port))
        before = rig.memory_bytes(pid)
        for _ in range(count):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=10))
            client.sendall(opening(path))
            received = b""
            while not received.endswith(body):
                if not (more := client.recv(4096)):
                    raise SystemExit("the server closed a connection")
                received += more
        print(f"idle: {(rig.memory_bytes(pid) - before) / count:.0f} bytes a connection")


def main() -> None:
    parser = rig.arguments(__doc__, [*RACES, "idle"])
    parser.add_argument("--servers", nargs="+", default=[*PEERS, "pagepass"])
    parser.add_argument("--nginx", default="nginx", help="the nginx to race")
    options = parser.parse_args()
    options.pagepass = rig.pagepass(options.pagepass)
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
    made: list[object] = [*request.split(), "-out", CERTIFICATE, "-keyout", KEY]
    subprocess.run(list(map(str, made)), check=True, capture_output=True)
    for name in options.workloads:
        if name == "idle":
            weigh_idle(options)
        else:
            run(name, options)


def run(name: str, options: argparse.Namespace) -> None:
    race = RACES[name]
    race.files.make_files()
    # Under TLS nginx does not use sendfile, so its two variants are one.
    servers = [server for server in options.servers if not (race.tls and server == "nginx")]
    medians = rig.race(servers, options.rounds, lambda server: measure(server, race, options))
    rig.report(name, medians, "us CPU", PEERS)


if __name__ == "__main__":
    main()
