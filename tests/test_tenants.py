"""Callers with different bearer tokens share nothing, on either server."""

import transformers

from splitserve import Client
from tests.support.adapters import inline, make_adapter
from tests.support.http import fetch
from tests.support.servers import answer, cold_request, in_two_calls, refused, sources
from tests.support.ways import with_fields


def connect(server, token):
    return Client(server.address, token=token, retry_seconds=0)


def count_reused_tokens(server):
    server.assert_idle()
    return server.metric("prompt_tokens_total", source="reused")


def test_cached_kv_is_reused_only_under_the_same_token(context, generation):
    request = cold_request(100)
    reused_before = count_reused_tokens(context)
    for token in "first", "second", None:
        with connect(generation, token) as client:
            assert sources(client.generate(request)) == (0, 100, 0)
            assert count_reused_tokens(context) == reused_before
    with connect(generation, "first") as client, connect(context, "first") as context_client:
        assert sources(client.generate(request)) == (99, 1, 0)
        assert sources(context_client.prefill(request))[0] == 99
    with connect(context, "third") as context_client:
        assert sources(context_client.prefill(request))[0] == 0


def test_a_tenant_is_the_same_over_http_and_in_two_calls(context, generation):
    request = cold_request(100)
    computed_before = context.metric("prompt_tokens_total", source="computed")
    with connect(generation, "first") as client, connect(context, "first") as context_client:
        in_two_calls(context_client, client, request)
    context.assert_idle()
    assert context.metric("prompt_tokens_total", source="computed") == computed_before + 100

    body = {"model": "", "prompt": list(request.input_token_ids), "cache_salt": request.cache_salt, "max_tokens": 1}
    for token, reused_tokens in ("second", 0), ("first", 99):
        reused_before = count_reused_tokens(generation)
        assert fetch(f"{generation.url}/v1/completions", body, {"Authorization": f"Bearer {token}"})[0] == 200
        assert count_reused_tokens(generation) == reused_before + reused_tokens


def test_a_call_is_cancelled_only_by_its_own_tenant(generation):
    request = with_fields(cold_request(5, max_tokens=1000), logits_post_processor_name="dawdle", request_key="1")
    with connect(generation, "first") as owner, connect(generation, "second") as other:
        next(stream := owner.stream(request))
        assert (other.cancel("1"), generation.cancel("1"), owner.cancel("1")) == (0, 0, 1)
        assert list(stream)[-1].usage.completion_tokens < 1000


def test_a_sent_adapter_belongs_to_its_tenant(tiny, generation, tmp_path):
    lora = inline(make_adapter(transformers.AutoModelForCausalLM.from_pretrained(tiny), tmp_path), 1)
    by_task_id = with_fields(cold_request(5, cache_salt=""), lora_config={"task_id": 1})
    with connect(generation, "first") as owner, connect(generation, "second") as other:
        expected = answer(owner.generate(with_fields(cold_request(5, cache_salt=""), lora_config=lora)))
        assert answer(owner.generate(by_task_id)) == expected
        with refused("NOT_FOUND", "bearer token"):
            other.generate(by_task_id)
