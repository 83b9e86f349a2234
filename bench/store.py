#!/usr/bin/env python3
"""Races HTTP caches on one core: hits, a fill, a crowd at a cold object, and the index's memory.

Needs on PATH: nginx, varnishd and traffic_server 9.
"""

import contextlib
import http.client
import os
import selectors
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import rig
from paired import Measure, paired, warmed
from rig import CLIENT_CORE, WORK, Sample, cpu_seconds, free_port, running, tool, written
from workload import ROOT, Workload

HITS = {
    "1k": Workload(1 << 10),
    "10k-objects": Workload(4 << 10, files=10_000),
    "64k": Workload(64 << 10),
    "1m": Workload(1 << 20, connections=16),
}
PEERS = ["nginx", "varnish", "trafficserver"]
LARGE = 1 << 30
CROWD = 200
ORIGIN_RATE = 200e6


def nginx_with(name: str, http: str) -> list[str]:
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    config = f"""
        daemon off; worker_processes 1; pid {WORK}/{name}.pid; worker_rlimit_nofile 20000;
        {"user root;" if os.geteuid() == 0 else ""}
        events {{ worker_connections 4096; }}
        http {{
            access_log off; keepalive_requests 1000000000; sendfile on;
            {" ".join(f"{kind}_temp_path {WORK}/nginx-{kind};" for kind in kinds)}
            {http}
        }}"""
    return ["nginx", "-e", "stderr", "-c", written(f"{name}.conf", config)]


def nginx(port: int, origin: int, store: str) -> list[str]:
    http = f"""
        open_file_cache max=15000; proxy_cache_path {store} keys_zone=all:16m use_temp_path=off;
        server {{
            listen 127.0.0.1:{port} backlog=4096;
            location / {{
                proxy_pass http://127.0.0.1:{origin}; proxy_http_version 1.1; proxy_cache all;
                proxy_cache_lock on; proxy_cache_lock_timeout 60s; proxy_cache_lock_age 60s;
                proxy_buffers 16 128k; proxy_temp_file_write_size 1m;
            }}
        }}"""
    return nginx_with("store", http)


def varnish(port: int, origin: int, store: str) -> list[str]:
    """It keeps objects in memory, and so writes nothing to a disk."""
    addresses = ["-a", f"127.0.0.1:{port}", "-b", f"127.0.0.1:{origin}"]
    tuning = ["-s", "malloc,1500M", "-p", "thread_pools=1", "-p", f"thread_pool_min={CROWD + 50}"]
    return ["varnishd", "-F", "-j", "none", "-n", store, *addresses, *tuning]


def trafficserver(port: int, origin: int, store: str) -> list[str]:
    numbers = {
        "exec_thread.autoconfig": 0,
        "exec_thread.limit": 1,
        "exec_thread.affinity": 0,
        "accept_threads": 0,
        "log.logging_enabled": 0,
        "http.wait_for_cache": 1,
        "http.cache.open_write_fail_action": 5,
        "http.cache.max_open_read_retries": 100,
        "cache.ram_cache.size": 256 << 20,
        "cache.ram_cache_cutoff": 4 << 20,
    }
    texts = {"http.server_ports": f"{port}:ip-in=127.0.0.1", "admin.user_id": "#-1"}
    texts |= {"local_state_dir": store, "log.logfile_dir": store, "crash_log_helper": "NULL"}
    texts |= {"body_factory.template_sets_dir": store}
    records = [f"CONFIG proxy.config.{key} INT {value}" for key, value in numbers.items()]
    records += [f"CONFIG proxy.config.{key} STRING {value}" for key, value in texts.items()]
    files = {
        "records.config": "\n".join(records),
        "remap.config": f"map / http://127.0.0.1:{origin}/",
        "storage.config": f"{store} 2G",
        "ip_allow.yaml": "ip_allow: [{apply: in, ip_addrs: 127.0.0.1, action: allow}]",
    }
    for name, text in files.items():
        Path(store, name).write_text(text + "\n")
    return ["env", f"PROXY_CONFIG_CONFIG_DIR={store}", "traffic_server"]


