"""The 12-bit form of bfloat16 weights must give back every bit."""

import pytest
import torch

from common.devices.choice import open_device
from common.devices.sharing import Sharing
from common.kernels.cpu import linear
from common.options import Options


@pytest.fixture(scope="module")
def kernels():
    return open_device(torch.bfloat16, Options(device="cpu", threads=2), Sharing()).kernels


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def usual_weights(width, depth):
    return (torch.randn(width, depth, generator=torch.Generator().manual_seed(0)) * 0.05).bfloat16()


def with_outliers():
    weights = usual_weights(96, 1024)  # so deep that a panel's header takes three cache lines
    weights[3, 5], weights[40, 700], weights[70, :16], weights[71, 900] = 1e-30, 3e4, 0, -0.0
    return weights


def every_value():
    return torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.bfloat16).view(1024, 64)


@pytest.mark.parametrize(
    "weights", [usual_weights(45, 8), with_outliers(), every_value(), torch.zeros(32, 16).bfloat16()]
)
def test_every_weight_comes_back(kernels, weights):
    packed, rows = kernels.pack(weights), list(range(len(weights)))
    assert packed.dtype == torch.int32
    out = kernels.activations(*weights.shape, torch.float32)
    kernels.embed(packed, ints(rows), ints(rows), ints([len(rows)]), out)
    assert torch.equal(out.view(torch.int32), weights.float().view(torch.int32))


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 8, 9, 30])
def test_products_are_those_of_plain_weights(kernels, monkeypatch, rows):
    weights = with_outliers()
    forms = [kernels.pack(weights)]
    monkeypatch.setattr(linear, "GROUP", 1000)  # does not divide the depth
    forms.append(kernels.pack(weights))
    assert [form.dtype for form in forms] == [torch.int32, torch.bfloat16]

    x = kernels.activations(rows, 1024, kernels.operand_dtype).normal_()
    outs = [kernels.activations(rows, 96, torch.float32) for _ in forms]
    for form, out in zip(forms, outs, strict=True):
        kernels.linear(x, form, None, ints([rows]), out)
    assert torch.equal(*outs)


def test_usual_weights_shrink_by_a_fifth(kernels):
    weights = usual_weights(576, 576)
    assert kernels.pack(weights).nbytes < 0.8 * weights.nbytes
