"""The servers' options. Each is declared here once; its flag, variable and line in the docs follow from that."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

DebugTensor = Literal["token_ids", "positions", "slots", "output_tokens", "hidden_states", "logits"]
ALL_COMMANDS = ("serve", "context", "generation")


def option[Value](
    default: Value,
    text: str,
    *,
    commands: Sequence[str] = ALL_COMMANDS,
    bounds: tuple[float, float] | None = None,
    value_name: str | None = None,
) -> Value:
    about: dict[str, Any] = {"help": text, "commands": commands, "bounds": bounds, "value_name": value_name}
    return field(default=default, metadata=about)


_PORTS = (0, 65535)


@dataclass(frozen=True)
class Options:
    model: str = option("", "A Hugging Face Hub name, or a folder with safetensors. Required.", value_name="NAME")
    revision: str | None = option(
        None, "The Hub branch, tag or commit. Default: main, as it was when first downloaded."
    )
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int | None = option(
        None, "The gRPC port; 0 takes a free one. Default: 50051, or 50052 for `context`.", bounds=_PORTS
    )
    http_port: int | None = option(
        None,
        "The port of the OpenAI API and /metrics; 0 takes a free one. Default: 8000, or 8001 for `context`.",
        bounds=_PORTS,
    )
    metrics_port: int | None = option(None, "A further port with /metrics alone, and without TLS.", bounds=(1, 65535))
    health_port: int | None = option(
        None, "A port for gRPC health probes, without TLS, that answers while the model loads.", bounds=(1, 65535)
    )
    context_port: int = option(50052, "The context server's gRPC port.", commands=["serve"], bounds=_PORTS)
    context_http_port: int = option(
        0, "The port of the context server's /metrics; 0 takes a free one.", commands=["serve"], bounds=_PORTS
    )
    context: tuple[str, ...] = option(
        (),
        "A context server, or a name that resolves to many; repeat it for more. Without any, this server runs both "
        "phases.",
        commands=["generation"],
        value_name="HOST:PORT",
    )
    token: tuple[str, ...] = option(
        (),
        "A bearer token that calls must bring; repeat it to accept several. The first is sent to context servers. "
        "Prefer the variable, since others can read a command line.",
    )
    tls_cert: str | None = option(
        None, "Serve gRPC and HTTP over TLS, with this PEM certificate chain.", value_name="FILE"
    )
    tls_key: str | None = option(None, "The certificate's private key.", value_name="FILE")
    tls_client_ca: str | None = option(None, "Require client certificates that this CA has signed.", value_name="FILE")
    context_ca: str | None = option(
        None,
        "Dial the context servers over TLS, trust this CA, and show them --tls-cert if they ask.",
        commands=["generation"],
        value_name="FILE",
    )
    context_tls_name: str | None = option(
        None,
        "The name in the context servers' certificates. Default: the host of --context.",
        commands=["generation"],
        value_name="NAME",
    )
    local_prefill: Literal["auto", "never"] = option(
        "auto",
        "Whether the generation server prefills by itself when no context server does.",
        commands=["serve", "generation"],
    )
    transfer_timeout: float = option(
        5.0, "Seconds without a sign of life after which a transfer is given up.", bounds=(0.1, 3600)
    )
    kv_transport: Literal["grpc", "nixl"] = option(
        "grpc",
        "With nixl, KV moves over shared memory or RDMA between servers that both have it, without TLS; with "
        "others, over gRPC.",
    )
    transfer_buffer_mib: int = option(
        64,
        "Shared memory for KV on its way to or from the engine. On CUDA, as much is taken on the GPU.",
        bounds=(1, 1024),
    )
    max_idle_seconds: float = option(
        180.0,
        "How long a request may hold its slot without getting any KV, while others wait. Then it stops waiting for "
        "context servers.",
        commands=["serve", "generation"],
        bounds=(0.1, 86400),
    )
    lease_seconds: float = option(
        30.0, "How long Prefill keeps a prompt's KV from eviction.", commands=["serve", "context"], bounds=(0.01, 86400)
    )
    max_requests: int = option(
        1024, "The most requests that run or wait; further ones are refused.", bounds=(1, 1 << 20)
    )
    max_request_mib: int = option(64, "The largest request.", bounds=(1, 1024))
    max_open_input_mib: int = option(
        4096,
        "The most adapters, embeddings, features and unfinished HTTP bodies that open calls may bring together.",
        bounds=(1, 1 << 24),
    )
    max_prompt_tokens: int = option(
        1 << 22, "The most prompt tokens of those requests together; further ones are refused.", bounds=(1, 1 << 40)
    )
    max_open_output_mib: int = option(
        4096,
        "The most logits, hidden states and top log-probs that those requests may ask for together.",
        bounds=(1, 1 << 24),
    )
    write_timeout: float = option(
        60.0, "Seconds after which a client that has stopped reading loses its call.", bounds=(0.1, 86400)
    )
    max_connection_age: float | None = option(
        None,
        "Seconds after which a client is asked to connect anew, so that new servers get traffic. Open calls go on.",
        commands=["serve", "generation"],
        bounds=(0.1, 86400),
    )
    drain_seconds: float = option(25.0, "How long open calls may go on after SIGTERM.", bounds=(0, 86400))
    engine_timeout: float = option(
        60.0,
        "Seconds without progress after which an engine with work counts as hung, and the server exits.",
        bounds=(1, 86400),
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Where the model runs; auto takes a GPU if there is one.")
    device_id: tuple[int, ...] = option(
        (),
        "The GPU to use; an error on CPU. Repeat it for each rank, and under `serve` for the context server and then "
        "the generation server. Default: the first ones.",
        bounds=(0, 1023),
    )
    tensor_parallel: int = option(
        1, "How many ranks share the model, each a process with a GPU or a part of the cores.", bounds=(1, 64)
    )
    gpu_weights_fraction: float = option(
        1.0,
        "The share of the layers whose weights stay on the GPU; on CPU it must be 1. The others are copied from the "
        "host in every step.",
        bounds=(0, 1),
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "The type of weights and KV; auto takes the checkpoint's."
    )
    threads: int | None = option(
        None, "CPU threads; `serve` shares them between its servers. Default: the usable cores.", bounds=(1, 1024)
    )
    deterministic: bool = option(
        True,
        "On CUDA, sum in a fixed order, so that results do not depend on batching. Without it, cuBLAS and NCCL are "
        "used where they are faster. CPU results are always exact.",
    )
    cuda_graphs: bool = option(True, "On CUDA, replay steps of up to 4096 tokens from graphs.")
    cuda_graph_count: int | None = option(
        None, "On CUDA, the most sizes of step to keep graphs for. Default: all, about 30.", bounds=(1, 4096)
    )
    overlap: bool = option(True, "On CUDA, plan and launch a step while the one before it runs.")
    kv_cache_max_tokens: int | None = option(
        None,
        "The most tokens that a server's KV pool holds, rounded up to whole pages, if memory allows.",
        bounds=(1, 1 << 30),
    )
    kv_cache_memory_fraction: float | None = option(
        None,
        "The most free memory that the KV pool takes. Default: 0.9 on CUDA. On CPU 0.5, and unless a size is given, "
        "no more than 4 GiB or one whole context, whichever is larger.",
        bounds=(0.001, 0.99),
    )
    kv_cache_reuse: bool = option(True, "Keep the KV of ended requests, for prompts that begin alike.")
    kv_cache_partial_reuse: bool = option(True, "Reuse the beginning of a page too, by copying it.")
    kv_host_cache_mib: int = option(
        0, "Host memory to which cached pages move when the pool evicts them.", bounds=(0, 1 << 24)
    )
    kv_offload_min_priority: int = option(
        30, "Evicted pages of a lower retention priority are dropped, not moved to the host.", bounds=(0, 100)
    )
    attention_window: tuple[int, ...] = option(
        (),
        "The most tokens that a layer attends to. Repeat it for a pattern, which is cycled over the layers. "
        "It changes the output. Default: the model's.",
        bounds=(1, 1 << 24),
    )
    sink_tokens: int = option(
        0, "Up to 256 leading tokens that layers with a window attend to beside it.", bounds=(0, 256)
    )
    tokens_per_page: Literal[32, 64, 128, 256] = option(64, "The size of a KV page.")
    max_seq_len: int | None = option(
        None, "The most tokens of prompt and output together. Default: what model and pool allow.", bounds=(2, 1 << 24)
    )
    max_batch_size: int | None = option(
        None, "The most sequences that run at once. Default: 64 on CPU, 256 on CUDA.", bounds=(1, 4096)
    )
    max_num_tokens: int | None = option(
        None,
        "The most tokens in a step; longer prompts are cut into chunks. Default: 256 on CPU, 4096 on CUDA; "
        "8192 with `--chunking off`.",
        bounds=(1, 65536),
    )
    scheduler: Literal["max-utilization", "guaranteed-no-evict", "static-batch"] = option(
        "max-utilization", "When a request is admitted, and whether it can be preempted."
    )
    chunking: Literal["first-come", "equal-progress", "off"] = option(
        "first-come", "How prompts share a step's tokens. With `off`, one beyond --max-num-tokens is refused."
    )
    priority_seconds: float = option(
        60.0, "A request of priority 1 is ranked as if it had come this much earlier than one of 0.", bounds=(0, 86400)
    )
    max_beam_width: int = option(16, "The most beams that a request may search with.", bounds=(1, 128))
    speculation: bool = option(
        True,
        "Guess tokens where that pays: with --drafter if given, or else from repeats in prompt and output. "
        "--drafter and --lookahead-config need it.",
    )
    drafter: str | None = option(
        None,
        "A smaller model with the same tokenizer, an EAGLE-3 head or a ReDrafter head: a Hub name or a folder. Context "
        "and generation servers need the same one.",
        value_name="NAME",
    )
    draft_depth: int = option(5, "The most tokens that the drafter guesses in a row, up to 32.", bounds=(1, 32))
    max_draft_tokens: int = option(
        64, "The most guesses that a step checks for one sequence, up to 128.", bounds=(1, 128)
    )
    lookahead_config: str | None = option(
        None,
        "A LookaheadConfig for requests without one; `{}` has the default sizes. Not with --drafter.",
        commands=["serve", "generation"],
        value_name="JSON",
    )
    eagle_config: str | None = option(
        None, "An EagleConfig for requests without one.", commands=["serve", "generation"], value_name="JSON"
    )
    lora: tuple[str, ...] = option(
        (),
        "A PEFT folder with a LoRA adapter, and the name by which requests choose it; repeat it for more. Context and "
        "generation servers need the same ones.",
        value_name="NAME=FOLDER",
    )
    max_lora_rank: int = option(64, "The highest rank that an adapter may have.", bounds=(1, 1024))
    lora_device_cache_mib: int = option(
        1024,
        "Device memory for the adapters of running requests and of recent ones; 0 allows no adapter.",
        bounds=(0, 1 << 20),
    )
    lora_host_cache_mib: int = option(
        1024, "Host memory for adapters that requests have sent under a task_id; 0 allows none.", bounds=(0, 1 << 24)
    )
    prompt_table_offloading: bool = option(
        True, "Keep requests' embedding tables on the host, and bring the device only the rows of each step."
    )
    normalize_log_probs: bool = option(
        False, "Report log-probs after penalties, temperature and filters, unless a request says otherwise."
    )
    gather_generation_logits: bool = option(False, "Allow requests to ask for the logits of their output.")
    max_output_mib: int = option(
        128, "The most logits, hidden states and top log-probs that one request may ask for.", bounds=(1, 1900)
    )
    token_gap_ms: float = option(
        75.0,
        "On CPU, prompts get all the time that leaves running streams a token this often. Lower it for faster "
        "streams under load, or raise it for earlier first tokens.",
        bounds=(1, 60000),
    )
    cache_dir: str | None = option(
        None,
        "Where compiled kernels and prepared models are kept. Default: `splitserve` in the user's cache folder.",
        value_name="FOLDER",
    )
    random_weights: bool = option(False, "Make up the weights instead of reading them, to measure a model's shape.")
    debug_folder: str | None = option(
        None,
        "Write each step's tensors here. They hold users' prompts, it is slow, and no drafts are checked.",
        value_name="FOLDER",
    )
    debug_tensor: tuple[DebugTensor, ...] = option((), "Write only these; repeat it for several.", value_name="NAME")
    debug_steps: int = option(100, "How many of the latest steps' files are kept.", bounds=(1, 1 << 30))
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "The least severe messages to log.")
    log_format: Literal["text", "json"] = option("text", "The form of each line of the log.")

    @property
    def cache_folder(self) -> Path:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        return (Path(self.cache_dir) if self.cache_dir else user_cache / "splitserve").expanduser()
