"""Requests with seeded combinations of all features."""

import random

from splitserve import to_tensor
from tests.support.checkpoints import VOCABULARY
from tests.support.servers import cold_request
from tests.support.ways import with_fields


def drawn_request(seed):
    draw = random.Random(seed)
    length, ids = draw.choice([1, 7, 31, 32, 33, 100, 128, 140]), range(1, VOCABULARY)

    def some(**choices):
        return {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.3}

    settings = {"max_tokens": draw.randint(4, 40), "seed": seed, "end_id": 9, "bias": {9: draw.uniform(0, 6), 11: 4}}
    settings |= some(
        repetition_penalty=[0.8, 1.5],
        presence_penalty=[-1, 2],
        frequency_penalty=[0.5],
        no_repeat_ngram_size=[2, 3],
        min_tokens=[1, 4],
        bad_words=[[[11, 11], [5]]],
        stop_words=[[[11]], [[token] for token in draw.sample(ids, 20)]],
        log_probs=[False],
        top_log_probs=[1, 20],
        prompt_log_probs=[0, 2],
    )
    fields = some(
        return_all_generated_tokens=[True],
        pad_id=[0],
        position_ids=[[draw.randrange(500) for _ in range(length)]],
        embedding_bias=[to_tensor([draw.gauss(0, 1) for _ in range(VOCABULARY)])],
    )
    wanted = some(
        return_context_logits=[True],
        return_generation_logits=[True],
        additional_model_outputs=[[{"name": "hidden_states", "gather_context": gather}] for gather in (False, True)],
    )
    if searches := draw.random() < 0.3:
        settings |= {"beam_width": draw.randint(2, 5)} | some(
            num_return_sequences=[1, 2],
            length_penalty=[0, 2],
            early_stopping=[1, 2],
            beam_search_diversity_rate=[0.5],
            beam_width_array=[[2, 3], [6, 1, 2]],
        )
    else:
        settings |= some(
            temperature=[0, 0.5, 2], top_k=[3, 50], top_p=[0.8], min_p=[0.05], top_p_decay=[0.9], top_p_reset_ids=[11]
        )
        settings |= some(num_return_sequences=[2, 5], stop=[["e", "zz"]], regex=["[a-z ]{3,30}", "[0-9a-zé]+"])
        wanted |= some(normalize_log_probs=[True])
    if "regex" not in settings:
        fields |= some(logits_post_processor_name=["no_odd_after_even"])
    if not searches and not settings.keys() & {"num_return_sequences", "regex", "stop", "stop_words"}:
        fields |= some(resume_token_ids=[[20], [30, 31, 30]])
    return with_fields(cold_request(length, **settings), output_config=wanted, **fields)


def without_beams(seeds):
    requests = map(drawn_request, seeds)
    return [request for request in requests if not request.sampling_config.beam_width]
