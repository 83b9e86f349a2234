#!/usr/bin/env python3
"""Times the page of a large folder in Chromium, and weighs the server. Needs chromedriver."""

import contextlib
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import rig

ENTRIES = {"20k": 20_000, "100k": 100_000, "1M": 1_000_000}
OPEN = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

MEASURE = """
const [{responseStart, domContentLoadedEventEnd}] = performance.getEntriesByType("navigation");
const painted = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
const timed = async action => {
    await painted();
    const start = performance.now();
    action();
    await painted();
    return performance.now() - start;
};
const type = text => () => {
    filter.value = text;
    filter.dispatchEvent(new Event("input"));
};
return (async () => {
    const [keys, sorts] = [[], []];
    for (const text of ["p", "ph", "pho", "phot", "photo", "photo-", "photo-7", ""])
        keys.push(await timed(type(text)));
    for (const column of [1, 1, 2, 2, 0, 0])
        sorts.push(await timed(() => document.querySelectorAll("th button")[column].click()));
    const [paint] = performance.getEntriesByName("first-contentful-paint");
    return {
        "ms to reply": responseStart,
        "then to first rows": paint.startTime - responseStart,
        "or to ready": domContentLoadedEventEnd - responseStart,
        "ms a key": Math.max(...keys),
        "ms a sort": Math.max(...sorts),
    };
})();
"""


@contextlib.contextmanager
def browser() -> Iterator[Callable[[str, object], Any]]:
    """Yields a function that posts a WebDriver command."""
    port = rig.free_port()
    url = f"http://127.0.0.1:{port}/session"

    def call(command: str, body: object) -> Any:  # noqa: ANN401
        return json.load(OPEN(url + command, json.dumps(body).encode()))["value"]

    cores = f"{rig.SERVER_CORE},{rig.CLIENT_CORE}"
    with rig.running(["chromedriver", f"--port={port}"], port, cores):
        flags = ["--headless", "--disable-gpu", "--disable-background-networking"]
        flags += ["--disable-dev-shm-usage"] + ["--no-sandbox"] * (os.geteuid() == 0)
        wanted = {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}
        url += "/" + call("", {"capabilities": wanted})["sessionId"]
        try:
            yield call
        finally:
            OPEN(urllib.request.Request(url, method="DELETE"))


def fill(folder: str, count: int) -> None:
    """Names in shuffled order, as links to a thousand sparse files of random size and time."""
    chance = random.Random(1)
    names = [f"{folder}/photo-{number}-2026.jpg" for number in chance.sample(range(count), count)]
    for name in names[:1000]:
        with open(name, "wb") as file:
            file.truncate(chance.randrange(1 << 24))
        os.utime(name, (0, chance.randrange(1_500_000_000, 1_800_000_000)))
    for name in names[1000:]:
        os.link(names[chance.randrange(1000)], name)


def main() -> None:
    parser = rig.arguments(__doc__, ENTRIES, has_rounds=False)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    binary = rig.pagepass(args.pagepass)
    for workload in args.workloads:
        with tempfile.TemporaryDirectory(dir=rig.WORK) as folder, browser() as call:
            fill(folder, ENTRIES[workload])
            port, runs = rig.free_port(), []
            url = f"http://127.0.0.1:{port}/"
            with rig.running([binary, "serve", folder, "--listen", port], port) as pid:
                subprocess.run(["curl", "-fsSo", "/dev/null", "--noproxy", "*", url], check=True)
                peak = rig.memory_bytes(pid, "VmHWM")
                for _ in range(args.rounds):
                    call("/url", {"url": "about:blank"})
                    time.sleep(0.5)
                    call("/url", {"url": url})
                    runs.append(call("/execute/sync", {"script": MEASURE, "args": []}))
            medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            rig.report(workload, {"pagepass": {**medians, "MB": peak / 1e6}}, "MB", [])


if __name__ == "__main__":
    main()