class SlowOrigin:
    """Answers every request with a large object at a limited rate, once a crowd has had time."""

    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener
        self.first_bytes: list[float] = []
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                peer = self.listener.accept()[0]
                threading.Thread(target=self.answer, args=[peer], daemon=True).start()

    def answer(self, peer: socket.socket) -> None:
        lines = f'Content-Length: {LARGE}\r\nCache-Control: max-age=3600\r\nETag: "1"'
        piece = bytes(256 << 10)
        with peer, contextlib.suppress(OSError):
            if not peer.recv(4096):
                return
            time.sleep(0.5)
            start = time.monotonic()
            self.first_bytes.append(start)
            peer.sendall(f"HTTP/1.1 200 OK\r\n{lines}\r\n\r\n".encode())
            for sent in range(0, LARGE, len(piece)):
                time.sleep(max(0, start + sent / ORIGIN_RATE - time.monotonic()))
                peer.sendall(piece)


def ask(port: int, path: str) -> socket.socket:
    client = socket.create_connection(("127.0.0.1", port))
    client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return client


def read_head(client: socket.socket) -> None:
    """Returns once the body has begun too, and takes none of it."""
    while b"\r\n\r\n" not in (start := client.recv(2048, socket.MSG_PEEK))[:-1]:
        if not start:
            raise SystemExit("the cache closed the connection")
        time.sleep(0.0002)
    if not client.recv(start.index(b"\r\n\r\n") + 4).startswith(b"HTTP/1.1 200"):
        raise SystemExit(f"the cache answered {start[:200]!r}")


def discard(client: socket.socket, left: int) -> None:
    scratch = bytearray(4 << 20)
    while left:
        taken = client.recv_into(scratch, min(left, len(scratch)), socket.MSG_TRUNC)
        if not taken:
            raise SystemExit("the body was cut")
        left -= taken


def stored_objects(metrics: int) -> int:
    with urllib.request.urlopen(f"http://127.0.0.1:{metrics}/metrics") as page:
        lines = page.read().decode().splitlines()
    return next(int(it.split()[1]) for it in lines if it.startswith("pagepass_serve_store_objects"))


