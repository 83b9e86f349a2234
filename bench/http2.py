#!/usr/bin/env python3
"""Races HTTP/2 servers under h2load, plain and over TLS, and weighs an idle connection.

Needs nghttp2-client and openssl, and on PATH the peers that docs/performance.md names.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import time
from typing import NamedTuple

import rig
from rig import WORK, Sample
from servers import CERTIFICATE, KEY, h2o, lighttpd, make_certificate
from workload import ROOT, Workload

PEERS = ["nginx", "nginx-copy", "lighttpd", "h2o"]
CONNECTIONS, STREAMS = 8, 32
CIPHER = "TLS_AES_128_GCM_SHA256"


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


def nginx(variant: str, port: int, tls: bool) -> list[object]:
    """Neither setting of sendfile is best at every size, so both are raced."""
    sendfile = variant != "copy" and not tls
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    config = f"""
        daemon off; worker_processes 1; pid {WORK}/http2-nginx-{variant}.pid;
        {"user root;" if os.geteuid() == 0 else ""}
        events {{ worker_connections 4096; }}
        http {{
            access_log off; keepalive_requests 1000000000; open_file_cache max=1000;
            sendfile {"on" if sendfile else "off"}; tcp_nopush on; output_buffers 2 128k;
            {" ".join(f"{kind}_temp_path {WORK}/nginx-{kind};" for kind in kinds)}
            http2_chunk_size 16k; ssl_protocols TLSv1.3;
            ssl_certificate {CERTIFICATE}; ssl_certificate_key {KEY};
            server {{ listen 127.0.0.1:{port} {"ssl" * tls}; http2 on; root {ROOT}; }}
        }}"""
    return ["nginx", "-e", "stderr", "-c", rig.written("http2-nginx.conf", config)]


def command(server: str, port: int, tls: bool, options: argparse.Namespace) -> list[object]:
    """Each pagepass-METHOD is pagepass with that method forced, and a path is another build."""
    name, _, variant = (server, "", "") if "/" in server else server.partition("-")
    if name == "nginx":
        return nginx(variant, port, tls)
    if name in ("lighttpd", "h2o"):
        return [*(lighttpd if name == "lighttpd" else h2o)(port, tls)]
    flags: list[object] = ["--tls-cert", CERTIFICATE, "--tls-key", KEY] if tls else []
    flags += ["--method", variant] if variant else []
    listen = ["--listen", f"127.0.0.1:{port}", "--workers", 1]
    return [options.pagepass if name == "pagepass" else name, "serve", ROOT, *listen, *flags]


def load(race: Race, port: int, requests: int) -> float:
    """Runs h2load to the last response, so no work goes uncounted. Returns the seconds it took."""
    flags = [f"-c{CONNECTIONS}", f"-m{STREAMS}", f"-n{requests}", f"--tls13-ciphers={CIPHER}"]
    h2load = rig.pinned(rig.CLIENT_CORE, ["h2load", *flags, race.url(port)])
    start = time.monotonic()
    output = subprocess.check_output(h2load, text=True, timeout=30)
    wanted = ["protocol: h2", f" {requests} 2xx", f"({requests * race.files.size}) data"]
    if not all(text in output for text in wanted + [CIPHER] * race.tls):
        raise SystemExit(output)
    return time.monotonic() - start


def warm_up(race: Race, port: int, seconds: float) -> int:
    """Checks a body, which h2load discards, and returns the requests that fill a round."""
    body = subprocess.check_output(["nghttp", "--no-verify-peer", race.url(port)])
    if body != (ROOT / race.files.folder[1:] / "0.bin").read_bytes():
        raise SystemExit(f"wrong body from port {port}")
    requests = max(CONNECTIONS * STREAMS, min(8192, (128 << 20) // race.files.size))
    return max(2 * CONNECTIONS * STREAMS, int(requests * seconds / load(race, port, requests)))


def measure(race: Race, pid: int, port: int, requests: int) -> Sample:
    cpu, machine = rig.cpu_seconds(pid), rig.machine_seconds()
    seconds = load(race, port, requests)
    cpu, machine = rig.cpu_seconds(pid) - cpu, rig.machine_seconds() - machine
    return {
        "req/s": requests / seconds,
        "us CPU": cpu / requests * 1e6,
        "us machine": machine / requests * 1e6,
    }


def run(name: str, options: argparse.Namespace) -> None:
    """All servers stay up and take short turns, so that drift in speed hits them alike."""
    race, entries = RACES[name], {}
    race.files.make_files()
    # Under TLS nginx does not use sendfile, so its two variants are one.
    servers = [server for server in options.servers if not (race.tls and server == "nginx")]
    with contextlib.ExitStack() as stack:
        for server in servers:
            port = rig.free_port()
            pid = stack.enter_context(rig.running(command(server, port, race.tls, options), port))
            entries[server] = (pid, port, warm_up(race, port, options.seconds))
        medians = rig.race(servers, options.rounds, lambda server: measure(race, *entries[server]))
    rig.report(name, medians, "us CPU", PEERS)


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
    parser.set_defaults(rounds=9, seconds=0.3)
    options = parser.parse_args()
    rig.level_network()
    options.pagepass = rig.pagepass(options.pagepass)
    make_certificate()
    for name in options.workloads:
        if name == "idle":
            weigh_idle(options)
        else:
            run(name, options)


if __name__ == "__main__":
    main()
