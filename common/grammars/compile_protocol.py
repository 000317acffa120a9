"""Messages and limits that the front end shares with `compile_server`. Importing this does not load llguidance."""

import msgspec

MAX_MEMORY_BYTES = 2 << 30
STACK_BYTES = 1 << 20  # smaller than the stack of any engine thread


class GuideSpec(msgspec.Struct, frozen=True):
    kind: str  # the name of a field of GuidedDecodingParams
    text: str
    best_effort: bool


class CompileRequest(msgspec.Struct):
    guide: GuideSpec
    cpu_seconds: float


class CompileResult(msgspec.Struct):
    grammar: str = ""
    warnings: list[str] = []
    error: str = ""


def encode_line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"
