"""Servers of several CPU ranks against the unsplit server. Sums round otherwise there, so log-probs are only near."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from common.models.card import Architecture
from common.models.sharding import Shard, cuts
from splitserve import to_tensor
from tests.support.adapters import inline, make_adapter, with_adapter
from tests.support.checkpoints import REAL_MODEL, assert_greedy, make_checkpoint, oracle_log_probs, save_random
from tests.support.servers import (
    Server,
    answer,
    cold_request,
    command_line,
    descendants,
    failed_start,
    free_port,
    in_two_calls,
    is_running,
    sources,
    together,
    wait_until,
)
from tests.support.target import TRANSPORTS
from tests.support.ways import fresh, with_fields

ON_CPU = {"device": "cpu", "threads": 1}


def assert_near(results, expected):
    for result, other in zip(results, expected, strict=True):
        for beam, wanted in zip(result.beams, other.beams, strict=True):
            assert beam.output_token_ids == wanted.output_token_ids
            assert beam.log_probs == pytest.approx(wanted.log_probs, abs=5e-4)


@pytest.fixture(scope="module")
def contexts(tiny, _shared_context):
    """By degree. Four ranks share the model's two KV heads."""
    with together(
        *(lambda n=n: Server("context", tiny, tensor_parallel=n, kv_transport=TRANSPORTS[-1], **ON_CPU) for n in (2, 4))
    ) as (two, four):
        yield {1: _shared_context, 2: two, 4: four}


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    return inline(make_adapter(model, tmp_path_factory.mktemp("adapter")), 1)


@pytest.mark.parametrize(
    ("sender", "receiver", "way"),
    [
        (1, 2, 0),
        pytest.param(2, 1, -1, marks=pytest.mark.slow),
        pytest.param(2, 4, 0, marks=pytest.mark.slow),
        (4, 2, -1),
    ],
)
def test_any_two_degrees_give_the_unsplit_servers_tokens(tiny, unsplit, contexts, lora, sender, receiver, way):
    context, known = contexts[sender], answer(unsplit.generate(cold_request(30)))["ids"]
    table = {"embedding_table": to_tensor(torch.linspace(-1, 1, 72)[None])}
    requests = [
        cold_request(300),
        cold_request(70, beam_width=3),
        cold_request(30, draft_tokens=known),
        with_fields(cold_request([5, 6, 7] * 20, temperature=0, max_tokens=20), lookahead_config={}),
        with_fields(cold_request(40, num_return_sequences=2, top_log_probs=2), lora_config=lora),
        with_fields(cold_request([333, 5, 6]), p_tuning_config=table, position_ids=[4, 9, 2]),
    ]
    settings = {"context": context.address, "tokens_per_page": 32, "kv_transport": TRANSPORTS[way]}
    with Server("generation", tiny, tensor_parallel=receiver, **settings | ON_CPU) as generation:
        alone = [generation.generate_all(request) for request in requests]
        for request, results in zip(requests, alone, strict=True):
            assert_near(results, unsplit.generate_all(request))
            assert sources(results[0])[::2] == (0, 0)
        assert alone[2][0].decoding_iter == 2
        assert answer(in_two_calls(context, generation, fresh(requests[0]))) == answer(*alone[0])
        with ThreadPoolExecutor(len(requests)) as threads:  # between the same servers, it is exact
            batched = list(threads.map(generation.generate_all, map(fresh, requests)))
        assert [[one.beams for one in own] for own in batched] == [[one.beams for one in own] for own in alone]
        generation.assert_idle()
    context.assert_idle()


