#!/usr/bin/env python3
"""Races downloads of one large file from nginx, with the client and nginx on a core each."""

import argparse
import contextlib
import filecmp
import functools
import os
import resource
import subprocess
import sys
import time

import link
import rig
from link import NEAR
from rig import CLIENT_CORE, WORK, Sample
from servers import CERTIFICATE, KEY, make_certificate

SOURCE, COPY = WORK / "download" / "source.bin", WORK / "download" / "copy.bin"
WORKLOADS = ["http", "http-sync", "https", "limited"]


def commands(pagepass: str, url: str, sync: bool) -> dict[str, list[str]]:
    aria2 = ["aria2c", "-q", "--no-conf", "--file-allocation=falloc", "-d", str(COPY.parent)]
    aria2 += ["-o", COPY.name, f"--ca-certificate={CERTIFICATE}", url]
    peers = {
        "curl": ["curl", "-fsS", "--cacert", str(CERTIFICATE), "-o", str(COPY), url],
        "aria2": aria2,
        "aria2-x4": [*aria2, "-x4", "-s4"],
    }
    if sync:
        then_sync = ["sh", "-c", '"$@" && sync "$0"', str(COPY)]
        peers = {name: then_sync + command for name, command in peers.items()}
    ours = [pagepass, "copy", url, str(COPY), f"--cacert={CERTIFICATE}"]
    return peers | {"pagepass": ours + ["--sync"] * sync}


def measure(command: list[str], limited: bool) -> Sample:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    cpu, machine, start = spent(), rig.machine_seconds(), time.monotonic()
    subprocess.run(rig.pinned(CLIENT_CORE, command), check=True)
    seconds, machine, cpu = time.monotonic() - start, rig.machine_seconds() - machine, spent() - cpu
    filecmp.clear_cache()
    if not filecmp.cmp(SOURCE, COPY, shallow=False):
        raise SystemExit(f"{command[0]} wrote other bytes")
    COPY.unlink()
    size = SOURCE.stat().st_size
    sample = {
        "MiB/s": size / seconds / 2**20,
        "ms CPU/GiB": cpu * 1e3 * 2**30 / size,
        "ms machine/GiB": machine * 1e3 * 2**30 / size,
    }
    if limited:
        sample["% of link"] = 100 * size / seconds / link.PAYLOAD
    return sample


def make_source(mib: int) -> None:
    if not SOURCE.exists() or SOURCE.stat().st_size != mib << 20:
        with SOURCE.open("wb") as source:
            for _ in range(mib):
                source.write(os.urandom(1 << 20))
            os.fsync(source.fileno())


def race(workload: str, pagepass: str, args: argparse.Namespace) -> None:
    limited, secure, port = workload == "limited", workload == "https", rig.free_port()
    make_source(min(args.mib, 160) if limited else args.mib)
    listen = f"listen 127.0.0.1:{port} {'ssl' * secure};" + f"listen {NEAR}:{port};" * limited
    config = f"""
        daemon off; worker_processes 1; pid {WORK}/nginx.pid; events {{}}
        http {{
            access_log off; sendfile on; output_buffers 1 128k; root {SOURCE.parent};
            ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
            ssl_certificate {CERTIFICATE}; ssl_certificate_key {KEY}; ssl_buffer_size 64k;
            server {{ {listen} }}
        }}"""
    nginx = ["nginx", "-e", "stderr", "-c", rig.written("nginx-download.conf", config)]
    url = f"http{'s' * secure}://{NEAR if limited else 'localhost'}:{port}/{SOURCE.name}"
    with contextlib.ExitStack() as stack:
        prefix = link.INSIDE if limited else []
        stack.enter_context(link.limited() if limited else contextlib.nullcontext())
        stack.enter_context(rig.running(nginx, port))
        runs = {
            name: functools.partial(measure, prefix + command, limited)
            for name, command in commands(pagepass, url, workload == "http-sync").items()
        }
        medians = rig.race(args.clients or list(runs), args.rounds, lambda name: runs[name]())
    rig.report(workload, medians, "ms CPU/GiB", [name for name in runs if name != "pagepass"])


def main() -> None:
    parser = rig.arguments(__doc__, WORKLOADS)
    parser.add_argument("--mib", type=int, default=512, help="the size of the file")
    parser.add_argument("--clients", nargs="+", help="race only these")
    args = parser.parse_args()
    pagepass = rig.pagepass(args.pagepass)
    SOURCE.parent.mkdir(exist_ok=True)
    make_certificate()
    try:
        for workload in args.workloads:
            if workload == "limited" and os.geteuid() != 0:
                print("limited: skipped, since a network namespace needs root", file=sys.stderr)
            else:
                race(workload, pagepass, args)
    finally:
        SOURCE.unlink(missing_ok=True)
        COPY.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
