"""Two processes over symmetric memory, even where they must share one GPU. Each case is in `on_two_processes.py`."""

from pathlib import Path

import pytest
from helpers import torchrun

CASES = ["collectives", "failures", "ddp", "fsdp", "backend", "engine_dp", "engine_fsdp", "engine_tp"]
pytestmark = [pytest.mark.integration, pytest.mark.processes]


def run(case, device):
    done = torchrun(2, str(Path(__file__).with_name("on_two_processes.py")), case, device)
    assert done.stdout.count("passed") == 2


@pytest.mark.gpus(1)
def test_pytorch_alone_maps_a_peers_memory():
    """If this fails too, the fault is in the machine's set-up and not in our rendezvous."""
    run("pytorch_alone", "cuda")


@pytest.mark.parametrize("case", CASES)
def test_two_processes(case, device):
    run(case, device)
