"""Holds the kernels for steering, ranking and beams of either back end against plain Python."""

import math
import random

import numpy as np
import pytest
import torch

from common.decoding import settings
from common.decoding.settings import Features, Finish, Guide, Reading, Sampling, Search, Seat, Steering, Stopping
from common.decoding.state import DecoderState
from tests.test_kernels import filled, ints, opened

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def steered(logits, ids, start, steering, words, mask):
    scores = logits + torch.from_numpy(np.frombuffer(steering.bias, np.float32).copy())
    seen = torch.bincount(torch.tensor(ids), minlength=len(logits)) > 0
    counts = torch.bincount(torch.tensor(ids[start:], dtype=torch.long), minlength=len(logits))
    scores = (
        torch.where(seen, torch.where(scores < 0, scores * 1.3, scores / 1.3), scores)
        - 0.5 * (counts > 0)
        - 0.25 * counts
    )
    size = steering.no_repeat_ngram_size
    for word in words + [ids[i : i + size] for i in range(len(ids) - size + 1)]:
        if len(word) == 1 or ids[1 - len(word) :] == word[:-1]:
            scores[word[-1]] = -math.inf
    if len(ids) - start < steering.min_tokens:
        scores[[8, 9]] = -math.inf
    return scores.masked_fill(~mask, -math.inf)


@pytest.mark.parametrize(("vocabulary", "length", "start"), [(19, 1, 1), (19, 12, 10), (5003, 1500, 200)])
@pytest.mark.parametrize("searched", [False, True])
def test_steering_and_a_draw_from_its_scores(vocabulary, length, start, searched):
    device, draw = opened("float32"), random.Random(length)
    torch.manual_seed(length)
    logits, mask = 3 * torch.randn(2, vocabulary), torch.rand(vocabulary) < 0.8
    ids = draw.choices([1, 2, 3, vocabulary - 1], k=length)
    words = [[11], [ids[-1], 12], [*ids[-3:], 13], [5, *ids[-30:-1], 14], [7, 15]]
    steering = Steering(
        1.3, 0.5, 0.25, 6, 3, 0.9, 0.2, 3, settings.pack_bad_words(words), torch.randn(vocabulary).numpy().tobytes()
    )
    search = Search(2, [2], 4) if searched else None
    features = Features(1, search, steering, Guide("", 0), token_reading=Reading(normalized=True))
    state, stopping = DecoderState(device, 2, length + 1, vocabulary), Stopping(1, [8, 9], [[10]])
    state.seat(Seat(0, ids, 0.0, length + 1, Sampling(), stopping))
    state.seat(Seat(1, ids, 0.0, length + 1, Sampling(2.0, top_k=5, top_p=0.99), stopping, features, start))
    bits = np.packbits(np.resize(mask.numpy(), 32 * state.masks.shape[1]), bitorder="little")
    state.masks[0] = torch.from_numpy(bits.view(np.int32))
    arguments = filled(device, logits, torch.float32), ints(device, [1, 0]), ints(device, [2]), state
    device.kernels.steer(*arguments)

    expected = steered(logits[0].log_softmax(0) if searched else logits[0], ids, start, steering, words, mask)
    torch.testing.assert_close(state.scores[0].cpu(), expected, atol=1e-4, rtol=1e-5)
    since_reset = [*ids[start:][::-1], 3].index(3)
    assert float(state.sampling[1, 2]) == pytest.approx(max(0.2, 0.99 * 0.9**since_reset), rel=1e-5)

    state.sampling[1, 2] = 1
    device.kernels.draw(*arguments)
    (token, log_prob, *_), (plain, *_) = state.new_tokens.tolist()
    best = (expected / 2).topk(5)
    assert float(state.normalized_log_probs[0]) == pytest.approx(
        float(best.values.log_softmax(0)[best.indices == token]), abs=1e-4
    )
    assert (log_prob, plain) == (
        pytest.approx(float(logits[0].log_softmax(0)[int(token)]), abs=1e-5),
        logits[1].argmax(),
    )

    state.scores[0] = -math.inf
    device.kernels.draw(*arguments)
    assert 0 <= state.new_tokens[0, 0] < vocabulary and state.new_tokens[0, 1] == -math.inf


