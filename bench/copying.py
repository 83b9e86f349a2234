"""What the copy races share: test data, file systems to put it on, and timing a whole command."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import rig

ROOTS = {
    "disk": rig.WORK / "copy",
    "tmpfs": Path("/dev/shm/pagepass-bench"),
    "xfs": rig.WORK / "xfs",
}
IMAGE = rig.WORK / "xfs.img"
MIB = 1 << 20


def sh(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def root(file_system: str) -> Path:
    """A directory on that file system. The XFS image is not cached a second time underneath."""
    path = ROOTS[file_system]
    path.mkdir(parents=True, exist_ok=True)
    if file_system == "xfs" and not path.is_mount():
        sh("truncate", "-s", "24G", IMAGE)
        sh("mkfs.xfs", "-qf", IMAGE)
        sh("mount", "-o", "loop", IMAGE, path)
        sh("losetup", "--direct-io=on", sh("findmnt", "-no", "SOURCE", path))
    return path


def clean() -> None:
    if ROOTS["xfs"].is_mount():
        sh("umount", ROOTS["xfs"])
    sh("rm", "-rf", IMAGE, *ROOTS.values())


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """Makes `path` unless an earlier run with --keep left it."""
    if not path.exists():
        part = path.with_suffix(".part")
        sh("rm", "-rf", part)
        make(part)
        part.rename(path)
    return path


def small_files(base: Path, count: int, largest: int = 8192) -> Path:
    """`count` files of up to `largest` bytes, a hundred to a directory, three levels deep."""

    def make(tree: Path) -> None:
        rng = random.Random(count)
        data = rng.randbytes(2 * largest)
        for index in range(count):
            directory = f"{tree}/{index // 3000}/{index // 100}"
            if index % 100 == 0:
                os.makedirs(directory)
            start = rng.randint(0, largest)
            with open(f"{directory}/file-{index}", "wb") as file:
                file.write(data[start : start + rng.randint(0, largest)])

    return made(base / f"small-{count}-{largest}", make)


def large_file(base: Path, mebibytes: int) -> Path:
    def make(path: Path) -> None:
        data = random.Random(0).randbytes(MIB)
        with path.open("wb") as file:
            for index in range(mebibytes):
                file.write(index.to_bytes(8) + data[8:])

    return made(base / f"large-{mebibytes}", make)


def source_tree(base: Path, origin: Path) -> Path:
    return made(base / "source", lambda tree: shutil.copytree(origin, tree, symlinks=True))


def warm(path: Path) -> None:
    sh("sh", "-c", 'find "$0" -type f -exec cat {} + > /dev/null', path)


def drop_caches() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def timed(command: Sequence[object]) -> rig.Sample:
    """Seconds and CPU seconds of a command and its children, and of the whole machine."""
    machine, start = rig.machine_seconds(), time.perf_counter()
    words = [str(word) for word in command]
    _, status, usage = os.wait4(os.posix_spawnp(words[0], words, os.environ), 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"{words} failed")
    cpu = usage.ru_utime + usage.ru_stime
    return {"s": seconds, "cpu s": cpu, "machine s": rig.machine_seconds() - machine}


@contextlib.contextmanager
def listening(command: Sequence[object], host: str, port: int) -> Iterator[None]:
    """Runs a server on every core until the block ends."""
    server = subprocess.Popen([str(word) for word in command], stdin=subprocess.DEVNULL)
    try:
        for _ in range(500):
            with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
                break
            time.sleep(0.01)
        else:
            raise SystemExit(f"{command} did not start")
        yield
    finally:
        server.terminate()
        server.wait()


def check(source: Path, copy: Path) -> None:
    """Fails unless the two agree in every name and byte."""
    sh("diff", "-rq", "--no-dereference", source, copy)
