"""Holds the kernels of either back end against plain PyTorch."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from common.decoding.settings import Finish, Sampling, Seat, Stopping
from common.decoding.state import DecoderState
from common.devices.choice import open_device
from common.devices.sharing import Sharing
from common.kernels.interface import Activation, Blocks, HeadNorms, Heads, Runs, Scoring, Tokens
from common.options import Options
from tests.support.target import DEVICE, DTYPES, INTERPRETED

TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@functools.cache
def opened(dtype, deterministic=True):
    return open_device(getattr(torch, dtype), Options(device=DEVICE, threads=3, deterministic=deterministic), Sharing())


@pytest.fixture(params=DTYPES)
def device(request):
    torch.manual_seed(0)
    return opened(request.param)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device.place)


def filled(device, values, dtype):
    return device.kernels.activations(*values.shape, dtype).copy_(values)


def blank(device, rows, width, dtype):
    return device.kernels.activations(rows, width, dtype).fill_(math.nan)


def rounded(device, *shape):
    return torch.randn(shape).to(device.kernels.dtype).float()


def assert_near(device, got, wanted):
    tolerance = TOLERANCE[device.kernels.dtype]
    torch.testing.assert_close(got.cpu().float(), wanted.float(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("deterministic", [True, False] if DEVICE == "cuda" else [True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 64, 32), (5, 37, 19), (13, 200, 70), (150, 96, 130)])
def test_linear_layers(dtype, deterministic, rows, depth, width):
    device = opened(dtype, deterministic)
    kernels, live = device.kernels, ints(device, [rows])
    x, bias, start = rounded(device, rows + 2, depth), rounded(device, 2 * width), rounded(device, rows + 2, width)
    weight = (torch.randn(2 * width, depth) / depth**0.5).to(kernels.dtype)
    product = x[:rows] @ weight.float().T
    x[rows:] = math.nan  # rows that are not live must not matter
    x, on_device = filled(device, x, kernels.operand_dtype), bias.to(device.place)
    first_half = kernels.pack(weight[:width].to(device.place))

    out = blank(device, rows + 2, width, kernels.result_dtype)
    kernels.linear(x, first_half, None, live, out)
    assert_near(device, out[:rows], product[:, :width])
    kernels.linear(x, first_half, on_device[:width], live, out)
    assert_near(device, out[:rows], (product + bias)[:, :width])
    out = filled(device, start, kernels.result_dtype)
    kernels.linear(x, first_half, on_device[:width], live, out, accumulate=True)
    assert_near(device, out[:rows], (product + bias)[:, :width] + start[:rows])

    out = blank(device, rows + 2, width, kernels.operand_dtype)
    kernels.gated_linear(x, kernels.pack(weight.to(device.place), gated=True), on_device, live, out)
    gate, value = (product + bias).chunk(2, 1)
    assert_near(device, out[:rows], torch.nn.functional.silu(gate) * value)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter multiplies with NumPy, in an order of its own")
def test_a_row_of_a_linear_layer_does_not_depend_on_its_batch(device):
    kernels = device.kernels
    x = filled(device, torch.randn(300, 576), kernels.operand_dtype)
    weight = kernels.pack(torch.randn(96, 576).to(device.place, kernels.dtype))
    results = []
    for rows in (300, *range(1, 15), 65):
        out = blank(device, rows, 96, kernels.result_dtype)
        kernels.linear(x[:rows], weight, None, ints(device, [rows]), out)
        results.append(out)
    assert all(torch.equal(out, results[0][: len(out)]) for out in results)


@pytest.mark.parametrize("width", [16, 50, 577])
def test_row_wise_kernels(device, width):
    kernels, live = device.kernels, ints(device, [3])
    table, gain = rounded(device, 45, width), torch.randn(width)
    hidden = blank(device, 4, width, kernels.result_dtype)
    packed = kernels.pack(table.to(device.place, kernels.dtype))
    kernels.embed(packed, ints(device, [[0, 44], [33, 7]]), ints(device, [1, ~33, 0, 10**9]), live, hidden)
    assert torch.equal(hidden[:3].cpu().float(), table[[44, 33, 0]])

    taken = blank(device, 3, width, kernels.result_dtype)
    kernels.copy_rows(hidden, ints(device, [2, 0, 0]), live, taken)
    kernels.copy_rows(hidden, ints(device, [-1, 1, -1]), live, taken)
    assert torch.equal(taken, hidden[[2, 1, 0]])
    kernels.copy_rows(hidden, None, live, taken, ints(device, [1, 2, 0]))
    assert torch.equal(taken, hidden[[2, 0, 1]])

    kernels.activate(hidden, None, Activation.SILU, live, taken, accumulate=True)
    assert_near(device, taken, torch.nn.functional.silu(table[[44, 33, 0]]) + table[[0, 44, 33]])

    normed = blank(device, 4, width, kernels.operand_dtype)
    kernels.rms_norm(hidden, gain.to(device.place), 0.1, live, normed)
    assert_near(device, normed[:3], torch.nn.functional.rms_norm(table[[44, 33, 0]], [width], gain, 0.1))
    kernels.layer_norm(hidden, gain.to(device.place), -gain.to(device.place), 0.1, live, normed)
    assert_near(device, normed[:3], torch.nn.functional.layer_norm(table[[44, 33, 0]], [width], gain, -gain, 0.1))

    gelu = torch.nn.functional.gelu
    for kind, function in zip(
        list(Activation)[1:], [torch.relu, gelu, lambda x: gelu(x, approximate="tanh")], strict=True
    ):
        kernels.activate(hidden, gain.to(device.place), kind, live, normed)
        assert_near(device, normed[:3], function(table[[44, 33, 0]] + gain))


def test_each_run_of_rows_has_its_own_adapter(device):
    kernels, x = device.kernels, rounded(device, 21, 70)
    weights = [(rounded(device, *shape) / 8).to(kernels.dtype) for shape in ((5, 70), (45, 33))]
    store, places = torch.zeros(1 << 15, dtype=kernels.dtype), torch.zeros(3, 4, dtype=torch.int64)
    for index, weight in enumerate(weights):
        flat = kernels.pack_flat(weight)
        store[index << 14 :][: len(flat)], places[index, :3] = flat, torch.tensor([index << 14, *weight.shape])
    runs = Runs(ints(device, [3]), ints(device, [[0, 16, 1], [17, 2, 0], [19, 2, 2], [10**9] * 3]))
    out, expected = filled(device, torch.ones(21, 45), kernels.result_dtype), torch.ones(21, 45)
    operands = filled(device, x, kernels.operand_dtype), store.to(device.place), places.to(device.place)
    kernels.adapted_linear(*operands, runs, out, accumulate=True)
    expected[:16] += x[:16, :33] @ weights[1].float().T
    expected[17:19, :5] += x[17:19] @ weights[0].float().T
    assert_near(device, out, expected)


class Attention:
    """One sequence in scattered pages of a cache that is otherwise NaN."""

    def __init__(self, device, heads, length, page_size, with_norms):
        torch.manual_seed(1)
        self.device, self.heads, self.length, kernels = device, heads, length, device.kernels
        self.qkv = rounded(device, length, (heads.queries + 2 * heads.kv) * heads.size)
        self.angles = torch.randn(length, heads.size // 2)
        self.gains = torch.rand(2, heads.size) + 0.5 if with_norms else None
        pages = torch.randperm(length // page_size + 3).tolist()
        self.table = ints(device, [[0] * len(pages), pages])
        shape = len(pages), 2, heads.kv, 2, page_size, kernels.cache_width(heads.size)
        self.cache = torch.full(shape, math.nan, dtype=kernels.dtype, device=device.place)
        self.slots = ints(device, [pages[i // page_size] * page_size + i % page_size for i in range(length)])
        positions = ints(device, range(length))
        self.tokens = Tokens(ints(device, [length]), positions, self.slots, positions, positions + 1)
        self.queries = blank(device, length, heads.queries * heads.size, kernels.operand_dtype)
        norms = HeadNorms(*(gain.to(device.place) for gain in self.gains), 1e-3) if with_norms else None
        rotary = torch.cat([self.angles.cos(), self.angles.sin()], 1).to(device.place)
        qkv = filled(device, self.qkv, kernels.result_dtype)
        kernels.rotate_and_store(qkv, heads, norms, rotary, self.tokens, self.cache[:, 1], self.queries)

    def attend(self, start, stop, per_block, window, sinks=0, detour=None, scoring=None):
        spans = [
            [i, min(per_block, stop - i), 1, i - start, 1 if detour else -1] for i in range(start, stop, per_block)
        ]
        detours = detour and ints(self.device, [0, *detour])
        blocks = Blocks(ints(self.device, [len(spans)]), ints(self.device, [*spans, [10**9] * 5]), detours)
        out = blank(self.device, stop - start, self.queries.shape[1], self.device.kernels.operand_dtype)
        blocks = self.device.kernels.schedule_attention(self.heads, blocks, self.tokens.attention_lengths, len(out))
        sight = self.tokens.attention_lengths, window, sinks
        self.device.kernels.attend(
            self.queries, self.heads, self.cache[:, 1], self.table, blocks, *sight, out, scoring or Scoring()
        )
        return out

    def expected_qkv(self):
        heads = self.heads
        q, k, v = self.qkv.view(self.length, -1, heads.size).transpose(0, 1).split([heads.queries, heads.kv, heads.kv])

        def rotate(x, index):
            if self.gains is not None:
                x = torch.nn.functional.rms_norm(x, [heads.size], self.gains[index], 1e-3)
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), self.angles)
            return torch.cat([turned.real, turned.imag], -1)

        return rotate(q, 0), rotate(k, 1), v

    def expected(self, window, sinks=0, skips_first=False):
        distance = torch.arange(self.length)[:, None] - torch.arange(self.length)
        visible = (distance >= 0) & ((distance < (window or self.length)) | (torch.arange(self.length) < sinks))
        visible[1:, 0] &= not skips_first
        out = torch.nn.functional.scaled_dot_product_attention(*self.expected_qkv(), visible, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("heads", "length", "page_size", "with_norms", "window"),
    [
        (Heads(1, 1, 16), 1, 32, False, None),
        (Heads(9, 3, 64), 67, 64, False, None),
        (Heads(4, 1, 128), 33, 32, True, None),
        (Heads(7, 1, 80), 131, 128, True, 50),
        (Heads(2, 2, 6), 35, 32, False, 3),
        (Heads(32, 1, 256), 9, 256, False, None),
    ],
)
def test_rotation_and_attention(device, heads, length, page_size, with_norms, window):
    case = Attention(device, heads, length, page_size, with_norms)
    assert_near(device, case.attend(0, length, device.kernels.block_tokens(heads), window), case.expected(window))


@functools.cache
def long_case(device, page_size):
    """Shared, since the interpreter takes seconds to fill it."""
    return Attention(device, Heads(2, 1, 32), 601, page_size, False)


@pytest.mark.parametrize("window", [None, 70])
def test_long_attention_is_the_same_in_any_block_and_page(device, window):
    case = long_case(device, 32)
    whole = case.attend(480, case.length, device.kernels.block_tokens(case.heads), window)
    assert_near(device, whole, case.expected(window)[480:])
    others = case.attend(505, 520, 1, window), long_case(device, 256).attend(505, 520, 7, window)
    for other in others:
        assert_near(device, other, whole[25:40].cpu())
        assert INTERPRETED or torch.equal(other, whole[25:40])


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@pytest.mark.parametrize(("window", "sinks"), [(None, 0), (1300, 5)])
@pytest.mark.parametrize("heads", [Heads(8, 2, 128), Heads(7, 1, 64)])
def test_attention_is_the_same_however_its_work_is_distributed(device, heads, window, sinks):
    """On a GPU: large and small query tiles, and splits in one program, in several, or each in its own."""
    case = Attention(device, heads, 2700, 64, False)
    block_tokens = device.kernels.block_tokens(heads)
    prefill = case.attend(0, 2700, block_tokens, window, sinks)
    assert_near(device, prefill, case.expected(window, sinks))
    for start, stop in (2699, 2700), (2040, 2060), (1750, 1850), (2300, 2700), (400, 1100):
        for tokens_per_block in 1, block_tokens:
            assert torch.equal(case.attend(start, stop, tokens_per_block, window, sinks), prefill[start:stop])


@pytest.mark.parametrize(("window", "sinks", "start"), [(70, 0, 590), (40, 3, 590), (1, 33, 590), (20, 40, 50)])
def test_sinks_are_seen_and_pages_outside_the_window_are_not_read(device, window, sinks, start):
    case, stop = copy.copy(long_case(device, 32)), start + 11
    case.cache, case.table = case.cache.clone(), case.table.clone()
    gone = slice(-(-sinks // 32), (start + 1 - window) // 32)
    case.cache[case.table[1, gone].long()] = math.nan
    case.table[1, gone] = -1
    whole = case.attend(start, stop, device.kernels.block_tokens(case.heads), window, sinks)
    assert_near(device, whole, case.expected(window, sinks)[start:stop])
    alone = case.attend(stop - 3, stop, 1, window, sinks)
    assert_near(device, alone, whole[-3:].cpu())
    assert INTERPRETED or torch.equal(alone, whole[-3:])


@pytest.mark.parametrize(("page_size", "window"), [(32, None), (256, None), (32, 4)])
def test_a_detour_gives_the_bits_of_the_straight_way(device, page_size, window):
    case, places = copy.copy(long_case(device, page_size)), [509, 510, 513, 514, 515, 550, 551]
    straight, case.cache = case.attend(511, 516, 5, window), case.cache.clone()
    frame = torch.zeros(1, 2, 2, 7, 32, dtype=device.kernels.dtype, device=device.place)
    device.kernels.read_kv(case.cache, case.slots[509:516].clone(), frame)
    device.kernels.write_kv(case.cache, case.slots[509:516].clone(), torch.full_like(frame, math.nan))
    device.kernels.write_kv(case.cache, case.slots[places], frame)
    assert torch.equal(case.attend(511, 516, 5, window, detour=[509, *places]), straight)


def test_scores_take_a_scale_and_a_bias_for_each_token(device):
    case, bias, offsets = long_case(device, 32), torch.randn(2, 700), [*range(50, 10, -1), -1]
    scoring = Scoring(0.3, bias=bias.to(device.place), offsets=ints(device, [0] * 259 + offsets))
    added = torch.stack([bias[:, at : at + 601] if at >= 0 else torch.zeros(2, 601) for at in offsets], 1)
    added[:, torch.arange(259, 300)[:, None] < torch.arange(601)] = -math.inf
    q, k, v = case.expected_qkv()
    expected = torch.nn.functional.scaled_dot_product_attention(
        q[:, 259:300], k, v, 0.3 * added, scale=0.3, enable_gqa=True
    )
    assert_near(device, case.attend(259, 300, 7, None, scoring=scoring), expected.transpose(0, 1).flatten(1))


def test_the_first_key_can_be_skipped(device):
    case = long_case(device, 32)
    assert_near(
        device,
        case.attend(1, 9, 4, None, scoring=Scoring(skips_first=True)),
        case.expected(None, skips_first=True)[1:9],
    )


@pytest.mark.parametrize("size", [6, 64, 80])
def test_frames_have_one_layout(device, size):
    case = Attention(device, Heads(4, 2, size), 70, 32, False)
    frame = torch.zeros(2, 2, 2, 41, size, dtype=device.kernels.dtype, device=device.place)
    device.kernels.read_kv(case.cache, case.slots[28:69], frame)
    _, keys, values = case.expected_qkv()
    assert_near(device, frame[:, 1], torch.stack([keys, values], 1)[:, :, 28:69])

    before = case.attend(60, 70, 1, None)
    device.kernels.write_kv(case.cache, case.slots[28:69], torch.zeros_like(frame))
    assert not torch.equal(case.attend(60, 70, 1, None), before)
    device.kernels.write_kv(case.cache, case.slots[28:69], frame)
    assert torch.equal(case.attend(60, 70, 1, None), before)


def draw(logits, samplings, position=1):
    device = opened("float32")
    state = DecoderState(device, len(samplings), position + 1, len(logits))
    for slot, sampling in enumerate(samplings):
        state.seat(Seat(slot, [0] * position, 0.0, position + 1, sampling, Stopping(1)))
    rows = filled(device, logits.expand(len(samplings), -1), torch.float32)
    device.kernels.draw(rows, ints(device, range(len(samplings))), ints(device, [len(samplings)]), state)
    return state.new_tokens[:, 0].long().cpu(), state.new_tokens[:, 1].cpu()


def filtered(logits, sampling):
    from transformers.generation import logits_process

    scores = logits[None].double() / sampling.temperature
    if sampling.top_k:
        scores = logits_process.TopKLogitsWarper(sampling.top_k)(None, scores)
    scores = logits_process.TopPLogitsWarper(sampling.top_p)(None, scores)
    return logits_process.MinPLogitsWarper(sampling.min_p)(None, scores)[0]


def gumbel_noise(seed, position, count):
    """The definition in docs/architecture.md, in float64."""

    def mix(z):
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return z ^ (z >> np.uint64(31))

    key = mix(mix(np.array([seed], np.uint64)) + np.uint64(position))
    bits = mix(key + np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33)
    return torch.from_numpy(-np.log(-np.log1p(-(bits + 0.5) / 2**31)))


FILTERS = [
    Sampling(1.0),
    Sampling(0.7, top_k=5),
    Sampling(2.0, top_k=300),
    Sampling(1.5, top_p=0.8),
    Sampling(1.0, min_p=0.1),
    Sampling(3.0, top_k=40, top_p=0.6, min_p=0.5),
    Sampling(1.0, top_k=10**6, top_p=1e-30),
    Sampling(1e30, top_k=4500),
    Sampling(1e-5, min_p=1.0),
]


@pytest.mark.parametrize("sampling", FILTERS)
@pytest.mark.parametrize("vocabulary", [19, 5003])
def test_a_draw_is_the_best_of_the_filtered_logits_plus_noise(sampling, vocabulary):
    logits = 2 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(2)) - 3
    seeds = [2**64 - 1, *range(2 if INTERPRETED else 200)]
    tokens, log_probs = draw(logits, [replace(sampling, seed=seed) for seed in seeds], position=7)
    scores = filtered(logits, sampling)
    assert tokens.tolist() == [int((scores + gumbel_noise(seed, 7, vocabulary)).argmax()) for seed in seeds]
    torch.testing.assert_close(log_probs, logits.log_softmax(0)[tokens], atol=1e-5, rtol=0)


@pytest.mark.skipif(INTERPRETED, reason="too slow, and the test above pins the same noise")
@pytest.mark.parametrize("sampling", FILTERS[:6])
def test_draws_follow_the_distribution(sampling):
    logits, count = torch.randn(20, generator=torch.Generator().manual_seed(3)), 4000
    tokens, _ = draw(logits, [replace(sampling, seed=seed) for seed in range(count)])
    expected = filtered(logits, sampling).softmax(0) * count
    assert ((torch.bincount(tokens, minlength=20) - expected).abs() <= 4 * expected.sqrt()).all()


def test_greedy_takes_the_first_of_equal_logits():
    logits = torch.zeros(5000)
    logits[[4500, 404, 77]] = 1
    assert draw(logits, [Sampling()])[0].tolist() == [77]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_broken_logits_give_a_valid_id_and_a_nan_log_prob(poison):
    for logits in torch.randn(100).index_fill(0, torch.tensor(41), poison), torch.full((100,), poison):
        tokens, log_probs = draw(logits, [Sampling(), Sampling(1.0, 5, 0.5)])
        assert all(0 <= token < 100 for token in tokens)
        assert log_probs.isnan().all()


@pytest.mark.parametrize(
    ("stopping", "reasons"),
    [
        (Stopping(9), [0, 0, 0]),
        (Stopping(2), [0, Finish.LENGTH, Finish.LENGTH]),
        (Stopping(2, [3, 7], [[6, 7]]), [0, Finish.END_ID, Finish.END_ID]),
        (Stopping(2, [8], [[9], [4, 5, 6, 7]]), [0, Finish.STOP_WORDS, Finish.STOP_WORDS]),
        (Stopping(9, [], [[0, 4, 5, 6], [5, 7], [6, 6]]), [0, 0, 0]),
    ],
)
def test_commit_appends_and_checks_stops(stopping, reasons):
    device = opened("float32")
    state = DecoderState(device, 2, 8, 10)
    state.ids.zero_()
    state.seat(Seat(1, [4, 5], -1.0, 2 + stopping.max_tokens, Sampling(), stopping))
    for step, token in enumerate([6, 7, 8]):
        state.new_tokens[0, :2] = torch.tensor([token, -0.5])
        device.kernels.commit(ints(device, [1, 0]), ints(device, [1]), state)
        assert state.new_tokens[0].tolist() == [token, -0.5, -1.5 - step / 2, reasons[step]]
    assert state.ids[1, :5].tolist() == [4, 5, 6, 7, 8]
    assert state.log_probs[1, 2:5].tolist() == [-0.5] * 3
    assert state.sequence_lengths[1] == 5
