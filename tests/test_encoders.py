"""Tiny T5 and Whisper against transformers, and cross-attention's KV in cache and transfer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from splitserve import from_tensor, to_tensor
from splitserve.v1 import Request
from tests.support.adapters import make_adapter, with_adapter
from tests.support.checkpoints import END_ID, VOCABULARY, assert_greedy, save_random
from tests.support.http import openai_client
from tests.support.servers import Server, answer, cold_request, failed_start, prompt_of, refused, sources, together
from tests.support.target import DEVICE
from tests.support.ways import fresh, serve_every_way, with_fields

SOURCE, FEATURES = prompt_of(300), torch.randn(200, 10, generator=torch.Generator().manual_seed(0))
IDS = {"vocab_size": VOCABULARY, "eos_token_id": END_ID, "pad_token_id": 1, "decoder_start_token_id": 1}


def load(folder):
    return transformers.T5ForConditionalGeneration.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.T5Config(d_model=40, d_kv=12, d_ff=50, num_layers=3, num_decoder_layers=2, num_heads=3, **IDS)
    return save_random(transformers.T5ForConditionalGeneration(config), tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def adapter(t5, tmp_path_factory):
    return make_adapter(load(t5), tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def _servers(t5, adapter):
    """The unsplit one has little room, and a host tier."""
    lora = f"one={adapter}"
    with (
        together(
            lambda: Server(
                "generation", t5, lora=lora, kv_cache_max_tokens=768, kv_host_cache_mib=8, speculation=False
            ),
            lambda: Server("context", t5, lora=lora, tokens_per_page=32, max_num_tokens=48, lease_seconds=1),
        ) as (alone, context),
        Server("generation", t5, lora=lora, tokens_per_page=128, context=context.address) as generation,
    ):
        yield alone, context, generation


@pytest.fixture
def servers(_servers):
    yield _servers
    for server in _servers:
        server.assert_idle()


def test_the_openai_api_gives_its_prompt_to_the_encoder(servers):
    alone, _, generation = servers
    with openai_client(generation) as client:
        got = client.completions.create(model="", prompt=SOURCE, seed=5, max_tokens=12, logprobs=0)
    assert got.choices[0].logprobs.token_logprobs == list(alone.generate(asking([], end_id=None)).beams[0].log_probs)
    assert got.usage.prompt_tokens == len(SOURCE)


def asking(prompt=(1,), source=SOURCE, **settings):
    return cold_request(prompt if isinstance(prompt, int) else list(prompt), encoder_tokens=source, **settings)


def expected_of(model, prompt, result, **inputs):
    decoded = torch.tensor([[*prompt, *answer(result)["ids"][:-1]]])
    with torch.no_grad():
        return model(**inputs, decoder_input_ids=decoded).logits[0, len(prompt) - 1 :].log_softmax(-1)


@pytest.mark.parametrize(("prompt", "source"), [([1], [5]), ([1], SOURCE), (prompt_of(200), SOURCE[:64])])
def test_t5_matches_transformers_in_every_way(t5, servers, prompt, source):
    request = asking(prompt, source, temperature=0)
    [result] = serve_every_way(*servers, request)
    assert_greedy(result, expected_of(model := load(t5), prompt, result, input_ids=torch.tensor([source])))
    assert result.usage.encoder_tokens == len(source)
    [result] = serve_every_way(*servers, with_fields(request, output_config={"return_encoder_output": True}))
    theirs = model.encoder(torch.tensor([source])).last_hidden_state[0]
    torch.testing.assert_close(torch.tensor(from_tensor(result.encoder_output)), theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "deterministic", [True, False] if DEVICE == "cuda" else [pytest.param(True, marks=pytest.mark.slow)]
)
def test_a_residual_beyond_the_range_of_float16_does_not_overflow(t5, tmp_path, deterministic):
    """As in flan-t5-small."""
    model = load(t5)
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 50000
    model.half().float().save_pretrained(tmp_path)
    expected = model(input_ids=torch.tensor([SOURCE]), decoder_input_ids=torch.tensor([[1]]), output_hidden_states=True)
    assert expected.encoder_hidden_states[1].abs().max() > 100000
    with Server("generation", str(tmp_path), dtype="float16", deterministic=deterministic, max_batch_size=4) as server:
        result = server.generate(asking(temperature=0, max_tokens=1))
    assert_greedy(result, expected.logits[0].log_softmax(-1), tolerance=0.05)


def test_an_adapter_changes_encoder_and_decoder(t5, adapter, servers):
    servers[0].generate(asking(cache_salt="adapted"))
    [result] = serve_every_way(*servers, asking(temperature=0, lora="one", cache_salt="adapted"))
    assert_greedy(result, expected_of(with_adapter(load(t5), adapter), [1], result, input_ids=torch.tensor([SOURCE])))


@pytest.mark.parametrize(
    "settings", [{"beam_width": 3}, {"num_return_sequences": 3, "prompt_log_probs": 2}, {"regex": "[a-z]+"}]
)
def test_decoding_features_work_in_every_way(servers, settings):
    request = with_fields(asking(5, **settings), output_config={"return_encoder_output": True})
    assert serve_every_way(*servers, request)[0].encoder_output.shape == [300, 40]


def test_drafts_and_resuming_change_nothing(servers):
    plain, generation = answer(servers[0].generate(asking(max_tokens=30))), servers[2]
    drafted = generation.generate(asking(max_tokens=30, draft_tokens=plain["ids"]))
    assert (answer(drafted), drafted.decoding_iter) == (plain, 2)
    assert answer(generation.generate(with_fields(asking(max_tokens=30), lookahead_config={}))) == plain
    resumed = answer(generation.generate(with_fields(asking(max_tokens=30), resume_token_ids=plain["ids"][:9])))
    assert (resumed["ids"], resumed["cum_log_prob"]) == (plain["ids"][9:], plain["cum_log_prob"])


def test_text_goes_to_the_encoder(t5, servers):
    ids = transformers.AutoTokenizer.from_pretrained(t5).encode("the lazy dog")
    assert answer(*serve_every_way(*servers, cold_request("the lazy dog"))) == answer(
        servers[0].generate(asking([1], ids))
    )


def test_the_decoder_sees_what_the_request_says(t5, servers):
    model, prompt, draw = load(t5), prompt_of(60), torch.Generator().manual_seed(1)
    encoded, rows = model.encoder(torch.tensor([SOURCE])), torch.rand(65, 300, generator=draw) < 0.5
    visible = torch.cat([rows, rows[-1:].expand(6, -1)])
    cases = [
        ({"encoder_output_length": 64}, torch.arange(300)[None] < 64),
        ({"cross_attention_mask": to_tensor(rows[0], "int32")}, rows[:1]),
        ({"cross_attention_mask": to_tensor(rows, "bool")}, torch.where(visible, 0, -1e9)[None, None]),
        ({"skip_cross_attn_blocks": True}, None),
    ]
    servers[0].generate(asking(prompt, cache_salt="seen"))
    for fields, mask in cases:
        [result] = serve_every_way(*servers, with_fields(asking(prompt, temperature=0, cache_salt="seen"), **fields))
        assert sources(result)[0] == 0
        for block in model.decoder.block if mask is None else ():
            block.layer[1].EncDecAttention.o.weight.zero_()
        assert_greedy(result, expected_of(model, prompt, result, encoder_outputs=encoded, attention_mask=mask))


def test_only_the_same_input_shares_kv(servers):
    def ask(prompt, source):
        result = servers[2].generate(asking(prompt, source, cache_salt="shared"))
        assert answer(result) == answer(servers[0].generate(asking(prompt, source)))
        return sources(result), result.perf_metrics.kv_cache_size // (2 * 3 * 2 * 12 * 4)

    assert ask(40, SOURCE) == ((0, 40, 0), 340)
    assert ask(40, [*SOURCE[:-1], 7]) == ((0, 40, 0), 340)
    assert ask(41, SOURCE) == ((0, 41, 0), 41)
    assert ask(40, SOURCE) == ((39, 1, 0), 1)


def test_requests_that_crowd_each_other_out_get_the_same(servers):
    requests = [asking(1 + index, SOURCE[: 30 * (1 + index % 7)], max_tokens=150, cache_salt="") for index in range(14)]
    expected = [answer(servers[2].generate(fresh(request))) for request in requests]
    with ThreadPoolExecutor(14) as threads:
        for server in servers[0], servers[0], servers[2]:
            assert list(map(answer, threads.map(server.generate, requests))) == expected
    assert servers[0].metric("preemptions_total")


def test_without_its_context_server_a_generation_server_encodes(servers):
    alone, context, generation = servers
    request = with_fields(asking(9), output_config={"return_encoder_output": True})
    with context.frozen():
        result = generation.generate(request)
    expected = alone.generate(request)
    assert (answer(result), result.encoder_output, sources(result)) == (
        answer(expected),
        expected.encoder_output,
        (0, 0, 9),
    )


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        (cold_request([1]), "nothing is set"),
        (cold_request("text", encoder_tokens=[1]), "both are set"),
        (cold_request([{"role": "user", "content": "x"}]), "messages is set"),
        (cold_request([1], encoder_features=FEATURES), "encoder_input_features is set"),
        (asking([1], [VOCABULARY]), "encoder_input_token_ids[0]"),
        (asking([1], [1] * 4097), "the limit is 4096"),
        (asking([1], [1] * 760), "do not fit the KV pool"),
        (with_fields(asking(), position_ids=[0]), "position_ids is set"),
        (with_fields(asking(), encoder_output_length=301), "at most 300"),
        (with_fields(asking(), cross_attention_mask=to_tensor([1] * 299, "bool")), "it must be [300]"),
        (with_fields(asking(), cross_attention_mask=to_tensor([[1] * 300, [0] * 300], "bool")), "row 1 of"),
        (with_fields(asking(), cross_attention_mask=to_tensor([1] * 300)), "DATA_TYPE_FLOAT32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_is_refused(servers, request_, named):
    with refused("INVALID_ARGUMENT", named):
        servers[0].generate(request_)


def test_options_that_do_not_go_with_an_encoder_are_refused(t5):
    assert "--attention-window does not go" in failed_start("generation", t5, attention_window=9)


def test_whisper_matches_transformers_through_the_pair(tmp_path):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 50}.items()
    }
    config = transformers.WhisperConfig(
        d_model=36, num_mel_bins=10, max_source_positions=100, bos_token_id=1, begin_suppress_tokens=None, **sizes | IDS
    )
    torch.manual_seed(0)
    model, prompt = transformers.WhisperForConditionalGeneration(config).eval(), [1, 9, 8]
    with Server("serve", save_random(model, tmp_path)) as pair:
        assert pair.model_info().encoder_input_features_shape == [200, 10]
        for features in FEATURES, -FEATURES:
            result = pair.generate(cold_request(prompt, encoder_features=features, temperature=0, cache_salt=""))
            assert_greedy(result, expected_of(model, prompt, result, input_features=features.T[None]))
            assert sources(result) == (0, 3, 0)
        for request, named in (
            (cold_request(prompt, encoder_features=FEATURES.T), "it must be [200, 10]"),
            (Request(encoder_input_features=to_tensor(FEATURES)), "begins with its start token"),
            (cold_request("text", encoder_features=FEATURES), "prompt is set"),
        ):
            with refused("INVALID_ARGUMENT", named):
                pair.generate(request)
