"""What a request, or its server, asks of speculation."""

import msgspec

MAX_DRAFT_TOKENS = 128  # of one sequence in one step
MAX_CHILDREN = 16  # of one token in a drafter's tree


class External(msgspec.Struct, frozen=True):
    """A client's guess at the beginning of the output."""

    tokens: list[int]
    logits: bytes = b""  # float32 [tokens, vocabulary], of what it drew them from. Empty unless the request samples
    threshold: float | None = None


class Lookahead(msgspec.Struct, frozen=True):
    window: int
    ngram: int
    candidates: int

    @property
    def draft_tokens(self) -> int:
        return max(self.ngram - 2, 0) + (self.window - 1 + self.candidates) * (self.ngram - 1)


class Tree(msgspec.Struct, frozen=True):
    """The shape of a drafter's guesses. The default is a chain."""

    choices: list[list[int]] = []  # a static tree: for each token, the ranks that lead to it
    width: int = 1  # otherwise: how many tokens go on at each depth, and how many children each of those gets
    typical_threshold: float | None = None


class Speculation(msgspec.Struct, frozen=True):
    external: External | None = None
    lookahead: Lookahead | None = None
    tree: Tree | None = None
    insists: bool = False  # the request itself has asked for the lookahead or tree, so it is checked whatever it costs

    @property
    def overrules_draws(self) -> bool:
        """Whether a draft may be taken where the seed would have drawn another token."""
        is_typical = self.tree and self.tree.typical_threshold is not None
        return bool(is_typical or (self.external and self.external.logits))
