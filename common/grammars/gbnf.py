"""Reads GBNF, llama.cpp's notation for grammars. llguidance's own reader changes what some grammars mean."""

import re
from dataclasses import dataclass
from typing import Literal, NoReturn

Ranges = list[tuple[int, int]]  # of code points, in order, each with its end excluded
END_OF_UNICODE = 0x110000

_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#[^\r\n]*)
    | (?P<rule>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)"
    | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | \{\s*(?P<counts>\d{1,9}\s*(?:,\s*\d{0,9})?)\s*\}
    | (?P<sign>[()|*+?.])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(eq=False)
class Node:
    """A `pair` is two children in a row, and a `call` has its rule's body as its child."""

    kind: Literal["empty", "character", "pair", "choice", "repeat", "call"]
    children: list["Node"]
    ranges: Ranges
    counts: tuple[int, int | None] = (1, 1)


@dataclass(frozen=True)
class Grammar:
    nodes: list[Node]  # children first, except those of calls
    root: Node


def read_gbnf(text: str) -> Grammar:
    """Raises ValueError."""
    return _Reader(text).grammar()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at, self._end = text, 0, 0
        self._nodes: list[Node] = []
        self._calls: list[tuple[Node, str, int]] = []
        self._advance()

    def grammar(self) -> Grammar:
        rules: dict[str, Node] = {}
        while self._kind != "end":
            if self._kind != "rule":
                self._refuse(f"unexpected {self._value[:20]!r}")
            if (name := self._value) in rules:
                self._refuse(f"the rule {name} is defined twice")
            self._advance()
            rules[name] = self._choice()
        for call, name, at in self._calls:
            if name not in rules:
                self._at = at
                self._refuse(f"there is no rule {name}")
            call.children.append(rules[name])
        if "root" not in rules:
            raise ValueError("there is no rule root")
        return Grammar(self._nodes, rules["root"])

    def _advance(self) -> None:
        self._kind = "skip"
        while self._kind == "skip":
            self._at = self._end
            if self._at == len(self._text):
                self._kind, self._value = "end", "the end"
            elif token := _TOKEN.match(self._text, self._at):
                self._kind, self._value, self._end = token.lastgroup or "", token[token.lastgroup or 0], token.end()
            else:
                self._refuse(f"cannot read {self._text[self._at : self._at + 20]!r}")

    def _refuse(self, cause: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        raise ValueError(f"line {line}: {cause}")

    def _takes(self, sign: str) -> bool:
        if found := (self._kind, self._value) == ("sign", sign):
            self._advance()
        return found

    def _add(self, node: Node) -> Node:
        self._nodes.append(node)
        return node

    def _choice(self) -> Node:
        options = [self._sequence()]
        while self._takes("|"):
            options.append(self._sequence())
        return self._add(Node("choice", options, [])) if len(options) > 1 else options[0]

    def _sequence(self) -> Node:
        whole = None
        while item := self._item():
            while self._kind == "counts" or (self._kind == "sign" and self._value in _COUNTS):
                item = self._repeated(item)
            whole = self._add(Node("pair", [whole, item], [])) if whole else item
        return whole or self._add(Node("empty", [], []))

    def _repeated(self, item: Node) -> Node:
        if self._kind == "counts":
            bounds = self._value.split(",")
            counts = int(bounds[0]), int(bounds[-1]) if bounds[-1].strip() else None
        else:
            counts = _COUNTS[self._value]
        if counts[1] is not None and counts[1] < counts[0]:
            self._refuse(f"{{{self._value}}} counts down")
        self._advance()
        return self._add(Node("empty", [], []) if counts[1] == 0 else Node("repeat", [item], [], counts))

    def _item(self) -> Node | None:
        if self._takes("("):
            item = self._choice()
            if not self._takes(")"):
                self._refuse("a ( is not closed")
            return item
        if self._takes("."):
            return self._add(Node("character", [], [(0, END_OF_UNICODE)]))
        if self._kind == "name":
            item = self._add(Node("call", [], []))
            self._calls.append((item, self._value, self._at))
        elif self._kind == "text":
            item = self._literal([self._code(spelling) for spelling in _CHARACTER.findall(self._value)])
        elif self._kind == "set":
            item = self._add(Node("character", [], self._set(self._value)))
        else:
            return None
        self._advance()
        return item

    def _literal(self, codes: list[int]) -> Node:
        if len(codes) > 1:
            half = len(codes) // 2
            return self._add(Node("pair", [self._literal(codes[:half]), self._literal(codes[half:])], []))
        return self._add(Node("character" if codes else "empty", [], [(code, code + 1) for code in codes]))

    def _code(self, spelling: str) -> int:
        if len(spelling) == 2 and spelling[1].isalnum() and spelling[1] not in _ESCAPES:
            self._refuse(f"{spelling} is not an escape")
        code = int(spelling[2:], 16) if len(spelling) > 2 else ord(_ESCAPES.get(spelling[1:], spelling[-1]))
        if code >= END_OF_UNICODE or 0xD800 <= code < 0xE000:
            self._refuse(f"{spelling} is not a character")
        return code

    def _set(self, text: str) -> Ranges:
        spellings, ranges = _CHARACTER.findall(text.removeprefix("^"))[::-1], []
        while spellings:
            low = high = self._code(spellings.pop())
            if len(spellings) > 1 and spellings[-1] == "-":
                spellings.pop()
                high = self._code(spellings.pop())
            if high < low:
                self._refuse(f"a range of [{text[:20]}] runs backwards")
            ranges.append((low, high + 1))
        ranges.sort()
        if text.startswith("^"):
            gaps, start = [], 0
            for low, stop in *ranges, (END_OF_UNICODE, END_OF_UNICODE):
                if start < low:
                    gaps.append((start, low))
                start = max(start, stop)
            ranges = gaps
        if not ranges:
            self._refuse(f"[{text[:20]}] has no character")
        return ranges
