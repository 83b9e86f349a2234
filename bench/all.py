#!/usr/bin/env python3
"""Runs a short form of every race, and prints one table of ratios. It takes about ten minutes.

A ratio is the best peer's cost over pagepass's, so above 1 pagepass is better. Needs root, and on
PATH the peers that docs/performance.md names.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile

import rig
from rig import Sample

RACES = {
    "serve": "serve.py --rounds 15 --seconds 0.15 --workloads 1k 16k 64k 10k-files 1m 64m close",
    "many-files": "serve.py --rounds 5 --seconds 0.3 --workloads 200k-cold 200k-files",
    "upload": "upload.py --rounds 5 --workloads 256m",
    "https": "https.py --rounds 7 --seconds 0.4",
    "http2": "http2.py --rounds 5 --seconds 0.3 --workloads 1k 16k 1m 16k-tls 1m-tls",
    "live": "live.py --rounds 3 --seconds 2 --workloads fewer --contestants pagepass icecast",
    "relay": "relay.py --rounds 11 --seconds 0.15 --workloads 1k 64k 1m stream",
    "gateway": "gateway.py --rounds 7 --seconds 0.2 --workloads 1k 64k 1m 1k-h2-tls",
    "store": "store.py --rounds 7 --seconds 0.2 --workloads 1k 10k-objects 64k 1m"
    " --caches pagepass nginx",
    "copy": "local_copy.py --rounds 5 --files 30000 --file-systems tmpfs --caches hot"
    " --tools pagepass cp cpz --workloads small overwrite",
    "remote-copy": "remote_copy.py --rounds 1 --mebibytes 1024 --file-system tmpfs"
    " --workloads encrypted",
    "sync": "sync.py --rounds 3 --files 50000 --mebibytes 512 --file-system tmpfs"
    " --workloads unchanged blocks",
    "download": "download.py --rounds 3 --mib 256 --workloads http https",
    "pipe": "pipe.py --rounds 3 --mebibytes 512 --workloads file pipe",
    "follow": "follow.py --rounds 3 --mib 128 --workloads backlog"
    " --contestants 'tail into socat' 'collect, TLS'",
    "logs": "logs.py --rounds 3 --mib 256",
}
PEERS = {
    "nginx -v": (1, 31),
    "haproxy -v": (3, 0),
    "lighttpd -v": (1, 4, 79),
    "h2o -v": (2, 3),
    "icecast2 -v": (2, 4),
}
"""How each peer tells its version, and the oldest that is worth beating."""


def check_peers() -> None:
    for command, oldest in PEERS.items():
        said = subprocess.getoutput(command)
        found = re.search(r"\d+(\.\d+)+", said)
        if not found or tuple(map(int, found[0].split("."))) < oldest:
            wanted = f"{command.split()[0]} {'.'.join(map(str, oldest))}"
            raise SystemExit(f"put {wanted} or later on PATH; `{command}` says: {said}")
        print(command.split()[0], found[0], file=sys.stderr)


def row(race: str, title: str, cost: str, medians: dict[str, Sample], peers: list[str]) -> str:
    """The first of pagepass's entries against the cheapest peer."""
    ours = next(name for name in medians if name not in peers)
    best = min(peers, key=lambda name: medians[name][cost])

    def ratio(word: str) -> str:
        columns = [key for key in medians[ours] if word in key and medians[ours][key]]
        return "".join(f"{medians[best][key] / medians[ours][key]:.2f}x" for key in columns[:1])

    figures = [f"{medians[name][cost]:,.2f}" for name in (ours, best)]
    overall = f"{medians[best][cost] / medians[ours][cost]:.2f}x"
    cells = [f"{race} {title}", cost, *figures, best, overall, ratio("machine"), ratio("p99")]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    options = rig.arguments(__doc__, RACES, has_rounds=False).parse_args()
    check_peers()
    binary, rows = rig.pagepass(options.pagepass), []
    for race in options.workloads:
        script, *flags = shlex.split(RACES[race])
        with tempfile.NamedTemporaryFile("r") as results:
            command = [sys.executable, str(rig.HERE / script), "--pagepass", binary, *flags]
            environment = os.environ | {rig.RESULTS: results.name}
            subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
            rows += [row(race, *json.loads(line)) for line in results]
    print("| Race | Cost | pagepass | Best peer | Which | Ratio | Whole machine | p99 |")
    print("|---|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