@pytest.mark.slow
def test_smollm2_between_three_ranks_and_one():
    settings, request = {"dtype": "float32", "device": "cpu"}, cold_request("The three laws of motion are " * 5)
    with (
        together(
            lambda: Server("generation", REAL_MODEL, **settings),
            lambda: Server("context", REAL_MODEL, **settings),
            lambda: Server("context", REAL_MODEL, tensor_parallel=3, **settings),
        ) as (alone, one, three),
        together(
            lambda: Server("generation", REAL_MODEL, context=three.address, **settings),
            lambda: Server("generation", REAL_MODEL, context=one.address, tensor_parallel=3, **settings),
        ) as generations,
    ):
        for result in (server.generate(request) for server in generations):
            assert_near([result], [alone.generate(request)])
            assert sources(result)[::2] == (0, 0)


@pytest.mark.slow
def test_a_model_with_biases_and_an_encoder_and_its_adapter(tmp_path):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 40)]
    }
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(
        vocab_size=333, d_model=32, num_mel_bins=8, max_source_positions=50, begin_suppress_tokens=None, **sizes | ids
    )
    model, features = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(100, 8)
    folder, adapter = save_random(model, tmp_path / "model"), make_adapter(model, tmp_path / "adapter")
    with Server("serve", folder, tensor_parallel=2, lora=f"one={adapter}", device="cpu") as pair:
        result = pair.generate(cold_request([1, 2], encoder_features=features, lora="one", temperature=0))
    decoded = torch.tensor([[1, 2, *answer(result)["ids"][:-1]]])
    logits = with_adapter(model, adapter)(input_features=features.T[None], decoder_input_ids=decoded).logits
    assert_greedy(result, logits[0, 1:].detach().log_softmax(-1))


@pytest.mark.slow
def test_torchrun_starts_the_ranks_of_gpt2_beside_a_drafter(tmp_path):
    model = make_checkpoint(tmp_path, "gpt2", num_key_value_heads=None)
    _, _, _, *words = command_line("generation", model, tensor_parallel=2, drafter=model, **ON_CPU)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with Server("generation", model, words=[*torchrun, f"--master-port={free_port()}", "-m", *words]) as server:
        result = server.generate(
            with_fields(cold_request([7, 8, 9], temperature=0), eagle_config={"use_dynamic_tree": True})
        )
        family = server.family()
        os.kill(next(pid for pid in family[1:] if len(descendants(pid)) > 1), signal.SIGTERM)
        assert server.process.wait(30) == 0
    assert_greedy(result, oracle_log_probs(model, [7, 8, 9], answer(result)["ids"]))
    assert result.decoding_iter < 12
    assert not any(map(is_running, family))


def test_a_rank_that_dies_takes_its_server_down_and_the_pair_goes_on(tiny, unsplit, contexts):
    context = contexts.pop(4)
    with Server("generation", tiny, context=[context.address], **ON_CPU) as generation:
        assert sources(generation.generate(cold_request(50))) == (0, 50, 0)
        family = context.family()
        os.kill(family[-1], signal.SIGKILL)
        result = generation.generate(cold_request(50))
        wait_until(lambda: not any(map(is_running, family)), "all of its processes to end")
    assert (answer(result), context.process.wait()) == (answer(unsplit.generate(cold_request(50))), 1)
    assert "has ended" in context.log


def test_a_degree_that_does_not_divide_the_model_is_refused(tiny):
    assert "these do: [1, 2, 4]" in failed_start("generation", tiny, tensor_parallel=3)


@pytest.mark.parametrize("size", [2, 4])
def test_the_ranks_together_hold_each_weight_once_but_for_shared_kv_heads(size):
    model = Architecture(101, 8, 12, 4, 2, 2, 16, 1e-5, [None], [0.0])
    held = {}
    for rank in range(size):
        for cut in cuts(model, None, Shard(rank, size)):
            for source, _, rows in cut.rows() if len(cut.whole.shape) > 1 else ():
                held.setdefault(source, torch.zeros(cut.whole.sources[source]))[rows, cut.columns] += 1
    for source, counts in held.items():
        assert counts.unique().tolist() == [size // 2 if "k_proj" in source or "v_proj" in source else 1], source
