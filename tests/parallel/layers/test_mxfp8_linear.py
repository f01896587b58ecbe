import pytest
import torch

import thinreduce as tr
from thinreduce.parallel.layers import mxfp8_linear as mxfp8


def rounded(x):
    """By the all-reduce's own mxfp8 codec, along the last dimension."""
    return tr.dequantize(tr.quantize(x.contiguous(), tr.CommConfig("mxfp8")))


def test_each_of_the_three_matmuls_rounds_along_its_own_sum():
    x, weight, grad = (torch.randn(shape) * torch.randn(shape).exp() for shape in ((64, 96), (32, 96), (64, 32)))
    y = mxfp8.mxfp8_linear(x.requires_grad_(), weight.requires_grad_())
    y.backward(grad)
    for found, a, b in ((y, x, weight), (x.grad, grad, weight.T), (weight.grad, grad.T, x.T)):
        torch.testing.assert_close(found, rounded(a) @ rounded(b).T)


def test_ragged_zero_and_infinite_blocks():
    x, weight = torch.ones(2, 3, 40), torch.ones(5, 40)
    x[0, 0], x[0, 1, 39] = 0, torch.inf
    y = mxfp8.mxfp8_linear(x, weight)
    assert (y[0, 0] == 0).all() and y[0, 1].isnan().all() and (y[1] == 40).all()


def test_scales_lie_where_cublas_documents_them():
    exponents = torch.randint(-100, 100, (200, 6))
    row, block = torch.arange(200)[:, None], torch.arange(6)
    offsets = (row // 128 * 2 + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    assert torch.equal(mxfp8._swizzled(exponents).view(torch.uint8)[offsets].long(), exponents + 127)


@pytest.mark.gpus(1)
def test_the_gpu_agrees_with_the_emulation():
    x, weight = torch.randn(200, 160).bfloat16(), torch.randn(48, 160).bfloat16()
    torch.testing.assert_close(mxfp8.mxfp8_linear(x.cuda(), weight.cuda()).cpu(), mxfp8.mxfp8_linear(x, weight))