class Race:
    def __init__(self, program: str, seconds: float) -> None:
        self.program, self.seconds = program, seconds

    def command(self, name: str, port: int, origin: int, store: str) -> list[str]:
        """Other names than the peers are `pagepass` or the path of a build, and then flags."""
        peer = {"nginx": nginx, "varnish": varnish, "trafficserver": trafficserver}.get(name)
        if peer:
            return peer(port, origin, store)
        program, *flags = name.split()
        flags += ["--proxy", f"/=http://127.0.0.1:{origin}", "--listen", f"127.0.0.1:{port}"]
        flags += ["--store", store, "--workers=1"]
        return [self.program if program == "pagepass" else program, "serve", *flags]

    @contextlib.contextmanager
    def cache(self, name: str, origin: int) -> Iterator[tuple[int, int]]:
        """Runs an empty cache; yields its pid and port."""
        port = free_port()
        with (
            tempfile.TemporaryDirectory(dir=WORK) as store,
            running(self.command(name, port, origin, store), port) as pid,
        ):
            yield pid, port

    @contextlib.contextmanager
    def origin(self) -> Iterator[int]:
        port = free_port()
        places = f"root {ROOT}; location /many {{ return 200 x; }}"
        server = f"server {{ listen 127.0.0.1:{port}; expires 1h; {places} }}"
        with running(nginx_with(f"origin-{port}", server), port, CLIENT_CORE):
            yield port

    def hits(self, load: Workload, name: str) -> Iterator[Measure]:
        """The origin is gone by then, so a miss would fail the load."""
        with contextlib.ExitStack() as stack:
            with self.origin() as origin:
                pid, port = stack.enter_context(self.cache(name, origin))
                with contextlib.closing(http.client.HTTPConnection("localhost", port)) as client:
                    for number in range(load.files):
                        client.request(
                            "GET", f"{load.folder}/{number}.bin", headers={"Host": "localhost"}
                        )
                        client.getresponse().read()
                measure = warmed(load, pid, port, self.seconds)
            yield measure

    def fill(self, name: str) -> Sample:
        """One client gets a cold object. The time until all is on the disk is charged too."""
        with self.origin() as origin, self.cache(name, origin) as (pid, port):
            os.sync()
            cpu, machine, start = cpu_seconds(pid), rig.machine_seconds(), time.monotonic()
            with ask(port, "/large.bin") as client:
                read_head(client)
                discard(client, LARGE)
            seconds = time.monotonic() - start
            os.sync()
            cpu, machine = cpu_seconds(pid) - cpu, rig.machine_seconds() - machine
        return {"ms CPU": cpu * 1e3, "ms machine": machine * 1e3, "ms": seconds * 1e3}

    def crowd(self, name: str) -> Sample:
        """Each client leaves with its first byte, but one stays to the end."""
        with contextlib.ExitStack() as stack:
            origin = SlowOrigin(stack.enter_context(socket.create_server(("127.0.0.1", 0))))
            _, port = stack.enter_context(self.cache(name, origin.listener.getsockname()[1]))
            waiting = stack.enter_context(selectors.DefaultSelector())
            clients = [stack.enter_context(ask(port, "/cold")) for _ in range(CROWD)]
            for client in clients:
                waiting.register(client, selectors.EVENT_READ, client)
            while waiting.get_map():
                for key, _ in waiting.select():
                    read_head(key.data)
                    waiting.unregister(key.data)
            delay = time.monotonic() - origin.first_bytes[0]
            for client in clients[1:]:
                client.close()
            discard(clients[0], LARGE)
            return {"ms to the last first byte": delay * 1e3, "fetches": len(origin.first_bytes)}

    def memory(self, objects: int) -> Sample:
        """What each object adds: once they are stored, and after a restart."""
        port, metrics = free_port(), free_port()
        with self.origin() as origin, tempfile.TemporaryDirectory(dir=WORK) as store:
            name = f"pagepass --cache-size=1M --metrics=127.0.0.1:{metrics}"
            command = self.command(name, port, origin, store)
            load = rig.pinned(CLIENT_CORE, [tool("load"), port, 16, 2, 1, "/many/%d", 2**31 - 1])
            with running(command, port) as pid:
                empty, count = rig.memory_bytes(pid), 0
                while count < objects:
                    # The load would repeat its paths.
                    load[-2] = f"/many/{count}/%d"
                    subprocess.check_output(load)
                    count = stored_objects(metrics)
                time.sleep(3)
                filled = rig.memory_bytes(pid) - empty
            start = time.monotonic()
            with running(command, port) as pid:
                while stored_objects(metrics) < count:
                    time.sleep(0.05)
                listed, restarted = time.monotonic() - start, rig.memory_bytes(pid) - empty
        sample = {"bytes each": filled / count, "after a restart": restarted / count}
        return sample | {"objects": count, "s to list them": listed}


def main() -> None:
    parser = rig.arguments(__doc__, [*HITS, "fill", "crowd", "memory"])
    parser.add_argument("--caches", nargs="+", default=["pagepass", *PEERS])
    parser.add_argument(
        "--objects", type=int, default=1_000_000, help="for memory; 4 KiB of disk each"
    )
    parser.set_defaults(rounds=9, seconds=0.25)
    options = parser.parse_args()
    rig.level_network()
    socket.setdefaulttimeout(60)
    race, names = Race(rig.pagepass(options.pagepass), options.seconds), options.caches
    for title in options.workloads:
        if title == "fill":
            ROOT.mkdir(exist_ok=True)
            with open(ROOT / "large.bin", "wb") as large:
                large.writelines([os.urandom(1 << 20)] * (LARGE >> 20))
            rig.report(title, rig.race(names, options.rounds, race.fill), "ms CPU", PEERS)
            (ROOT / "large.bin").unlink()
        elif title == "crowd":
            cost = "ms to the last first byte"
            rig.report(title, rig.race(names, min(options.rounds, 3), race.crowd), cost, PEERS)
        elif title == "memory":
            rig.report(title, {"pagepass": race.memory(options.objects)}, "bytes each", [])
        else:
            HITS[title].make_files()
            paired(title, options.rounds, names, partial(race.hits, HITS[title]), "us CPU")


if __name__ == "__main__":
    main()