@pytest.mark.parametrize(("vocabulary", "count"), [(19, 30), (5003, 7), (700, 300)])
def test_ranks_break_ties_by_id_and_run_out_at_bans(vocabulary, count):
    device, chance = opened("float32"), torch.Generator().manual_seed(1)
    logits = torch.randn(3, vocabulary, generator=chance)
    scores = (4 * torch.randn(3, vocabulary, generator=chance)).round().masked_fill(logits > 1, -math.inf)
    out = torch.full((3, 1 + count, 3), 77.0, device=device.place)
    wanted = ints(device, [[5, 0], [0, -1], [9, count]])
    device.kernels.rank(filled(device, logits, torch.float32), scores.to(device.place), wanted, ints(device, [3]), out)
    out, log_probs, best = out.cpu(), logits.log_softmax(1), scores[2].sort(descending=True, stable=True)
    found = min(count, int(best.values.isfinite().sum()))
    tokens = best.indices[:found]
    torch.testing.assert_close(out[[0, 2], 0, 1], log_probs[[0, 2], [5, 9]])
    torch.testing.assert_close(
        out[2, 1 : 1 + found], torch.stack([tokens.float(), log_probs[2, tokens], best.values[:found]], 1)
    )
    assert (out[2, 1 + found :, 2] == -math.inf).all() and (out[1] == 77).all()


@pytest.mark.parametrize("seed", range(6))
def test_a_search_step_by_step(seed):
    device, draw = opened("float32"), random.Random(seed)
    search = Search(3, [2, 3], 6, draw.choice([0.0, 1.0, 2.0]), seed % 3, draw.choice([0.0, 0.3]))
    slots, prompt, limit = [3, 0, 2], [4, 5], 40 if seed else 2
    state = DecoderState(device, 4, 2 + limit, 20, 3)
    for slot in slots:
        state.seat(
            Seat(slot, prompt, 0.0, 2 + limit, Sampling(), Stopping(limit, [0], [[5, 1]]), Features(search=search), 2)
        )
    live, pool, over, made = [(0.0, prompt)], [], False, 0
    while not over:
        width, made, candidates = search.widths[min(made, 1)], made + 1, []
        for parent, (score, ids) in enumerate(live):
            ranked = list(
                zip(draw.sample(range(20), 6), sorted((-draw.random() for _ in range(6)), reverse=True), strict=True)
            )
            state.candidates[1 + parent, :7] = torch.tensor(
                [(0, 0, 0), *((token, 2 * value, value) for token, value in ranked)]
            )
            candidates += (
                (score + value + search.diversity_rate * parent, score + value, [*ids, token])
                for token, value in ranked
            )
        table = ints(device, [[1, len(live), width, 3, 6, *slots]])
        device.kernels.select_beams(table, ints(device, [1]), state)

        live = []
        for place, (_, score, ids) in enumerate(sorted(candidates, reverse=True)[:6]):
            reason = Finish.END_ID if ids[-1] == 0 else Finish.STOP_WORDS if ids[-2:] == [5, 1] else 3 * (made == limit)
            if not reason:
                live.append((score, ids))
            elif place < width:
                pool.append((score / made**search.length_penalty, ids[-1], made, reason))
        live, pool = live[:width], sorted(pool, reverse=True)[:3]
        hope = (
            max(live, default=[-math.inf])[0] / (limit if search.early_stopping == 2 else made) ** search.length_penalty
        )
        over = not live or (len(pool) == 3 and (search.early_stopping == 1 or hope <= pool[-1][0]))

        beams = state.beams[slots].cpu()
        assert beams[:, 0, settings.SCORE].tolist() == pytest.approx(
            [score for score, _ in live] + [-math.inf] * (3 - len(live)), rel=1e-4
        )
        assert state.ids[slots[: len(live)], : 2 + made].tolist() == [ids for _, ids in live]
        assert state.cum_log_probs[slots[: len(live)]].tolist() == pytest.approx(
            [2 * score for score, _ in live], rel=1e-4
        )
        entries = beams[:, 1, [settings.SCORE, settings.TOKEN, settings.LENGTH, settings.FINISH]].tolist()
        np.testing.assert_allclose(sorted(entries, reverse=True)[: len(pool)], pool, rtol=1e-4)
        assert beams[0, 0, settings.FINISH] == over
