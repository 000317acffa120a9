"""Beam search through the pair, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from splitserve import from_tensor
from splitserve.v1 import FinishReason
from tests.support.checkpoints import oracle_log_probs
from tests.support.servers import Server, cold_request, prompt_of, refused
from tests.support.ways import content, with_fields

PROMPT, END = prompt_of(50), 7


def search(prompt=PROMPT, **settings):
    return cold_request(prompt, **{"temperature": None, "beam_width": 4, "max_tokens": 25} | settings)


def outputs(result):
    return [list(beam.output_token_ids) for beam in result.beams]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": 2.0},
        {"early_stopping": 1},
        {"early_stopping": 2, "length_penalty": 1.5},
        {"repetition_penalty": 1.6, "no_repeat_ngram_size": 2, "min_tokens": 4},
        {"beam_width": 9, "num_return_sequences": 3},
        {"max_tokens": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("end_bias", [3.0, 6.0])
def test_beams_match_transformers(every_way, oracle, settings, end_bias):
    [result] = every_way(search(end_id=END, bias={END: end_bias}, **settings))
    given = dict(settings)
    width, ids = given.pop("beam_width", 4), torch.tensor([PROMPT])
    reference = oracle.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_beams=width,
        num_return_sequences=given.pop("num_return_sequences", width),
        max_new_tokens=given.pop("max_tokens", 25),
        min_new_tokens=given.pop("min_tokens", None),
        early_stopping=[False, True, "never"][given.pop("early_stopping", 0)],
        sequence_bias=[[[END], end_bias]],
        eos_token_id=END,
        pad_token_id=END,
        return_dict_in_generate=True,
        output_scores=True,
        **given,
    )
    rows = reference.sequences[:, len(PROMPT) :].tolist()
    assert outputs(result) == [row[: [*row, END].index(END)] for row in rows]
    assert [beam.score for beam in result.beams] == pytest.approx(
        reference.sequences_scores.tolist(), rel=1e-3, abs=1e-3
    )
    assert result.decoding_iter == len(reference.scores)
    for beam, row in zip(result.beams, rows, strict=True):
        whole = row[: [*row, END].index(END) + 1]
        own = oracle_log_probs(oracle, PROMPT, whole)[range(len(whole)), whole]
        assert beam.log_probs == pytest.approx(own[: len(beam.output_token_ids)].tolist(), abs=1e-3)
        assert beam.cum_log_prob == pytest.approx(float(own.sum()), abs=1e-2)
        assert FinishReason.Name(beam.finish_reason).endswith("END_ID" if END in row else "LENGTH")


def plain_search(oracle, widths, steps, diversity):
    """Without end tokens, as the reference describes it."""
    beams = [(0.0, [])]
    for step in range(steps):
        rows = oracle(torch.tensor([PROMPT + tokens for _, tokens in beams])).logits[:, -1].log_softmax(1).tolist()
        candidates = [
            (score + value + diversity * rank, score + value, [*tokens, token])
            for rank, ((score, tokens), row) in enumerate(zip(beams, rows, strict=True))
            for token, value in enumerate(row)
        ]
        beams = [one[1:] for one in sorted(candidates, reverse=True)[: widths[min(step, len(widths) - 1)]]]
    return [tokens for _, tokens in sorted(beams, reverse=True)]


@pytest.mark.parametrize(("widths", "diversity"), [([4], 0.8), ([2, 5, 1, 3], 0), ([1, 6], 0.3)])
def test_diversity_and_changing_widths(every_way, oracle, widths, diversity):
    request = search(beam_width=None, beam_width_array=widths, beam_search_diversity_rate=diversity, max_tokens=8)
    [result] = every_way(request)
    assert outputs(result) == plain_search(oracle, widths, 8, diversity) != plain_search(oracle, [max(widths)], 8, 0)


def test_a_stop_word_finishes_its_beam_and_padding_evens_the_beams_out(every_way, unsplit):
    word = outputs(unsplit.generate(search(max_tokens=4)))[0][2:4]
    request = with_fields(search(stop_words=[[1, 1], word], length_penalty=0), pad_id=3)
    [result] = every_way(request)
    best = result.beams[0]
    assert (best.output_token_ids[2:], best.stop_word_index) == (word, 1)
    assert from_tensor(result.padded_token_ids).tolist() == [row + [3] * (25 - len(row)) for row in outputs(result)]


def test_a_stream_rewrites_all_beams_and_the_text_is_theirs(tiny_tokenizer, generation):
    results = list(generation.stream(search(max_tokens=60)))
    for result in results:
        assert [len(tokens) for tokens in outputs(result)] == [result.decoding_iter] * 4
        assert [beam.score for beam in result.beams] == sorted((beam.score for beam in result.beams), reverse=True)
    assert [beam.text for beam in results[-1].beams] == tiny_tokenizer.batch_decode(
        outputs(results[-1]), skip_special_tokens=True
    )


def test_beams_share_pages(unsplit):
    pages = unsplit.generate(search(640, beam_width=8, max_tokens=3)).perf_metrics.kv_cache_metrics
    assert pages.num_total_allocated_blocks <= 11 + 8 * 2


def test_fields_without_effect_are_named(generation):
    assert generation.generate(search(top_k=3, top_p=1)).warnings == [
        "sampling_config.top_k has no effect in beam search"
    ]
    assert "length_penalty has no effect without" in generation.generate(cold_request(5, length_penalty=2)).warnings[0]


def test_searches_and_forks_survive_a_pool_that_is_too_small_for_all(tiny, unsplit, context):
    kinds = [{"beam_width": 3}, {"beam_width": 2}, {"beam_width": 1, "num_return_sequences": 4, "temperature": 1}]
    requests = [search(20 + index, max_tokens=60, **kinds[index % 3]) for index in range(12)]
    small = {"kv_cache_max_tokens": 384, "tokens_per_page": 32, "max_batch_size": 12}
    with Server("generation", tiny, context=context.address, **small) as server, ThreadPoolExecutor(12) as threads:
        for request, results in zip(requests, threads.map(lambda one: list(server.stream(one)), requests), strict=True):
            assert content(results, request) == content(list(unsplit.stream(request)), request)
        assert server.metric("preemptions_total") > 0
        lowered = server.generate(search(64, max_tokens=200))
        assert (len(outputs(lowered)[0]), lowered.warnings[0].split("to fit ")[1]) == (
            64,
            "4 beams into the KV pool",
        )
        with refused("INVALID_ARGUMENT", "beam_width is 12", "room for 9"):
            server.generate(search(64, beam_width=12))
        with refused("INVALID_ARGUMENT", "beam_width is 13", "at most 12"):
            server.generate(search(beam_width=13))
        server.assert_idle()
