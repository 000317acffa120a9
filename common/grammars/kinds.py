"""Each kind of guide as a grammar of llguidance."""

import re
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, StructTag, regex_to_lark

from common.grammars.exact_numbers import parse_decimal
from common.grammars.gbnf import read_gbnf
from common.grammars.json_schemas import find_unenforced_constraint, format_refusal, prepare_schemas
from common.grammars.lexemes import to_lark
from common.grammars.schema_tree import encode_json, get_constraints

# Forcing works out all the text that must come next, however long that is, inside a step. It comes last, to win.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# Where any whitespace is allowed, small models write nothing else. A schema's own "x-guidance" can allow it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LARK = re.compile(r"^[ \t]*(%llguidance|start[ \t]*:(?!:))", re.MULTILINE)
# The default for a mask is too low for a large vocabulary where the parser takes each letter. This is about 50 ms.
_LIMITS = LLParserLimits(step_max_items=1_000_000, verbose_errors=False)
# Sets of tokens that llguidance can allow at once, without trying each. Its own serve JSON strings; these, words.
_WORD_SLICES = ["[A-Za-z]{1,16}", "[A-Za-z ]{1,16}", "[a-z]{1,16}", "[a-z ]{1,16}"]
_MAX_WARNINGS = 16


def _sanitize_message(message: str) -> str:
    """Truncates a message that may quote the client's grammar, and replaces its control characters."""
    words = " ".join(message[:300].split())
    return "".join(character if character.isprintable() else "?" for character in words)


class GrammarError(Exception):
    def __str__(self) -> str:
        return _sanitize_message(super().__str__())

    @staticmethod
    def of(matcher: LLMatcher) -> "GrammarError":
        """Without the numbered lines of the grammar that llguidance was given, which the client may never have seen."""
        cause = re.split(r"\n\s*\d+ \|", matcher.get_error())[0].replace("<non-verbose/>", "")
        if constraint := find_unenforced_constraint(cause):
            return GrammarError(format_refusal(constraint))
        cause = re.sub(r"^at \d+\(\d+\): (invalid regex .*?: (?=regex parse error))?", "", cause)
        return GrammarError(cause.replace("NoExtensionBias", "nothing can match it from here on"))


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: str
    schema: dict[str, Any]
    end: str


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True, tag_field="type", tag="structural_tag"):
    structures: list[_Structure]
    triggers: list[str]


def load_vocabulary(tokenizer_json: str | None, end_ids: list[int]) -> LLTokenizer:
    if not tokenizer_json:
        raise GrammarError("the model has no tokenizer")
    try:
        slices = LLTokenizer.general_slices() + _WORD_SLICES
        return LLTokenizer(tokenizer_json, eos_token=end_ids or None, slices=slices)
    except ValueError as error:
        raise GrammarError(f"llguidance cannot use the model's tokenizer: {error}") from error


def compile_guide(kind: str, text: str, vocabulary: LLTokenizer, best_effort: bool) -> tuple[str, list[str]]:
    """Returns a grammar that llguidance has accepted, and a warning for each constraint that it does not enforce."""
    unenforced: list[str] = []
    grammar = grammar_of(kind, text, vocabulary, best_effort, unenforced)
    for message in start_matcher(vocabulary, grammar).get_grammar_warnings():
        if constraint := find_unenforced_constraint(message):
            unenforced.append(constraint)
    warnings = [f"JSON Schema: {_sanitize_message(name)} is not enforced" for name in dict.fromkeys(unenforced)]
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"JSON Schema: {len(warnings) - _MAX_WARNINGS} more constraints are not enforced"]
    return grammar, warnings


def grammar_of(
    kind: str, text: str, vocabulary: LLTokenizer, best_effort: bool = False, unenforced: list[str] | None = None
) -> str:
    """`kind` is the name of a field of GuidedDecodingParams. Dropped constraints are appended to `unenforced`."""
    try:
        match kind:
            case "json":
                rules = f"start: %json {_encode_with_style({'type': 'object'})}"
            case "json_schema":
                schema = _decode_json(text, dict[str, Any] | bool)
                schema = schema if isinstance(schema, dict) else get_constraints(schema)
                rules = f"start: %json {_encode_with_style(schema)}"
            case "regex":
                rules = f"start: /{regex_to_lark(text, 'dws')}/" if text else 'start: ""'
            case "ebnf_grammar":
                text = text.removeprefix("\ufeff")
                rules = text if _LARK.search(text) else to_lark(read_gbnf(text))
            case _:
                rules = _tagged(_decode_json(text, _StructuralTag), vocabulary)
        if "%json" in rules:
            rules = prepare_schemas(rules, best_effort, [] if unenforced is None else unenforced)
    except MemoryError as error:
        raise GrammarError("it is too complex for the memory that a grammar may take") from error
    except RecursionError as error:
        raise GrammarError("it is nested too deeply") from error
    except (ValueError, ArithmeticError, msgspec.MsgspecError) as error:
        raise GrammarError(str(error)) from error
    return rules + _OPTIONS


def _decode_json(text: str, expected_type: Any) -> Any:
    return msgspec.json.Decoder(expected_type, float_hook=parse_decimal).decode(text)


def _encode_with_style(schema: dict[str, Any]) -> str:
    options = msgspec.convert(schema.get("x-guidance", {}), dict[str, Any])
    if not any(name.startswith("whitespace") for name in options):
        options = _JSON_STYLE | options
    return encode_json(schema | {"x-guidance": options})


def _tagged(spec: _StructuralTag, vocabulary: LLTokenizer) -> str:
    if not spec.structures:
        raise GrammarError("structures is empty")
    tags = []
    for index, one in enumerate(spec.structures):
        if not (trigger := next((text for text in spec.triggers if text and one.begin.startswith(text)), None)):
            raise GrammarError(f"structures[{index}].begin starts with none of the triggers")
        tags.append(StructTag(trigger=trigger, begin=one.begin, grammar=_encode_with_style(one.schema), end=one.end))
    spelled = [vocabulary.tokenize_str(tag.trigger, parse_special=True) for tag in tags]
    special = any(len(ids) == 1 and vocabulary.is_special_token(ids[0]) for ids in spelled)
    return StructTag.to_grammar(tags, assume_special=special)


def start_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some faults show only here
    if matcher.is_error():
        raise GrammarError.of(matcher)
    return matcher
