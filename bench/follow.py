#!/usr/bin/env python3
"""Races `pagepass follow` against `tail -F` into socat, and against rsyslog if it is installed.

Every contestant ships one log over TCP into a file, with the sender on one core and the receiver
on the other. A run ends when that file is whole and synced, and then its bytes are compared.
"""

import contextlib
import filecmp
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import link
import rig

WORK = rig.WORK / "follow"
LOGS, OUT, STATE = WORK / "logs", WORK / "out", WORK / "state"
LOG = LOGS / "app.log"
PORT = rig.free_port()

TAIL, RSYSLOG = "tail into socat", "rsyslog"
OURS = {
    "raw": ["--raw"],
    "raw, append-only": ["--raw", "--append-only"],
    "collect, plain": ["--plain"],
    "collect, TLS": [],
}

RSYSLOG_CONF = """
global(workDirectory="{state}" parser.escapeControlCharactersOnReceive="off")
module(load="imfile")
template(name="line" type="string" string="%rawmsg%\\n")
ruleset(name="ship") {{
    action(type="omfwd" target="{host}" port="{port}" protocol="tcp" template="line")
}}
input(type="imfile" file="{log}" tag="log" ruleset="ship" addMetadata="off")
"""


def line(number: int) -> bytes:
    """An access log's line of about 150 bytes."""
    return (
        f'192.0.2.{number % 251} - - [31/Jan/2025:12:00:00 +0000] "GET /items/{number} HTTP/1.1" '
        f'200 {number % 9973} "https://example.org/" "Mozilla/5.0 (X11; Linux x86_64)"\n'
    ).encode()


