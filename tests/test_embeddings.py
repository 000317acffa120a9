"""Prompt tuning, pictures' embeddings and M-RoPE against transformers, and what they do to the cache."""

import math

import pytest
import torch
import transformers

from splitserve import to_tensor
from splitserve.v1 import DataType, Tensor
from tests.support.checkpoints import END_ID, VOCABULARY, assert_greedy, save_random
from tests.support.servers import Server, answer, cold_request, in_two_calls, prompt_of, refused, sources
from tests.support.ways import with_fields

TABLE = torch.randn(70, 72, generator=torch.Generator().manual_seed(0)) / 5
VIRTUAL = list(range(VOCABULARY, VOCABULARY + 70))


def tuned(prompt, table=TABLE, extra_ids=(), **settings):
    config = {"embedding_table": to_tensor(table), "input_token_extra_ids": extra_ids}
    return with_fields(cold_request(prompt, **settings), p_tuning_config=config)


def pictured(prompt, positions, lengths, table=TABLE, hashes=(), **settings):
    items = {"multimodal_positions": positions, "multimodal_lengths": lengths, "multimodal_hashes": hashes}
    return with_fields(cold_request(prompt, **settings), multimodal_input=items, multimodal_embedding=to_tensor(table))


def test_virtual_tokens_match_transformers_in_every_way(oracle, every_way):
    prompt = VIRTUAL[::-2] + prompt_of(100) + VIRTUAL[5:8]
    [result] = every_way(tuned(prompt, temperature=0))
    embeddings = torch.cat([oracle.get_input_embeddings().weight, TABLE])[prompt + answer(result)["ids"][:-1]]
    assert_greedy(result, oracle(inputs_embeds=embeddings[None]).logits[0, len(prompt) - 1 :].log_softmax(-1))


@pytest.mark.parametrize(
    "settings", [{"beam_width": 3}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, {"regex": "[a-z]+"}]
)
def test_they_go_with_decoding_features(every_way, settings):
    [result] = every_way(tuned(VIRTUAL[:3] + prompt_of(9) + VIRTUAL[:3], **settings))
    assert result.beams[0].output_token_ids


def test_they_are_part_of_no_ngram(unsplit):
    request = tuned([VIRTUAL[0], 5, 6, VIRTUAL[1]], no_repeat_ngram_size=2, bias={5: 100}, max_tokens=1)
    assert answer(unsplit.generate(request))["ids"] == [5]


def test_they_have_no_log_prob_and_are_echoed_as_sent(generation):
    request = tuned([5, VIRTUAL[9], 6], prompt_log_probs=0)
    request.output_config.exclude_input_from_output = False
    result = generation.generate(request)
    assert list(map(math.isnan, result.prompt_log_probs)) == [True, False]
    assert result.beams[0].output_token_ids[:3] == [5, VIRTUAL[9], 6]


def test_all_ways_to_bring_embeddings_agree(tiny, generation):
    text = prompt_of(20)
    prompt, marked = text + VIRTUAL[:30] + text + VIRTUAL[30:], text + [7] * 30 + text + [10**6] * 40
    both = pictured(prompt[:70] + [7] * 40, [70], [40], TABLE[30:])
    requests = [
        tuned(prompt),
        pictured(marked, [20, 70], [30, 40]),
        with_fields(cold_request(prompt), multimodal_embedding=to_tensor(TABLE)),
        with_fields(both, p_tuning_config={"embedding_table": to_tensor(TABLE[:30])}),
    ]
    with Server("generation", tiny, prompt_table_offloading=False, max_num_tokens=32) as resident:
        results = [server.generate(request) for server in (generation, resident) for request in requests]
    assert [result.beams[0].log_probs for result in results] == [results[0].beams[0].log_probs] * 8


def test_kv_is_shared_by_content_and_only_before_a_difference(unsplit, generation):
    other, text = TABLE.clone(), prompt_of(256)
    other[0, 0] += 1
    hashes, salt = [{"values": range(8)}], {"cache_salt": "pictures"}
    prompt, virtual = text + [7] * 70 + text[:9], text + VIRTUAL + text[:9]
    generation.generate(cold_request(prompt, **salt))
    requests = [
        *(pictured(prompt, [256], [70], table, hashes, **salt) for table in (TABLE, other)),
        pictured(prompt, [257], [70], TABLE, hashes, **salt),
        pictured(prompt, [256], [70], TABLE, [{"values": [1] * 8}], **salt),
        *(tuned(virtual, table, **salt) for table in (TABLE, other)),
        tuned(virtual, extra_ids=[0] * 256 + [3] * 79, **salt),
    ]
    for reused in 256, len(prompt) - 1:
        for request in requests:
            result = generation.generate(request)
            assert (sources(result)[0], answer(result)) == (reused, answer(unsplit.generate(request)))


def test_a_hand_off_belongs_to_its_table(context, generation):
    hand_off = context.prefill(tuned(VIRTUAL, cache_salt="")).context_phase_params
    with refused("FAILED_PRECONDITION", "another request"):
        generation.generate(tuned(VIRTUAL, 2 * TABLE, cache_salt=""), hand_off=hand_off)


