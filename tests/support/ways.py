"""Serves one request in every way that a client can, and checks that all agree."""

import secrets

import numpy as np

from splitserve import from_tensor
from splitserve.v1 import Request, Result
from tests.support.servers import sources

NO_DRAFTS = {"window_size": 1, "ngram_size": 1, "verification_set_size": 0}


def figures(result):
    """Draft tokens (checked, accepted)."""
    counts = result.perf_metrics.speculative_decoding
    return counts.total_draft_tokens, counts.total_accepted_draft_tokens


def with_fields(request, **fields):
    request.MergeFrom(Request(**fields))
    return request


def fresh(request):
    copy = Request()
    copy.CopyFrom(request)
    copy.cache_salt = secrets.token_hex(8)
    return copy


def _tensors(result):
    named = {output.name: output.output for output in result.additional_outputs}
    named |= {
        name: getattr(result, name)
        for name in ("context_logits", "generation_logits", "encoder_output")
        if result.HasField(name)
    }
    return {name: from_tensor(tensor) for name, tensor in named.items()}


def content(results, request):
    """Of a call's results, streamed or not: all that must not depend on the way, by sequence."""
    assert sum(one.is_final for one in results) == 1
    sequences = {}
    for result in results:
        sequences.setdefault(result.sequence_index, []).append(result)
    return {index: _joined(parts, request) for index, parts in sequences.items()}


def _joined(parts, request):
    assert [one.is_sequence_final for one in parts] == [False] * (len(parts) - 1) + [True]
    assert not any(beam.finish_reason for one in parts[:-1] for beam in one.beams)
    assert [one.HasField("seed") for one in parts] == [True] + [False] * (len(parts) - 1)
    first, last = parts[0], parts[-1]
    whole = Result(usage=last.usage, seed=first.seed, beams=last.beams)
    whole.MergeFrom(Result(prompt_log_probs=first.prompt_log_probs, prompt_top_log_probs=first.prompt_top_log_probs))
    if not (request.return_all_generated_tokens or last.beams[0].HasField("score")):
        beam = whole.beams[0]
        beam.Clear()
        for one in parts:
            beam.MergeFrom(one.beams[0])
        beam.text = "".join(one.beams[0].text for one in parts)
    tensors = {}
    for one in parts:
        for name, values in _tensors(one).items():
            tensors.setdefault(name, []).append(values.ravel())
    return whole, {name: np.concatenate(values).tobytes() for name, values in tensors.items()}


def can_stream(request):
    config, wanted = request.sampling_config, request.output_config
    searches = max(config.beam_width, 1, *config.beam_width_array) > 1
    return not (searches and (wanted.return_generation_logits or wanted.additional_model_outputs))


def serve_every_way(unsplit, context, generation, request):
    """Returns the unsplit server's results, one for each sequence."""
    expected = unsplit.generate_all(request)
    calls = [generation.generate_all, *[generation.stream] * can_stream(request)]
    for call in calls:
        for two_calls in False, True:
            cold = fresh(request)
            results = list(call(cold, hand_off=context.prefill(cold).context_phase_params if two_calls else None))
            assert content(results, request) == content(expected, request)
            assert sources(results[-1])[::2] == (0, 0), "the generation server ran a part of the prompt"
    for server in unsplit, generation:  # with the prompt cached
        again = server.generate_all(request if server is unsplit else cold)
        assert content(again, request) == content(expected, request)
    return expected