def backlog(size: int) -> Path:
    """A cached file of about `size` bytes."""
    path = WORK / f"backlog-{size}"
    if not path.exists():
        block = b"".join(map(line, range(7000)))
        with path.open("wb") as file:
            for number in range(max(1, size // len(block))):
                file.write(line(-number) + block)
            os.fsync(file.fileno())
    return path


@contextlib.contextmanager
def started(command: Sequence[object], core: str) -> Iterator[int]:
    with (WORK / "stderr").open("a") as log:
        process = subprocess.Popen(rig.pinned(core, command), stderr=log, start_new_session=True)
    try:
        yield process.pid
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def until(condition: Callable[[], bool], pause: float = 0.002) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting:\n{(WORK / 'stderr').read_text()}")
        time.sleep(pause)


def size_of(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


@dataclass
class Pair:
    """A sender and a receiver that are running."""

    sender: int
    receiver: int
    output: Path
    start: float

    def arrive(self, size: int, pause: float = 0.002) -> None:
        until(lambda: size_of(self.output) >= size, pause)

    def cpu(self) -> tuple[float, float]:
        return rig.cpu_seconds(self.sender), rig.cpu_seconds(self.receiver)

    def finish(self, size: int, before: tuple[float, float] = (0, 0)) -> rig.Sample:
        """Waits for `size` bytes, syncs them at the receiver's cost, and checks them."""
        self.arrive(size)
        syncing = time.process_time()
        with self.output.open() as file:
            os.fdatasync(file.fileno())
        syncing, elapsed = time.process_time() - syncing, time.monotonic() - self.start
        sender, receiver = (now - then for now, then in zip(self.cpu(), before, strict=True))
        self.check()
        return {
            "MB/s": size / elapsed / 1e6,
            "sender s/GB": sender / size * 1e9,
            "both s/GB": (sender + receiver + syncing) / size * 1e9,
        }

    def check(self) -> None:
        if subprocess.run(["cmp", LOG, self.output], check=False).returncode:
            raise SystemExit("the bytes differ")


@dataclass
class Races:
    pagepass: str
    size: int
    seconds: float

    def commands(self, name: str, host: str) -> tuple[list[object], list[object], Path]:
        """The sender, the receiver, and the file that results."""
        to, output = f"{host}:{PORT}", OUT / "app.log"
        socat = ["socat", "-u", "-b", "262144"]
        receiver: list[object] = [*socat, f"TCP-LISTEN:{PORT},bind={host},reuseaddr"]
        receiver.append(f"CREATE:{output}")
        if name == TAIL:
            pipeline = f'tail -c +1 -F "$0" | {" ".join(socat)} - TCP:{to},nodelay'
            return ["sh", "-c", pipeline, LOG], receiver, output
        if name == RSYSLOG:
            config = RSYSLOG_CONF.format(state=STATE, log=LOG, host=host, port=PORT)
            path = rig.written("rsyslog.conf", config)
            return ["rsyslogd", "-n", "-iNONE", "-f", path], receiver, output
        sender: list[object] = [self.pagepass, "follow", LOGS / "*.log", "--state", STATE]
        sender += ["--to", to, *OURS[name]]
        if name.startswith("raw"):
            return sender, receiver, output
        token = ["--token-file", rig.written("token", "a token for the benchmark")]
        receiver = [self.pagepass, "collect", OUT, "--listen", to, "--rotate-size", 0, *token]
        return [*sender, "--host", "web", *token], receiver, OUT / "web" / LOG.relative_to("/")

    @contextlib.contextmanager
    def pair(self, name: str, log: Path | None = None, over_link: bool = False) -> Iterator[Pair]:
        """Starts a contestant on `log`, or on a file of one line that has arrived already."""
        for directory in (LOGS, OUT, STATE):
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
        if log:
            LOG.hardlink_to(log)
        else:
            LOG.write_bytes(line(0))
        sender, receiver, output = self.commands(name, link.FAR if over_link else "127.0.0.1")
        if over_link:
            receiver = [*link.INSIDE, *receiver]
        with started(receiver, rig.CLIENT_CORE) as receiving:
            listening = f":{PORT:04X} 00000000:0000 0A"
            until(lambda: listening in Path(f"/proc/{receiving}/net/tcp").read_text())
            start = time.monotonic()
            with started(sender, rig.SERVER_CORE) as sending:
                pair = Pair(sending, receiving, output, start)
                if not log:
                    pair.arrive(size_of(LOG))
                yield pair

    def catch_up(self, name: str) -> rig.Sample:
        log = backlog(self.size // 16 if name == RSYSLOG else self.size)
        with self.pair(name, log) as pair:
            return pair.finish(size_of(log))

    def live(self, name: str) -> rig.Sample:
        """50,000 lines a second, each in a write of its own."""
        lines = list(map(line, range(int(50_000 * self.seconds))))
        with self.pair(name) as pair, LOG.open("ab", buffering=0) as log:
            before, pair.start = pair.cpu(), time.monotonic()
            for number, text in enumerate(lines):
                log.write(text)
                if number % 10 == 0:
                    time.sleep(max(0, pair.start + number / 50_000 - time.monotonic()))
            return pair.finish(size_of(LOG), before)

    def latency(self, name: str) -> rig.Sample:
        """From a line's write until it can be read at the receiver, for 100 lines a second."""
        delays = []
        with self.pair(name) as pair, LOG.open("ab", buffering=0) as log:
            for number in range(int(100 * self.seconds)):
                time.sleep(0.01)
                start = time.monotonic()
                log.write(line(number))
                pair.arrive(log.tell(), pause=0.00005)
                delays.append((time.monotonic() - start) * 1e3)
            pair.check()
        return {"median ms": statistics.median(delays), "worst ms": max(delays)}

    def link(self, name: str) -> rig.Sample:
        """The share of a limited link that is used, from the first byte on it to the last."""
        log = backlog(int(link.PAYLOAD * self.seconds))
        with link.limited(), self.pair(name, log, over_link=True) as pair:
            until(lambda: sent_by(pair.sender) > 10_000, pause=0.0005)
            start, before = time.monotonic(), sent_by(pair.sender)
            pair.arrive(size_of(log))
            elapsed, sent = time.monotonic() - start, size_of(log) - before
            pair.check()
        return {"% of link": 100 * sent / elapsed / link.PAYLOAD}

    def many_files(self, name: str) -> rig.Sample:
        with self.pair(name) as pair:
            names = [f"{number}.log" for number in range(5000)]
            start = time.monotonic()
            for number, file in enumerate(names):
                (LOGS / file).write_bytes(line(number) * 10)
            for file in names:
                copy = Pair(pair.sender, pair.receiver, pair.output.with_name(file), start)
                copy.arrive(size_of(LOGS / file))
            elapsed = time.monotonic() - start
            if filecmp.cmpfiles(LOGS, pair.output.parent, names, shallow=False)[0] != names:
                raise SystemExit("the bytes differ")
            time.sleep(5)
            before = pair.cpu()
            time.sleep(3)
            return {
                "s to ship": elapsed,
                "peak MiB": rig.memory_bytes(pair.sender, "VmHWM") / 2**20,
                "idle us": (pair.cpu()[0] - before[0]) * 1e6,
                "collector MiB": rig.memory_bytes(pair.receiver, "VmHWM") / 2**20,
            }


def sent_by(pid: int) -> int:
    """The bytes that have left the link's end in a process's namespace."""
    rows = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    return sum(int(row.split()[9]) for row in rows if "limited:" in row)


def main() -> None:
    parser = rig.arguments(__doc__, ["backlog", "live", "latency", "link", "files"])
    parser.add_argument("--mib", type=int, default=512, help="the size of the backlog")
    parser.add_argument("--contestants", nargs="+", choices=[TAIL, RSYSLOG, *OURS])
    options = parser.parse_args()
    races = Races(rig.pagepass(options.pagepass), options.mib << 20, options.seconds)
    peers = [TAIL, RSYSLOG] if shutil.which("rsyslogd") else [TAIL]
    collect = ["collect, plain", "collect, TLS"]
    workloads = {
        "backlog": (races.catch_up, [*peers, *OURS], "sender s/GB"),
        "live": (races.live, [*peers, "raw", *collect], "sender s/GB"),
        "latency": (races.latency, [TAIL, "raw", "collect, TLS"], "median ms"),
        "link": (races.link, [TAIL, *collect], None),
        "files": (races.many_files, ["collect, TLS"], None),
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that everything is cleaned up
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir()
    try:
        for workload in options.workloads:
            if workload == "link" and os.geteuid() != 0:
                print("link: skipped, because network namespaces need root", file=sys.stderr)
                continue
            measure, names, cost = workloads[workload]
            names = [name for name in names if name in (options.contestants or names)]
            medians = rig.race(names, 1 if workload == "files" else options.rounds, measure)
            rig.report(workload, medians, cost or "", peers if cost else [])
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
