"""Each way in which the CUDA kernels cut up their work, on a GPU or in Triton's interpreter."""

import random
from functools import cache

import pytest
import torch

from common.devices.choice import open_device
from common.devices.sharing import Sharing
from common.kernels.cuda import attention_launcher
from common.kernels.cuda.autotuner import compile_tiles
from common.kernels.cuda.gpu import INTERPRETER, Gpu
from common.kernels.cuda.matmul_launcher import Product, launch_matmul
from common.kernels.cuda.tiles import ROW_BUCKETS, get_candidate_tiles
from common.kernels.interface import Blocks, Heads
from common.options import Options
from tests.support.target import DEVICE, INTERPRETED
from tests.test_kernels import Attention, assert_near, blank, filled, ints, opened, rounded

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="run by make gpu-check, and in the interpreter")
DTYPE = "float16" if INTERPRETED else "bfloat16"
EPILOGUES = ["biased", "accumulated", "gated"]


def make_product(device, epilogue, row_count, depth, width):
    """Returns the product, whose output is filled with 1, and its expected result."""
    kernels, is_gated = device.kernels, epilogue == "gated"
    torch.manual_seed(0)
    x, weight = rounded(device, row_count, depth), rounded(device, width, depth) / 32
    bias = rounded(device, width) if epilogue != "accumulated" else None
    expected = x @ weight.T + (1 if bias is None else bias)
    if is_gated:
        gates, values = expected.chunk(2, 1)
        expected = torch.nn.functional.silu(gates) * values
    product = Product(
        x=filled(device, x, kernels.operand_dtype),
        weight=kernels.pack(weight.to(device.place, kernels.dtype), gated=is_gated),
        bias=None if bias is None else bias.to(device.place),
        rows=ints(device, [row_count]),
        out=filled(device, torch.ones_like(expected), kernels.operand_dtype if is_gated else kernels.result_dtype),
        accumulate=epilogue == "accumulated",
        is_gated=is_gated,
    )
    return product, expected


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_all_candidate_tiles_compute_the_live_rows(epilogue):
    device = opened(DTYPE)
    gpu = INTERPRETER if INTERPRETED else Gpu.from_device(device.place)
    product, expected = make_product(device, epilogue, row_count=150, depth=600, width=268)
    product.rows.fill_(131)
    expected[131:] = 1
    tiles = {tile for rows in ROW_BUCKETS for tile in get_candidate_tiles(rows, gpu.has_tma)}
    if not INTERPRETED:
        tiles = compile_tiles(gpu, product, tiles)
    for tile in tiles:
        product.out.fill_(1)
        launch_matmul(gpu, product, tile)
        assert_near(device, product.out, expected)


@pytest.mark.skipif(INTERPRETED, reason="tiles are timed only on a GPU")
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_tuned_tiles_are_accurate_and_exact(tmp_path, epilogue, deterministic):
    options = Options(device=DEVICE, deterministic=deterministic, cache_dir=str(tmp_path))
    device = open_device(torch.bfloat16, options, Sharing())
    product, expected = make_product(device, epilogue, row_count=2100, depth=1000, width=2200)

    def multiply(row_count):
        out = product.out[:row_count].fill_(1)
        operands = product.x[:row_count], product.weight, product.bias, ints(device, [row_count]), out
        if product.is_gated:
            device.kernels.gated_linear(*operands)
        else:
            device.kernels.linear(*operands, accumulate=product.accumulate)
        assert_near(device, out, expected[:row_count])
        return out.clone()

    all_rows = multiply(2100)
    for row_count in 1, *(bucket - 3 for bucket in ROW_BUCKETS):
        assert torch.equal(multiply(row_count), all_rows[:row_count]) or not deterministic
    assert len(list(tmp_path.glob("tiles/*/*.json"))) == 1


@pytest.mark.parametrize(
    ("seed", "window", "sinks", "limits"),
    [
        (0, None, 0, {}),
        (1, 150, 3, {}),
        (2, 200, 70, {"_MAX_MERGE_ITEMS": 20}),
        (3, None, 0, {"_MAX_PARTIALS": 30}),
        (4, 300, 0, {"_MIN_TOKENS_FOR_LARGE_TILES": 1}),
    ],
)
def test_any_mix_of_query_tiles_is_scheduled_once(monkeypatch, seed, window, sinks, limits):
    """With short splits, so that a context of 601 tokens has five."""
    for name, value in ({"_SPLIT": 128, "_EXTRA_PROGRAMS_PER_MULTIPROCESSOR": 8} | limits).items():
        monkeypatch.setattr(attention_launcher, name, value)
    device, generator = opened(DTYPE), random.Random(seed)
    case, kernels = make_attention_case(device), device.kernels
    spans, tokens = [], []
    for token_count in 1, *generator.choices([1, 5, 17, kernels.block_tokens(case.heads)], k=7):
        first_token = generator.randrange(case.length - token_count + 1) if spans else case.length - 1
        spans.append([first_token, token_count, 1, len(tokens), -1])
        tokens += range(first_token, first_token + token_count)

    lengths = case.tokens.attention_lengths
    blocks = Blocks(ints(device, [len(spans)]), ints(device, [*spans, [10**9] * 5]))
    blocks = kernels.schedule_attention(case.heads, blocks, lengths, len(tokens))
    out = blank(device, len(tokens), case.queries.shape[1], kernels.operand_dtype)
    kernels.attend(case.queries, case.heads, case.cache[:, 1], case.table, blocks, lengths, window, sinks, out)
    assert_near(device, out, case.expected(window, sinks)[tokens])
    item_count, merge_count = blocks.schedule.item_counts.tolist()
    assert len(spans) < item_count <= len(blocks.schedule.work_items)
    assert 0 < merge_count <= len(blocks.schedule.merge_items)


@cache
def make_attention_case(device):
    return Attention(device, Heads(3, 1, 32), 601, 64, False)
