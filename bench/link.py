"""A link of limited speed, between this process and a network namespace. Needs root."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator

BITS = 400_000_000
PAYLOAD = BITS / 8 * 1448 / 1514
"""The bytes a second that TCP can carry: the limit counts whole Ethernet frames."""

NEAR, FAR = "198.18.7.1", "198.18.7.2"
NAMESPACE = f"pagepass-bench-{os.getpid()}"
INSIDE = ["ip", "netns", "exec", NAMESPACE]
"""What runs a command at the far end."""


def enter_private_network() -> None:
    """Moves this process to a network namespace of its own, with only a loopback device."""
    clone_newnet = 0x4000_0000
    if ctypes.CDLL(None).unshare(clone_newnet) != 0:
        raise SystemExit("cannot make a network namespace (run as root)")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """A veth pair that is limited on the way to the far end."""
    enter_private_network()
    subprocess.run(["ip", "netns", "add", NAMESPACE], check=True)
    try:
        for line in [
            f"ip link add limited type veth peer name limited netns {NAMESPACE}",
            f"ip address add {NEAR}/30 dev limited",
            "ip link set limited up",
            f"tc qdisc add dev limited root tbf rate {BITS} burst 256k latency 20ms",
            f"ip -n {NAMESPACE} address add {FAR}/30 dev limited",
            f"ip -n {NAMESPACE} link set limited up",
        ]:
            subprocess.run(line.split(), check=True)
        yield
    finally:
        subprocess.run(["ip", "netns", "delete", NAMESPACE], check=True)
