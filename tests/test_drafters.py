"""A draft model, an EAGLE-3 head and a ReDrafter head, held against plain PyTorch and a server without them."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from common.decoding.settings import Features, Sampling, Stopping
from common.devices.choice import open_device
from common.devices.sharing import Sharing
from common.engine import messages
from common.errors import StartupError
from common.inputs.adapter import Targets, Update
from common.inputs.values import Inputs
from common.models import describe, source
from common.options import Options
from common.speculation.growth import Growth
from common.speculation.settings import Speculation, Tree
from tests.support import drafters, processors
from tests.support.checkpoints import byte_level_tokenizer, make_checkpoint, oracle_log_probs
from tests.support.combinations import drawn_request
from tests.support.engines import Side, assert_late_pair_is_exact
from tests.support.servers import Server, answer, cold_request, prompt_of, refused, sources
from tests.support.target import DEVICE
from tests.support.ways import content, figures, fresh, serve_every_way, with_fields

KINDS = "model", "eagle", "redrafter"
CHOICES = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [2, 3], [0, 0, 0], [0, 1, 0], [0, 0, 0, 0]]
SHAPES = [{}, {"eagle_choices": [{"ranks": path} for path in CHOICES]}, {"use_dynamic_tree": True}]


@pytest.fixture(autouse=True)
def describe_in_this_process(monkeypatch):
    monkeypatch.setattr(source, "_describe", describe.describe)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return drafters.make_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def made(target, tmp_path_factory):
    @functools.cache
    def make(kind):
        """Its folder, and its twin in PyTorch."""
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(kind)
        if kind == "model":
            return str(folder), drafters.make_draft_model(target, folder)
        if kind == "speculators":
            head = drafters.Eagle(target, normed_residual=True).requires_grad_(False)
            tensors = {name.replace("midlayer", "layers.0"): value for name, value in head.state_dict().items()}
            settings = {
                "architectures": ["Eagle3Speculator"],
                "transformer_layer_config": head.config.to_dict(),
                "draft_vocab_size": len(drafters.KNOWN),
                "norm_before_residual": True,
                "eagle_aux_hidden_state_layer_ids": [2, 3, 3],
            }
            return drafters.save(
                folder, settings, tensors | {"embed_tokens.weight": target.model.embed_tokens.weight}
            ), head
        if kind == "unprojected":
            head = drafters.Recurrent(target, 2 * drafters.HIDDEN).requires_grad_(False)
        else:
            head = drafters.train((drafters.Eagle if kind == "eagle" else drafters.Recurrent)(target), target)
        return drafters.save(folder, head.settings(), head.state_dict()), head

    return make


@pytest.fixture(scope="module")
def start(target, tmp_path_factory):
    environment = processors.install(tmp_path_factory.mktemp("processors"))
    return functools.partial(Server, model=target.name_or_path, environment=environment, gather_generation_logits=True)


@pytest.fixture(scope="module")
def plain(start):
    with start("generation", speculation=False, threads=1) as server:
        yield server


@pytest.fixture(scope="module", params=KINDS)
def pair(request, start, made):
    with start("serve", drafter=made(request.param)[0], tokens_per_page=32, max_num_tokens=100) as server:
        server.kind = request.param
        yield server
        server.assert_idle()


@pytest.mark.parametrize("shape", SHAPES)
def test_far_more_is_accepted_than_by_chance_and_nothing_changes(pair, plain, shape):
    results = []
    for length in 7, 31, 150:
        expected = plain.generate(request := cold_request(length, temperature=0, max_tokens=60))
        results.append(pair.generate(with_fields(request, eagle_config=shape)))
        assert (answer(results[-1]), sources(results[-1])) == (answer(expected), (0, length, 0))
    assert min(result.avg_decoded_tokens_per_iter for result in results) > 1.5


def test_first_drafts_and_the_drafters_state_travel(pair, plain):
    requests = [cold_request(length, temperature=0, max_tokens=30) for length in range(28, 40)]
    hand_offs = [pair.context.prefill(request).context_phase_params for request in requests]
    right = 0
    for request, params in zip(requests, hand_offs, strict=True):
        expected = plain.generate(request)
        result = pair.generate(request, hand_off=params)
        assert answer(result) == answer(expected)
        right += params.draft_tokens[:1] == answer(expected)["ids"][1:2]
    assert right >= 5
    with refused("FAILED_PRECONDITION", "drafter"):
        plain.generate(requests[0], hand_off=hand_offs[0])
    assert result.model_digest == expected.model_digest


def test_every_way_with_penalties_and_a_grammar(pair, plain):
    request = cold_request(40, temperature=0.3, frequency_penalty=0.5, regex="[^0-9]+", top_log_probs=2, max_tokens=40)
    expected = plain.generate(request)
    assert serve_every_way(plain, pair.context, pair, request)[0].beams == expected.beams
    result = pair.generate(with_fields(fresh(request), eagle_config=SHAPES[2]))
    assert result.beams == expected.beams and figures(result)[1] > 0


def test_all_features_in_one_batch(pair, plain):
    requests = [drawn_request(seed) for seed in range(200, 248)]
    expected = [plain.generate_all(request) for request in requests]
    for index, request in enumerate(requests):
        if index % 5 and not request.sampling_config.beam_width:
            with_fields(
                request, **{"eagle_config": SHAPES[index % 5 - 2]} if index % 5 > 1 else {"lookahead_config": {}}
            )
    with ThreadPoolExecutor(5) as threads:
        served = list(threads.map(pair.generate_all, requests))
    for request, results, wanted in zip(requests, served, expected, strict=True):
        assert content(results, request) == content(wanted, request)
    assert sum(figures(results[0])[1] for results in served) > 50


def test_typical_acceptance_takes_more_but_only_likely_tokens(pair, plain, target):
    request = cold_request(9, max_tokens=80)
    exact = pair.generate(with_fields(fresh(request), eagle_config=SHAPES[2]))
    typical = pair.generate(with_fields(fresh(request), eagle_config=SHAPES[2] | {"greedy_sampling": False}))
    assert answer(exact) == answer(plain.generate(request))
    assert figures(typical)[1] > figures(exact)[1]
    log_probs = oracle_log_probs(target, prompt_of(9), ids := answer(typical)["ids"])[range(80), ids]
    assert answer(typical)["log_probs"] == pytest.approx(log_probs.tolist(), abs=1e-4)
    other = answer(plain.generate(cold_request(9, temperature=0, max_tokens=2)))["ids"][1]
    draft = [answer(exact)["ids"][0], other]  # a client's is not judged by that rule
    request = cold_request(9, max_tokens=3, draft_tokens=draft)
    result = pair.generate(with_fields(request, eagle_config={"greedy_sampling": False, "posterior_threshold": 0}))
    assert answer(result)["ids"][:2] == answer(exact)["ids"][:2] != draft
    assert answer(typical)["cum_log_prob"] > answer(exact)["cum_log_prob"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"eagle_choices": [{"ranks": [0, 0]}]}, ["parent [0]"]),
        ({"eagle_choices": [{"ranks": [0]}] * 2}, ["earlier path"]),
        ({"eagle_choices": [{"ranks": []}]}, ["ranks is empty"]),
        ({"eagle_choices": [{"ranks": [0] * 6}]}, ["--draft-depth"]),
        ({"eagle_choices": [{"ranks": [16]}]}, ["ranks[0] is 16", 15]),
        ({"eagle_choices": [{"ranks": [0]}] * 65}, ["--max-draft-tokens"]),
        ({"eagle_choices": [{"ranks": [0]}], "use_dynamic_tree": True}, ["both set"]),
        ({"dynamic_tree_max_top_k": 2}, ["needs use_dynamic_tree"]),
        ({"dynamic_tree_max_top_k": 0, "use_dynamic_tree": True}, ["at least 1"]),
        ({"posterior_threshold": 0.5}, ["greedy_sampling"]),
        ({"posterior_threshold": 1, "greedy_sampling": False}, ["below 1"]),
    ],
)
def test_bad_trees_are_refused(pair, config, words):
    with refused("INVALID_ARGUMENT", "eagle_config", *words):
        pair.generate(with_fields(cold_request(5), eagle_config=config))


@pytest.mark.parametrize("kind", [*KINDS, "speculators", "unprojected"])
def test_every_guess_is_that_of_pytorch(target, made, kind, monkeypatch):
    """Also after a cached prefix, and after accepted branches have moved."""
    folder, twin = made(kind)
    options = Options(
        model=target.name_or_path,
        drafter=folder,
        device=DEVICE,
        threads=1,
        tokens_per_page=32,
        kv_cache_max_tokens=1024,
        cuda_graph_count=2,
    )
    side, guesses, grow = Side(open_device(torch.float32, options, Sharing()), options), [], Growth.grow

    def noting(growth, ranked):
        [sequence] = side.engine.scheduler.seating.seated.values()
        for node, best in zip(growth.frontier, ranked, strict=True):
            path = [growth.draft.tokens[earlier] for earlier in growth.draft.path(node)]
            guesses.append((sequence.tokens, sequence.scheduled, path, best[: growth.wanted(node)]))
        grow(growth, ranked)

    monkeypatch.setattr(Growth, "grow", noting)
    for index, tree in enumerate([Tree(), Tree(CHOICES), Tree(width=3)]):
        features = Features(speculation=Speculation(tree=tree, insists=True))
        prompt = [*prompt_of(45)[: 25 + 10 * index], 7, 8 + index]
        side.commands = [messages.Job(index, prompt, Sampling(), Stopping(14), "", "", features=features)]
        while side.commands or side.active:
            side.turn()
    assert len(guesses) > 50
    for tokens, length, path, best in guesses:
        ids = tokens[:length]
        if kind == "model":
            logits = torch.nn.functional.pad(
                twin(torch.tensor([[min(t, 330) for t in ids + path]])).logits[0, -1], (0, 2)
            )
            if max(ids + path) > 330:
                continue
        else:
            logits = twin.logits_after(drafters.hidden_states(target, [ids[:-1]]), ids, path)
        log_probs = logits.log_softmax(0)
        assert [log_prob for _, log_prob in best] == pytest.approx(log_probs.topk(len(best)).values.tolist(), abs=1e-3)
        assert [log_prob for _, log_prob in best] == pytest.approx(log_probs[[t for t, _ in best]].tolist(), abs=1e-3)


@pytest.mark.skipif(DEVICE != "cpu", reason="the late device has the CPU's kernels")
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS * 2)))
def test_late_devices(target, made, kind, seed):
    settings = [{"kv_host_cache_mib": 2}, {"attention_window": (20, 1024), "scheduler": "guaranteed-no-evict"}][
        seed % 2
    ]
    trees = [None, Speculation(tree=Tree(), insists=True), Speculation(tree=Tree(CHOICES), insists=True)]
    assert_late_pair_is_exact(target.name_or_path, seed, settings | {"drafter": made(kind)[0]}, trees, temperature=0.2)


def test_a_drafter_that_does_not_fit_is_refused(target, made, tmp_path):
    _, head = made("speculators")
    settings, tensors = head.settings(), head.state_dict()
    cases = {
        "has 300 tokens": make_checkpoint(tmp_path / "other", vocab_size=300, tokenizer=None),
        "another tokenizer": make_checkpoint(
            tmp_path / "words", tokenizer=lambda: byte_level_tokenizer("lorem ipsum dolor sit amet")
        ),
        "d2t leads outside": drafters.save(tmp_path / "far", settings, tensors | {"d2t": tensors["d2t"] + 99}),
        "not implemented: fc_norm": drafters.save(
            tmp_path / "more", settings, tensors | {"fc_norm.weight": torch.ones(1)}
        ),
        r"layers \[2, 3, 6\]": drafters.save(
            tmp_path / "deep", settings | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 5]}}, tensors
        ),
        "rnn = False": drafters.save(tmp_path / "sum", {"model_type": "recurrent_drafting_drafter"}, tensors),
    }
    for words, folder in cases.items():
        with pytest.raises(StartupError, match=f"--drafter: .*{words}"):
            source.find_model(Options(model=target.name_or_path, drafter=folder))
    with pytest.raises(StartupError, match="give it as --drafter"):
        source.find_model(Options(model=made("speculators")[0]))


def test_a_head_runs_without_the_adapter(target, made):
    """Its layer has the name of the model's first, but neither that one's shape nor buffers for an adapter."""
    options = Options(target.name_or_path, device="cpu", threads=1, drafter=made("eagle")[0])
    side = Side(open_device(torch.float32, options, Sharing()), options)
    runner = side.engine._runner
    targets, spare = Targets(runner.card.architecture), runner.drafter._model._low_rank.fill_(7)
    queries = targets.by_module["model.layers.0.self_attn.q_proj"]
    updates = [Update(queries, 2, bytes(8 * queries.inputs), bytes(8 * queries.stop))]
    job = messages.Job(1, prompt_of(9), Sampling(), Stopping(1), "", "", inputs=Inputs(1, targets.size_of(updates)))
    side.commands = [messages.AddAdapter(1, updates), job]
    assert any(isinstance(event, messages.NewToken) for event in side.turn() + side.turn())
    assert (spare == 7).all()
