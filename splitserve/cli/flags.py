"""Derives flags, environment variables and the docs' table from the declarations in common.options."""

import argparse
import dataclasses
import os
import re
from collections.abc import Iterator
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from common.options import ALL_COMMANDS, Options
from splitserve.wire import TOKEN_PATTERN

_SWITCH_WORDS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}
_NEEDS = [
    ("tls_cert", "tls_key"),
    ("tls_key", "tls_cert"),
    ("tls_client_ca", "tls_cert"),
    ("context_ca", "context"),
    ("debug_tensor", "debug_folder"),
    ("debug_steps", "debug_folder"),
    ("kv_host_cache_mib", "kv_cache_reuse"),
    ("kv_offload_min_priority", "kv_host_cache_mib"),
    ("cuda_graph_count", "cuda_graphs"),
    ("context_tls_name", "context_ca"),
    ("drafter", "speculation"),
    ("lookahead_config", "speculation"),
    ("draft_depth", "drafter"),
    ("eagle_config", "drafter"),
    ("lora", "lora_device_cache_mib"),
]
_GUARDS = "token", "tls_cert", "tls_client_ca"


class Flag:
    def __init__(self, field: "dataclasses.Field[Any]") -> None:
        self.field = field
        self.name = "--" + field.name.replace("_", "-")
        self.variable = "SPLITSERVE_" + field.name.upper()
        kind: Any = get_args(field.type)[0] if isinstance(field.type, UnionType) else field.type
        self.repeats = get_origin(kind) is tuple
        kind = get_args(kind)[0] if self.repeats else kind
        self.choices = get_args(kind) if get_origin(kind) is Literal else ()
        self.kind = type(self.choices[0]) if self.choices else kind
        self.value_name = (
            field.metadata["value_name"] or "|".join(map(str, self.choices)) or {int: "N", float: "X"}.get(kind, "TEXT")
        )

    @property
    def help(self) -> str:
        default = ("on" if self.field.default else "off") if self.kind is bool else self.field.default
        return str(self.field.metadata["help"]) + (f" Default: {default}." if default not in (None, "", ()) else "")

    def parse(self, text: str) -> Any:
        try:
            value = _SWITCH_WORDS[text.strip().lower()] if self.kind is bool else self.kind(text)
        except (KeyError, ValueError):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}[self.kind]
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None
        if self.choices and value not in self.choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(map(str, self.choices))}")
        if (bounds := self.field.metadata["bounds"]) and not bounds[0] <= value <= bounds[1]:
            raise argparse.ArgumentTypeError(f"{text} is not between {bounds[0]} and {bounds[1]}")
        if self.value_name == "HOST:PORT" and not (
            re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):\d{1,5}", text) and 0 < int(text.rsplit(":", 1)[1]) < 1 << 16
        ):
            raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
        return value


def flags_of(command: str | None = None) -> Iterator[Flag]:
    return (Flag(field) for field in dataclasses.fields(Options) if command in (None, *field.metadata["commands"]))


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    parser.epilog = "Each option can also be set by a variable, such as SPLITSERVE_HTTP_PORT for --http-port."
    for flag in flags_of(command):
        if flag.kind is bool:
            parser.add_argument(flag.name, action=argparse.BooleanOptionalAction, help=flag.help)
        else:
            action = "append" if flag.repeats else "store"
            parser.add_argument(flag.name, action=action, type=flag.parse, metavar=flag.value_name, help=flag.help)


def read_options(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Options:
    """A flag wins over its variable, and the variable over the default."""
    values: dict[str, Any] = {}
    for flag in flags_of(arguments.command):
        value = getattr(arguments, flag.field.name)
        # Kubernetes sets SPLITSERVE_PORT=tcp://... and the like for Services of these names.
        if value is None and (text := os.environ.get(flag.variable)) and not text.startswith("tcp://"):
            try:
                value = list(map(flag.parse, text.replace(",", " ").split())) if flag.repeats else flag.parse(text)
            except argparse.ArgumentTypeError as error:
                parser.error(f"{flag.variable}: {error}")
        if value is not None:
            values[flag.field.name] = tuple(value) if flag.repeats else value
    options = Options(**values)
    for complaint in _complaints(options, arguments.command):
        parser.error(complaint)
    return options


def _complaints(options: Options, command: str) -> Iterator[str]:
    if not options.model:
        yield "--model is required"
    if command == "generation" and options.local_prefill == "never" and not options.context:
        yield "--local-prefill never needs a --context"
    if command == "generation" and options.kv_transport == "nixl" and not options.context:
        yield "--kv-transport nixl needs a --context"
    if len(options.device_id) > (most := options.tensor_parallel * (1 + (command == "serve"))):
        yield f"--device-id is given {len(options.device_id)} times; each rank takes one GPU, so the limit is {most}"
    if options.lookahead_config and options.drafter:
        yield "--lookahead-config and --drafter are both given; a server has one proposer"
    names = [given.partition("=")[0] for given in options.lora]
    for name, given in zip(names, options.lora, strict=True):
        if not re.fullmatch("[^=]+=.+", given) or names.count(name) > 1:
            yield f"--lora is {given!r}; it must be NAME=FOLDER, with a name of its own"
    for given, needed in _NEEDS:
        if getattr(options, given) != getattr(Options(), given) and not getattr(options, needed):
            relation = "does not go with --no-" if isinstance(getattr(options, needed), bool) else "needs --"
            yield f"--{given} {relation}{needed}".replace("_", "-")
    # A secret that has come out empty must not leave the server open.
    for name in _GUARDS:
        variable = f"SPLITSERVE_{name.upper()}"
        if getattr(options, name) == "" or (not getattr(options, name) and variable in os.environ):
            yield f"--{name.replace('_', '-')} or {variable} is empty; give it a value or leave it out"
    if not all(re.fullmatch(TOKEN_PATTERN, token) for token in options.token):
        yield "--token must be printable ASCII, without spaces or commas"


def markdown_table() -> str:
    lines = ["| Flag | Commands | Meaning |", "|---|---|---|"]
    for flag in flags_of():
        usage = f"--[no-]{flag.name[2:]}" if flag.kind is bool else f"{flag.name} {flag.value_name}".replace("|", "\\|")
        commands = flag.field.metadata["commands"]
        lines.append(f"| `{usage}` | {'all' if commands == ALL_COMMANDS else ', '.join(commands)} | {flag.help} |")
    return "\n".join(lines)