def test_bfloat16_is_taken(unsplit):
    table = TABLE.bfloat16()
    request = tuned(VIRTUAL, table.float())
    expected = answer(unsplit.generate(request))
    halves = Tensor(
        dtype=DataType.DATA_TYPE_BFLOAT16, shape=table.shape, data=table.view(torch.int16).numpy().tobytes()
    )
    request.p_tuning_config.embedding_table.CopyFrom(halves)
    assert answer(unsplit.generate(request)) == expected


def table_of(**tensor):
    return with_fields(cold_request(VIRTUAL[:1]), p_tuning_config={"embedding_table": {"dtype": 1} | tensor})


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        (tuned(VIRTUAL, TABLE[:69]), "input_token_ids[69] is 402"),
        (tuned([-1, *VIRTUAL]), "input_token_ids[0] is -1"),
        (tuned(VIRTUAL, TABLE[:, :71]), "it must be [rows, 72]"),
        (tuned(VIRTUAL, TABLE / 0), "finite"),
        (tuned(VIRTUAL, TABLE + 1e5), "at most 65504"),
        (tuned(VIRTUAL, extra_ids=[1]), "input_token_extra_ids has 1"),
        (tuned("text"), "no virtual token"),
        (table_of(shape=[1 << 60, 72], data=b"1234"), "has 4 bytes"),
        (table_of(shape=[-1, 72]), "shape is [-1, 72]"),
        (table_of(shape=[1, 72], dtype=2, data=bytes(288)), "DATA_TYPE_INT32"),
        (pictured(80, [11], [70]), "multimodal_lengths[0] is 70"),
        (pictured(80, [0, 9], [10, 60]), "multimodal_positions[1] is 9"),
        (pictured(80, [0, 9], [-10, 80]), "multimodal_lengths[0] is -10"),
        (pictured(80, [0], [69]), "has 70 rows"),
        (pictured(80, [0], [35, 35]), "as many lengths"),
        (pictured(80, [0], [70], hashes=[{"values": [1]}]), "must have 8"),
        (with_fields(cold_request(5), multimodal_input={}), "needs multimodal_embedding"),
        (with_fields(tuned(VIRTUAL), multimodal_embedding=to_tensor(TABLE)), "needs multimodal_input"),
        (with_fields(cold_request(5), mrope_config={}), "no M-RoPE"),
        (cold_request(5, encoder_tokens=[1]), "has no encoder"),
        (with_fields(cold_request(5), output_config={"return_encoder_output": True}), "has no encoder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_is_refused(unsplit, request_, named):
    with refused("INVALID_ARGUMENT", named):
        unsplit.generate(request_)


def test_qwen2_vl_matches_transformers_through_the_pair(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}
    text = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"rope_parameters": rope, "bos_token_id": None, "eos_token_id": END_ID},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2},
        **dict(
            zip(
                ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
                range(400, 404),
                strict=True,
            )
        )
        | {"image_token_id": 330},
    )
    torch.manual_seed(0)
    model = transformers.Qwen2VLForConditionalGeneration(config).eval().requires_grad_(False)
    folder, prompt = save_random(model, tmp_path), [*range(1, 20), *[330] * 80, *range(30, 40)]
    ids, grid, pixels = torch.tensor([prompt]), torch.tensor([[1, 16, 20]]), torch.randn(320, 24)
    inputs = {"input_ids": ids, "image_grid_thw": grid, "mm_token_type_ids": (ids == 330).int()}
    made = model.generate(
        **inputs,
        pixel_values=pixels,
        max_new_tokens=12,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    positions, delta = model.model.get_rope_index(**inputs)
    [embeddings] = model.model.get_image_features(pixels, grid).pooler_output
    angles = positions[:, 0].repeat_interleave(torch.tensor([2, 3, 3]), 0).T / 1000 ** (torch.arange(8) / 8)
    cos_sin = torch.stack([angles.cos(), angles.sin()], -1)

    def request(**mrope):
        return with_fields(pictured(prompt, [19], [80], embeddings, temperature=0, cache_salt=""), mrope_config=mrope)

    with Server("serve", folder, max_num_tokens=48) as pair:
        pair.generate(request(position_ids=to_tensor(torch.arange(109).expand(3, -1), "int32")))
        for mrope in (
            {"position_ids": to_tensor(positions[:, 0], "int32")},
            {"mrope_rotary_cos_sin": to_tensor(cos_sin), "mrope_position_deltas": int(delta)},
            {"mrope_rotary_cos_sin": to_tensor(cos_sin.repeat(2, 1, 1).flatten()), "mrope_position_deltas": int(delta)},
        ):
            for result in pair.generate(request(**mrope)), in_two_calls(pair.context, pair, request(**mrope)):
                assert_greedy(result, torch.cat(made.logits).log_softmax(-1))
        for incomplete, index in (cold_request(prompt), 19), (pictured(prompt, [19], [79], embeddings[:79]), 98):
            for serve in pair.generate, pair.context.prefill:
                with refused("INVALID_ARGUMENT", f"prompt token {index} is 330", "multimodal_embedding"):
                    serve(incomplete)
        for mrope, named in (
            ({}, "exactly one of"),
            ({"position_ids": to_tensor(positions[:, 0] + 500, "int32")}, "at most 510"),
            ({"mrope_rotary_cos_sin": to_tensor(cos_sin[1:])}, "109 or more rows"),
            ({"mrope_rotary_cos_sin": to_tensor(cos_sin), "mrope_position_deltas": -110}, "at least -109"),
        ):
            with refused("INVALID_ARGUMENT", named):
                pair.generate(request(**mrope))
