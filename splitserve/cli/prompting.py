"""The commands `generate` and `chat`."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import grpc

from splitserve import Client, make_request
from splitserve.cli import connecting
from splitserve.v1 import FinishReason, Result

_REQUEST_FLAGS = {
    "max_tokens": (int, "The most tokens to generate. Default: until the model ends, or its limit."),
    "temperature": (float, "0 is greedy. Default: the model's generation_config.json, or greedy."),
    "top_k": (int, "Sample among the k likeliest tokens."),
    "top_p": (float, "Sample among the likeliest tokens that reach this probability."),
    "min_p": (float, "Sample among tokens at least this fraction as likely as the best."),
    "seed": (int, "Makes sampling repeatable."),
    "min_tokens": (int, "Don't let the model end before this many tokens."),
    "repetition_penalty": (float, "Above 1, makes tokens of prompt and output less likely."),
    "presence_penalty": (float, "Subtracted from the logit of each token that is in the output."),
    "frequency_penalty": (float, "Likewise, for each time that it is there."),
    "beam_width": (int, "Search with this many beams, and print the best at the end."),
    "regex": (str, "The output must match this regular expression."),
    "json_schema": (str, "The output must be JSON under this schema."),
    "lora": (str, "The name of one of the server's adapters."),
}
_HINTS = {
    grpc.StatusCode.UNAVAILABLE: "\nIs the server running? `splitserve serve` starts one. "
    "If it has TLS, check --tls-ca, --tls-name, --tls-cert and --tls-key.",
    grpc.StatusCode.UNAUTHENTICATED: "\nSet SPLITSERVE_TOKEN to the server's token.",
    grpc.StatusCode.UNIMPLEMENTED: "\n--target must be a generation server, not a context server.",
}
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_commands(commands: Any) -> None:
    generate = commands.add_parser("generate", help="Continue a text.", description="Continue a text.")
    generate.add_argument("prompt", help="The text, or - to read it from standard input.")
    generate.set_defaults(run=_generate)
    chat = commands.add_parser("chat", help="Talk to the model.", description="Talk to the model. Ctrl-D ends.")
    chat.add_argument("question", nargs="?", help="Ask only this, and exit.")
    chat.add_argument("--system", metavar="TEXT", help="A system message.")
    chat.set_defaults(run=_chat)
    for parser in generate, chat:
        connecting.add_flags(
            parser, "HOST:PORT", "The generation server; or several, with commas, which stand in for each other."
        )
        for name, (kind, text) in _REQUEST_FLAGS.items():
            parser.add_argument(
                f"--{name.replace('_', '-')}", type=kind, metavar={int: "N", float: "X", str: "TEXT"}[kind], help=text
            )
        parser.add_argument(
            "--stop", action="append", default=[], metavar="TEXT", help="End at this text; repeat for more."
        )
        parser.add_argument("--stats", action="store_true", help="Show where the time went, on standard error.")


def _generate(arguments: argparse.Namespace) -> None:
    prompt = (
        sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n") if arguments.prompt == "-" else arguments.prompt
    )
    with _connected(arguments) as client:
        _answer(client, prompt, arguments)


def _chat(arguments: argparse.Namespace) -> None:
    turns = [{"role": "system", "content": arguments.system}] if arguments.system else []
    has_failed = False
    with _connected(arguments) as client:
        for question in _questions() if arguments.question is None else [arguments.question]:
            messages = [*turns, {"role": "user", "content": question}]
            try:
                turns = [*messages, {"role": "assistant", "content": _answer(client, messages, arguments)}]
            except grpc.RpcError as error:  # the turn is left out of the history
                print(_format_rpc_error(error, arguments), file=sys.stderr)
                has_failed = True
    is_interactive = arguments.question is None and sys.stdin.isatty()
    if has_failed and not is_interactive:
        sys.exit(1)


def _format_rpc_error(error: grpc.RpcError, arguments: argparse.Namespace) -> str:
    return f"splitserve {arguments.command}: {arguments.target}: {error.code().name}: {error.details()}"


@contextlib.contextmanager
def _connected(arguments: argparse.Namespace) -> Iterator[Client]:
    hints = _HINTS
    try:
        with Client(arguments.target, token=connecting.token(), tls=connecting.tls(arguments)) as client:
            client.model_info()  # fails at once, where a request would wait for a server to come back
            hints = {}
            yield client
    except grpc.RpcError as error:
        sys.exit(_format_rpc_error(error, arguments) + hints.get(error.code(), ""))
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:  # such as a number that its field cannot hold, or bytes that are not text
        sys.exit(f"splitserve {arguments.command}: {error}")


def _questions() -> Iterator[str]:
    while True:
        try:
            if question := input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip():
                yield question
        except EOFError:
            return


def _answer(client: Client, prompt: str | list[dict[str, str]], arguments: argparse.Namespace) -> str:
    pieces = []
    request = make_request(prompt, stop=arguments.stop, **{name: getattr(arguments, name) for name in _REQUEST_FLAGS})
    for result in client.stream(request):
        for warning in result.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        if result.beams[0].HasField("score") and not result.is_final:
            continue  # a beam may still be rewritten
        pieces.append(text := result.beams[0].text)
        print(_TERMINAL_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
    print(flush=True)
    if (
        request.HasField("guided_decoding_params")
        and result.beams[0].finish_reason != FinishReason.FINISH_REASON_END_ID
    ):
        print("warning: the output was cut short, and may not match its grammar", file=sys.stderr)
    if arguments.stats:
        print(_where_the_time_went(result), file=sys.stderr)
    return "".join(pieces)


def _where_the_time_went(result: Result) -> str:
    perf, decoded = result.perf_metrics, round(result.decoding_iter * result.avg_decoded_tokens_per_iter) - 1
    decode_ms = perf.last_token_ms - perf.first_token_ms
    reason = FinishReason.Name(result.beams[0].finish_reason).removeprefix("FINISH_REASON_").lower()
    sources = (
        f"{perf.prompt_tokens_transferred} tokens from a context server ({perf.kv_cache_size / 1e6:.1f} MB of KV), "
        f"{perf.prompt_tokens_reused} cached, {perf.prompt_tokens_computed} computed by the generation server"
    )
    rate = f", {decoded / decode_ms * 1000:.0f} a second" if decoded else ""
    drafts = perf.speculative_decoding
    right, checked = drafts.total_accepted_draft_tokens, drafts.total_draft_tokens
    guessed = f" ({right} of {checked} guesses right)" if checked else ""
    return (
        f"\nqueue   {perf.first_scheduled_ms:7.1f} ms"
        f"\nprefill {perf.first_token_ms - perf.first_scheduled_ms:7.1f} ms  {sources}"
        f"\ndecode  {decode_ms:7.1f} ms  {decoded} tokens{guessed}{rate}; ended by {reason}"
    )
