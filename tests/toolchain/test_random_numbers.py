"""`tl.randint` and `tl.rand` give Philox's bits on the CPU backend, under the checker and on the emulator."""

import pytest
import torch
import triton
import triton.language as tl

import thinreduce as tr

WORD = 2**32 - 1


def philox(seed, offset):
    """Philox-4x32 with ten rounds, from its definition."""
    words, key = [offset & WORD, offset >> 32, 0, 0], [seed & WORD, seed >> 32]
    for _ in range(10):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [second >> 32 ^ words[1] ^ key[0], second & WORD, first >> 32 ^ words[3] ^ key[1], first & WORD]
        key = [key[0] + 0x9E3779B9 & WORD, key[1] + 0xBB67AE85 & WORD]
    return words[0]


@triton.jit
def random_kernel(words_ptr, uniform_ptr, seed, start):
    at = tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(words_ptr + at, tl.randint(seed, start + at))
    tl.store(uniform_ptr + at, tl.rand(seed, start + at))


@pytest.mark.parametrize("run", [tr.run_ranks, tr.check, tr.emulate])
@pytest.mark.parametrize(
    ("seed", "start"), [(2**63 + 5, 2**32 - 64), pytest.param(7, 0, marks=pytest.mark.integration)]
)
def test_random_numbers_are_those_of_philox(run, seed, start):
    assert philox(0, 0) == 0x6627E8D5  # The generator's published test vector.
    words, uniform = torch.zeros(128, dtype=torch.int32), torch.zeros(128)
    run(lambda comm: tr.launch(random_kernel, 1, words, uniform, seed, start), 1)
    assert (words.long() & WORD).tolist() == [philox(seed, start + at) for at in range(128)]
    assert torch.equal(uniform, torch.where(words < 0, ~words, words) * 4.6566127342e-10)
