"""Chooses the network interfaces of a private Gloo group."""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

# In NCCL's notation, and in the order in which it tries them.
_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")


def gloo_devices(loopback: bool, like_nccl: bool) -> list[Any]:
    """NCCL's ranks meet over TCP, so with `like_nccl` Gloo can connect wherever NCCL can."""
    gloo: Any = dist.ProcessGroupGloo
    if loopback:
        return [gloo.create_device(hostname="127.0.0.1")]
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [gloo.create_device(interface=name) for name in chosen.split(",")]
    if like_nccl:
        for name in nccl_interfaces([name for _, name in socket.if_nameindex()], os.environ.get("NCCL_SOCKET_IFNAME")):
            with contextlib.suppress(RuntimeError):  # It has no address.
                return [gloo.create_device(interface=name)]
    return [gloo.create_default_device()]


def nccl_interfaces(names: Sequence[str], setting: str | None) -> list[str]:
    """Those that NCCL would take, best first. A setting lists prefixes: "^" excludes them, and "=" makes them exact."""

    def matches(name: str, pattern: str) -> bool:
        listed = tuple(filter(None, pattern.lstrip("^=").split(",")))
        is_listed = name in listed if pattern.lstrip("^").startswith("=") else name.startswith(listed)
        return is_listed != pattern.startswith("^")

    patterns = [setting] if setting else _NCCL_DEFAULTS
    return list(dict.fromkeys(name for pattern in patterns for name in names if matches(name, pattern)))
