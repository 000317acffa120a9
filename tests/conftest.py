import contextlib
import functools

import pytest
import transformers

from tests.support import processors
from tests.support.checkpoints import make_checkpoint
from tests.support.servers import Server, cold_request
from tests.support.target import TRANSPORTS
from tests.support.ways import serve_every_way


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Its KV is wide enough that a frame holds 128 tokens in float32."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"), num_hidden_layers=4, head_dim=128)


@pytest.fixture(scope="session")
def oracle(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="session")
def _start(tiny, tmp_path_factory):
    """Starts a server that can do all that a request may ask."""
    installed = processors.install(tmp_path_factory.mktemp("processors"))

    def start(command, hash_seed, **settings):
        environment = installed | {"PYTHONHASHSEED": str(hash_seed)}
        return Server(command, tiny, environment=environment, gather_generation_logits=True, **settings)

    return start


@pytest.fixture(scope="session")
def unsplit(_start):
    """The oracle for everything that the pair does."""
    with _start("generation", 0, threads=1, speculation=False) as server:
        yield server


@pytest.fixture(scope="session")
def _shared_context(_start):
    settings = {
        "tokens_per_page": 32,
        "max_num_tokens": 48,
        "threads": 3,
        "lease_seconds": 1,
        "kv_transport": TRANSPORTS[-1],
    }
    with _start("context", 1, **settings) as server:
        yield server


@pytest.fixture(scope="session")
def _generation_over(_start, _shared_context):
    """The server for a transport."""
    settings = {"tokens_per_page": 128, "threads": 2, "context": _shared_context.address}
    with contextlib.ExitStack() as servers:
        yield functools.cache(lambda way: servers.enter_context(_start("generation", 2, kv_transport=way, **settings)))


@pytest.fixture(scope="session")
def _shared_generation(_generation_over):
    return _generation_over("grpc")


@pytest.fixture
def context(_shared_context):
    """It differs from `generation` and `unsplit` in page size, chunk size, threads and hash seed."""
    yield _shared_context
    _shared_context.assert_idle()


@pytest.fixture
def generation(_shared_generation, context):
    """After each test, it must hold nothing and still serve through its context server."""
    yield _shared_generation
    assert _shared_generation.generate(cold_request(5)).perf_metrics.prompt_tokens_transferred == 5
    _shared_generation.assert_idle()


@pytest.fixture
def every_way(unsplit, context, generation):
    return functools.partial(serve_every_way, unsplit, context, generation)
