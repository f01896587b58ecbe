"""The SM carve-out and the choice of BLAS library belong to the process, which ranks that are threads share."""

import threading

import pytest
import torch

from thinreduce.parallel.layers.gemm import _leaving_sms


@pytest.fixture(autouse=True)
def blas_library(monkeypatch):
    """A CPU build of PyTorch cannot choose cuBLASLt."""
    chosen = ["cublas"]

    def preferred_blas_library(name=None):
        chosen[0] = name or chosen[0]
        return chosen[0]

    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", preferred_blas_library)


def settings():
    return torch._C._get_sm_carveout_experimental(), torch.backends.cuda.preferred_blas_library()


@pytest.mark.parametrize("second_margin", [0, 4])
def test_each_thread_multiplies_with_its_own_margin_and_the_settings_are_restored(second_margin):
    before, seen = settings(), []
    second_entered, first_left = threading.Event(), threading.Event()

    def second():
        with _leaving_sms(second_margin):
            seen.append(settings()[0])
            second_entered.set()
            first_left.wait(10)

    with _leaving_sms(8):
        (thread := threading.Thread(target=second, daemon=True)).start()
        second_entered.wait(0.3)
        own = settings()[0]
    first_left.set()
    thread.join(10)
    assert (own, seen, settings()) == (8, [second_margin or before[0]], before)
