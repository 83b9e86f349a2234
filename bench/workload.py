"""The files that the HTTP races ask for, and the load that asks for them."""

import contextlib
import http.client
import os
import random
import subprocess
import time
from typing import NamedTuple

from rig import CLIENT_CORE, WORK, Sample, cpu_seconds, machine_seconds, pinned, tool

ROOT = WORK / "site"


class Workload(NamedTuple):
    size: int
    files: int = 1
    connections: int = 64
    depth: int = 1
    """Requests pipelined at a time; 0 for one request per connection."""

    @property
    def folder(self) -> str:
        """The URL path of its files, which are 0.bin, 1.bin and so on."""
        return f"/{self.size}x{self.files}"

    def make_files(self) -> None:
        folder = ROOT / self.folder[1:]
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / f"{self.files - 1}.bin").exists():
            for number in range(self.files):
                (folder / f"{number}.bin").write_bytes(os.urandom(self.size))
            os.sync()
            time.sleep(2)  # A file that was written a moment ago is copied and hashed.

    def command(self, port: int, seconds: float) -> list[str]:
        """Prints the responses, body bytes, seconds and p99 in microseconds."""
        asked = [self.size, f"{self.folder}/%d.bin", self.files, self.depth]
        return pinned(CLIENT_CORE, [tool("load"), port, self.connections, seconds, *asked])

    def check_bodies(self, port: int) -> None:
        """The load generator discards bodies, so compare a sample with the files."""
        with contextlib.closing(http.client.HTTPConnection("localhost", port)) as client:
            for number in random.sample(range(self.files), min(self.files, 50)):
                path = f"{self.folder}/{number}.bin"
                client.request("GET", path)
                if client.getresponse().read() != (ROOT / path[1:]).read_bytes():
                    raise SystemExit(f"wrong body for {path}")

    def warm_up(self, port: int) -> None:
        """Asks for about every file a few times, as far as three seconds allow."""
        subprocess.check_output(self.command(port, min(0.15 + self.files / 6000, 3)))

    def measure(self, pid: int, port: int, seconds: float) -> Sample:
        """Warms a server up, and takes a sample."""
        self.warm_up(port)
        sample = self.sample(pid, port, seconds)
        self.check_bodies(port)
        return sample

    def sample(self, pid: int, port: int, seconds: float) -> Sample:
        """Loads a server, and charges its CPU time to the responses received."""
        cpu, machine = cpu_seconds(pid), machine_seconds()
        output = subprocess.check_output(self.command(port, seconds))
        cpu, machine = cpu_seconds(pid) - cpu, machine_seconds() - machine
        _, received, elapsed, p99 = map(float, output.split())
        responses = received / self.size
        return {
            "req/s": responses / elapsed,
            "us CPU": cpu / responses * 1e6,
            "us machine": machine / responses * 1e6,
            "us p99": p99,
        }
