"""Whether a model's row-parallel sums reach one residual stream is measured, on toys and on real architectures."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from thinreduce.experiments.row_parallel import row_parallel_layers
from thinreduce.parallel.integrations.residual_stream import sums_reach_the_stream


class Stack(nn.Module):
    def __init__(self, join, depth=4):
        super().__init__()
        self.ups, self.downs = (nn.ModuleList(nn.Linear(32, 32) for _ in range(depth)) for _ in range(2))
        self.join, self.dropout = join, nn.Dropout(0.5)

    def forward(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            x = self.join(x, self.dropout(down(up(x).relu())))
        return functional.rms_norm(x + 0 * torch.rand(()), [32]).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("join", "expected"),
    [
        (lambda x, y: x + y, True),
        (lambda x, y: y.add_(x), True),
        (lambda x, y: y, False),
        (lambda x, y: x + 0.8 * y, False),
        (lambda x, y: x + y.flip(0), False),
        (lambda x, y: x + functional.rms_norm(y, [32]), False),
        (lambda x, y: functional.layer_norm(x + y, [32]), False),
    ],
)
def test_a_stack(join, expected, dtype):
    model, x = Stack(join, depth=24).to(dtype), torch.randn(6, 32, dtype=dtype)
    for layers in (model.downs, model.downs[::2]):
        assert sums_reach_the_stream(model, list(layers), lambda: model(x)) is expected


def test_it_needs_two_layers_and_must_reach_them_all():
    model, x = Stack(torch.add), torch.randn(6, 32)
    assert not sums_reach_the_stream(model, [model.downs[0]], lambda: model(x))
    model.unused = nn.Linear(32, 32)
    assert not sums_reach_the_stream(model, [*model.downs, model.unused], lambda: model(x))


def test_it_leaves_the_model_and_the_rng_alone():
    model, x = Stack(torch.add), torch.randn(6, 32)
    model.ups.eval()
    torch.manual_seed(0)
    before = model(x)
    torch.manual_seed(0)
    assert sums_reach_the_stream(model, list(model.downs), lambda: model(x))
    assert torch.equal(model(x), before) and model.training and not model.ups.training


@pytest.mark.integration
@pytest.mark.parametrize(
    ("kind", "expected"),
    [(kind, True) for kind in ("gpt2", "llama", "gpt_neox", "olmo", "opt", "gemma")]
    + [(kind, False) for kind in ("gemma2", "gemma3_text", "olmo2", "openai-gpt")],
)
def test_an_architecture(kind, expected):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=100, num_key_value_heads=4, pad_token_id=0, **sizes)
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(100, (2, 9))
    layers = row_parallel_layers(model, 1)
    for dtype in (torch.float32, torch.bfloat16):
        for some in (layers, layers[::2]):
            assert sums_reach_the_stream(model.to(dtype), some, lambda: model(ids)) is expected
