#!/usr/bin/env python3
"""Races `pagepass copy HOST:PATH` against rsync and scp. Every contestant ends synced. Needs root.

CPU time is the whole machine's, since each contestant is several processes on two ends.
"""

import argparse
import contextlib
import itertools
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import copying
import link
import rig
from copying import sh

WORKLOADS = ["plain", "encrypted", "small", "link"]


@contextlib.contextmanager
def far_end(host: str, scratch: Path, prefix: list[str]) -> Iterator[tuple[str, str]]:
    """Runs sshd and an rsync daemon. Yields ssh's configuration and the daemon's URL."""
    for key in ("host", "user"):
        sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / key)
    Path("/run/sshd").mkdir(exist_ok=True)
    ssh_port, rsync_port = rig.free_port(), rig.free_port()
    sshd = rig.written(
        "sshd.conf",
        f"ListenAddress {host}:{ssh_port}\nHostKey {scratch}/host\nPidFile none\nUsePAM no\n"
        f"AuthorizedKeysFile {scratch}/user.pub\nStrictModes no\nPermitRootLogin yes\n"
        f"SetEnv HOME={scratch}\nSubsystem sftp internal-sftp\n",
    )
    # The peers get ssh's fastest cipher, and everyone its fastest key exchange.
    ssh = rig.written(
        "ssh.conf",
        f"Port {ssh_port}\nIdentityFile {scratch}/user\nStrictHostKeyChecking no\nLogLevel error\n"
        "UserKnownHostsFile /dev/null\nCiphers aes128-gcm@openssh.com\n"
        "KexAlgorithms curve25519-sha256\n",
    )
    rsyncd = rig.written(
        "rsyncd.conf",
        f"address = {host}\nport = {rsync_port}\nuid = 0\ngid = 0\nreverse lookup = no\n"
        f"log file = /dev/null\n[out]\npath = {scratch}\nread only = no\n",
    )
    servers: list[tuple[list[str], int]] = [
        ([shutil.which("sshd") or "sshd", "-D", "-f", sshd], ssh_port),
        (["rsync", "--daemon", "--no-detach", f"--config={rsyncd}"], rsync_port),
    ]
    with contextlib.ExitStack() as stack:
        for command, port in servers:
            stack.enter_context(copying.listening([*prefix, *command], host, port))
        yield ssh, f"rsync://{host}:{rsync_port}/out"


def race(workload: str, args: argparse.Namespace) -> None:
    base = copying.root(args.file_system)
    if workload == "small":
        source = copying.small_files(base, args.files)
    else:
        mebibytes = args.link_mebibytes if workload == "link" else args.mebibytes
        source = copying.large_file(base, mebibytes)
    if args.rounds == 0:
        return
    copying.warm(source)
    scratch, serial = Path(tempfile.mkdtemp(prefix="out-", dir=base)), itertools.count()
    is_link = workload == "link"
    host, prefix = (link.FAR, link.INSIDE) if is_link else ("127.0.0.1", [])
    network = link.limited() if is_link else contextlib.nullcontext()

    with network, far_end(host, scratch, prefix) as (config, daemon):
        shell, there = f"ssh -F {config}", f"{host}:{scratch}"
        ours = [args.binary, "copy", "-qa", "-e", shell, "--remote-path", args.binary]
        commands = {
            "pagepass-plain": ([*ours, "--plain"], there),
            "pagepass": (ours, there),
            "rsync-daemon": (["rsync", "-aW"], daemon),
            "rsync-ssh": (["rsync", "-aW", "-e", shell], there),
            "scp": (["scp", "-qp", "-F", config], there),
        }
        names = {
            "plain": ["pagepass-plain", "rsync-daemon"],
            "encrypted": ["pagepass", "rsync-ssh", "scp"],
            "small": ["pagepass-plain", "pagepass", "rsync-daemon", "rsync-ssh"],
            "link": ["pagepass-plain", "pagepass", "rsync-daemon"],
        }[workload]

        def measure(name: str) -> rig.Sample:
            (command, prefix), copy = commands[name], scratch / str(next(serial))
            operands = [f"{source}/" if source.is_dir() else str(source), f"{prefix}/{copy.name}"]
            sh("sync", "-f", base)
            # One syncfs at the end is the cheapest way for a peer to be as durable.
            script = f"{shlex.join([*command, *operands])} && sync -f {shlex.quote(str(base))}"
            sample = copying.timed(["sh", "-c", script])
            del sample["cpu s"]
            if is_link:
                sample["% of link"] = 100 * source.stat().st_size / sample["s"] / link.PAYLOAD
            if args.check:
                copying.check(source, copy)
            if source.is_file() or args.file_system == "tmpfs":
                sh("rm", "-r", copy)
            return sample

        medians = rig.race(names, args.rounds, measure)
    peers = [name for name in names if not name.startswith("pagepass")]
    rig.report(workload, medians, "machine s" if workload == "plain" else "s", peers)
    if not args.keep or args.file_system == "tmpfs":
        sh("rm", "-r", scratch)


def main() -> None:
    parser = rig.arguments(__doc__, WORKLOADS)
    parser.add_argument("--file-system", default="disk", choices=list(copying.ROOTS))
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--mebibytes", type=int, default=4096)
    parser.add_argument("--link-mebibytes", type=int, default=512)
    parser.add_argument("--check", action="store_true", help="compare each copy with its source")
    parser.add_argument("--keep", action="store_true", help="leave the data for another run")
    args = parser.parse_args()
    args.binary = rig.pagepass(args.pagepass)
    link.enter_private_network()
    try:
        for workload in args.workloads:
            race(workload, args)
    finally:
        if not args.keep:
            copying.clean()


if __name__ == "__main__":
    main()
