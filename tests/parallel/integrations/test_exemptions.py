"""How a flat buffer of gradients is split into a quantized message and an exact one."""

import pytest
import torch
from helpers import assert_same_bits
from hypothesis import given, settings
from hypothesis import strategies as st

import thinreduce as tr
from thinreduce.configs.comm import name_codecs
from thinreduce.parallel.integrations.exemptions import split_buffer

CONFIGS = [
    tr.CommConfig(),
    tr.CommConfig("int8_hadamard"),
    tr.CommConfig("int8", group_size=32, gather_codec="int8_hadamard"),
]
LAYOUTS = st.lists(
    st.tuples(st.sampled_from([0, 1, 100, 128, 300, 4096, 20_001]), st.booleans()), min_size=1, max_size=6
)


def summed(buffers, layout, config):
    """As the hooks do it, with the reference in place of a communicator."""
    result = torch.full_like(buffers[0], torch.nan)
    for message in split_buffer(tuple(layout), config):
        total = tr.reference_all_reduce([*map(message.pack, buffers)], message.config_from(config))
        message.unpack(message.room_for(result).copy_(total), result)
    return result


@pytest.mark.parametrize("config", CONFIGS, ids=name_codecs)
@given(layout=LAYOUTS, data=st.data())
@settings(max_examples=25, deadline=None)
def test_a_tensors_sum_does_not_depend_on_its_neighbours(config, layout, data):
    lengths, own = [length for length, _ in layout], data.draw(st.integers(0, len(layout) - 1))
    quiet = torch.randn(2, sum(lengths), generator=torch.Generator().manual_seed(0))
    loud = quiet * 1e8
    loud.split(lengths, 1)[own].copy_(quiet.split(lengths, 1)[own])
    found, expected = (summed(list(each), layout, config).split(lengths)[own] for each in (loud, quiet))
    assert_same_bits(found, expected)
    exact = quiet.sum(0).split(lengths)[own]
    assert (found - exact).norm() <= (0 if layout[own][1] else 0.1 * quiet.split(lengths, 1)[own].norm())


def test_large_tensors_travel_in_place_and_only_their_edges_go_exact():
    quantized, exact = split_buffer(((2, True), (100_000, False), (100_000, False)), tr.CommConfig())
    assert quantized.is_whole and not quantized.is_exact
    assert exact.spans == ((0, 128), (99_968, 100_096))


def test_a_large_exempt_tensor_is_not_sent_twice():
    messages = split_buffer(((128_000, True), (256_000, False)), tr.CommConfig())
    assert [(each.is_exact, each.length) for each in messages] == [(False, 256_000), (True, 128_000)]
