"""What the load generator sends: prose of given lengths, or the prompts of a file."""

import itertools
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import msgspec

from splitserve.bench import BenchError

Tokenize = Callable[[str], Awaitable[list[int]]]

MAX_LINE_CHARACTERS = 16 << 20
_SPARE_TOKENS = 512  # so that prompts of the longest length, too, can start at many places
_WORDS_AT_ONCE = 60  # few enough for a server with a short sequence limit

_Int32 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


@dataclass(frozen=True)
class Prompt:
    content: str | list[int]
    max_tokens: int


class _Line(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)] | Annotated[list[_Int32], msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)] | None = None


def read_prompts(file: Path, max_tokens: int) -> list[Prompt]:
    """JSON Lines. Other keys than `prompt` and `max_tokens` are left alone, as data sets have many."""
    prompts = []
    try:
        with file.open(encoding="utf-8-sig") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise BenchError(f"{file}, line {number}: it is longer than {MAX_LINE_CHARACTERS} characters")
                if line.strip():
                    entry = msgspec.json.decode(line, type=_Line)
                    prompts.append(Prompt(entry.prompt, entry.max_tokens or max_tokens))
    except (msgspec.DecodeError, RecursionError) as error:
        raise BenchError(f"{file}, line {number}: {error}") from None
    except UnicodeDecodeError:
        raise BenchError(f"{file} is not UTF-8 text") from None
    except OSError as error:
        raise BenchError(f"cannot read {file}: {error.strerror}") from None
    if not prompts:
        raise BenchError(f"{file} has no prompts")
    return prompts


class Prose:
    """The tokens of Python's language reference, which every Python has with it."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._distinct = tokens, sorted(set(tokens))

    @staticmethod
    async def tokenized(tokenize: Tokenize, longest: int) -> "Prose":
        words = itertools.cycle(" ".join([topics["execmodel"], topics["objects"], topics["types"]]).split())
        tokens: list[int] = []
        while len(tokens) < longest + _SPARE_TOKENS:
            tokens += await tokenize(" " + " ".join(itertools.islice(words, _WORDS_AT_ONCE)))
        return Prose(tokens)

    def prompts(self, lengths: Sequence[int], max_tokens: int) -> Iterator[Prompt]:
        """Lengths take turns. The first token and the place are unseeded, so no run is answered from a cache."""
        for length in itertools.cycle(lengths):
            start = random.randrange(len(self._tokens) - length)
            yield Prompt([random.choice(self._distinct), *self._tokens[start : start + length - 1]], max_tokens)


def local_tokenizer(name: str) -> Tokenize:
    from tokenizers import Tokenizer

    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / "tokenizer.json").exists():
        raise BenchError(f"{folder} has no tokenizer.json")
    try:
        tables = (
            Tokenizer.from_file(str(folder / "tokenizer.json")) if folder.is_dir() else Tokenizer.from_pretrained(name)
        )
    except Exception as error:  # the library raises nothing narrower
        raise BenchError(f"cannot load the tokenizer of {name!r}: {str(error).splitlines()[0]}") from None

    async def tokenize(text: str) -> list[int]:
        return list(tables.encode(text, add_special_tokens=False).ids)

    return tokenize
