"""The private Gloo group listens where NCCL does."""

import socket

import pytest
import torch.distributed as dist
from helpers import in_processes, outcome_of

import thinreduce as tr
from thinreduce.parallel.transport.process_group.interfaces import gloo_devices, nccl_interfaces


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, ["ib0", "eth1", "eth10", "docker0", "lo"]),
        ("eth1", ["eth1", "eth10"]),
        ("=eth1,ib0", ["eth1", "ib0"]),
        ("^lo,eth", ["docker0", "ib0"]),
        ("^=lo,eth1,docker0", ["eth10", "ib0"]),
    ],
)
def test_nccls_setting_chooses_the_interfaces(setting, expected):
    assert nccl_interfaces(["lo", "docker0", "eth1", "eth10", "ib0"], setting) == expected


def test_an_interface_without_an_address_is_passed_over(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "absent,lo")
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "absent0"), (2, "lo")])
    monkeypatch.setattr(dist.ProcessGroupGloo, "create_default_device", None)
    assert len(gloo_devices(loopback=False, like_nccl=True)) == 1


def test_a_wrong_interface_on_one_rank_is_named_and_stops_the_other(monkeypatch):
    def rank(index):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0" if index else "lo")
        error = outcome_of(lambda: tr.Communicator(config=tr.CommConfig(transport="process_group", timeout_s=1000)))
        return type(error).__name__, "GLOO_SOCKET_IFNAME" in str(error)

    assert in_processes(rank, 2, timeout_s=60) == [("CommAbortedError", False), ("CommSetupError", True)]
