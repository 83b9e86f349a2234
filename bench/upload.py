#!/usr/bin/env python3
"""Races PUT against nginx's WebDAV module. Both sync the file and its directory before answering.

Needs: apt-get install nginx-light gcc
"""

import contextlib
import filecmp
import os
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

import rig
import servers
from rig import WORK, Sample, cpu_seconds, machine_seconds
from workload import ROOT

SIZES = {"256m": 256 << 20, "16m": 16 << 20}
TOKEN = "a-token-for-the-benchmark"
TARGET = ROOT / "uploaded.bin"


def command(name: str, ours: str, port: int) -> list[str]:
    if name == "pagepass":
        token = rig.written("token", TOKEN)
        return servers.command(f"pagepass --upload --token-file {token}", ours, port, 1)
    shim = WORK / "durable.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", shim, rig.HERE / "durable.c"], check=True)
    buffer = name.split()[1]
    settings = f"dav_methods PUT; client_max_body_size 0; client_body_buffer_size {buffer};"
    return ["env", f"LD_PRELOAD={shim}", *servers.nginx(port, settings)]


def put(source: Path, running: dict[str, tuple[int, int]], name: str) -> Sample:
    (pid, port), size = running[name], source.stat().st_size
    head = f"PUT /{TARGET.name} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n"
    cpu, machine, start = cpu_seconds(pid), machine_seconds(), time.monotonic()
    with socket.create_connection(("127.0.0.1", port)) as client, open(source, "rb") as body:
        client.sendall(f"{head}Authorization: Bearer {TOKEN}\r\n\r\n".encode())
        client.sendfile(body)
        status = client.recv(4096)[:12]
    sample = {
        "GB/s": size / (time.monotonic() - start) / 1e9,
        "ms CPU/GB": (cpu_seconds(pid) - cpu) / size * 1e12,
        "ms machine/GB": (machine_seconds() - machine) / size * 1e12,
    }
    if status != b"HTTP/1.1 201" or not filecmp.cmp(source, TARGET, shallow=False):
        raise SystemExit(f"{name} answered {status!r}, or stored other bytes")
    TARGET.unlink()
    return sample


def main() -> None:
    options = rig.arguments(__doc__, SIZES).parse_args()
    rig.level_network()
    ours, entrants = rig.pagepass(options.pagepass), ["pagepass", "nginx 256k", "nginx 1m"]
    ROOT.mkdir(exist_ok=True)
    os.sched_setaffinity(0, {int(rig.CLIENT_CORE)})
    with contextlib.ExitStack() as stack:
        running = {}
        for name in entrants:
            port = rig.free_port()
            running[name] = stack.enter_context(rig.running(command(name, ours, port), port)), port
        for title in options.workloads:
            source = WORK / "upload.bin"
            source.write_bytes(os.urandom(1 << 20) * (SIZES[title] >> 20))
            os.sync()
            medians = rig.race(entrants, options.rounds, partial(put, source, running))
            rig.report(title, medians, "ms CPU/GB", entrants[1:])
            source.unlink()


if __name__ == "__main__":
    main()
