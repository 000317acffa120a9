"""Which part of a model each rank of a tensor-parallel server holds: some heads, and some of each MLP and the head."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from common.errors import StartupError
from common.models.card import Architecture, Head
from common.models.parameters import Parameter, parameters


class Shard(NamedTuple):
    rank: int = 0
    size: int = 1

    def of(self, model: Architecture) -> Architecture:
        """Where there are fewer KV heads than ranks, neighbouring ranks have the same one."""
        return replace(
            model,
            num_heads=model.num_heads // self.size,
            num_kv_heads=max(1, model.num_kv_heads // self.size),
            mlp_size=model.mlp_size // self.size,
            encoder=model.encoder and self.of(model.encoder),
        )

    def span(self, total: int, own: int) -> slice:
        """The `own` of `total` things that it has."""
        first = self.rank * -(-total // own) // self.size * own
        return slice(first, first + own)

    def vocabulary(self, model: Architecture) -> int:
        """The last rank's may end in padding."""
        return -(-model.vocab_size // self.size)


WHOLE = Shard()


def check_degree(model: Architecture, size: int) -> None:
    def fits(degree: int) -> bool:
        return all(
            one.num_heads % degree == one.mlp_size % degree == 0
            and (one.num_kv_heads % degree == 0 or degree % one.num_kv_heads == 0)
            for one in filter(None, (model, model.encoder))
        )

    if not fits(size):
        raise StartupError(
            f"--tensor-parallel {size} does not divide the model's {model.num_heads} heads, {model.num_kv_heads} KV "
            f"heads and MLP of {model.mlp_size}; these do: {list(filter(fits, range(1, model.num_heads + 1)))}"
        )


class Cut(NamedTuple):
    """A shard's part of a parameter."""

    whole: Parameter
    own: Parameter
    shard: Shard

    @property
    def columns(self) -> slice:
        return self.shard.span(self.whole.shape[1], self.own.shape[1])

    def rows(self) -> Iterator[tuple[str, int, slice]]:
        """For each section: its source, the row of the whole at which that source begins, and our rows of it."""
        first, sections = 0, self.whole.sections
        for (source, shape), own in zip(self.whole.sources.items(), self.own.sources.values(), strict=True):
            span = self.shard.span(each := shape[0] // sections, own[0] // sections)
            yield from ((source, first, slice(at + span.start, at + span.stop)) for at in range(0, shape[0], each))
            first += shape[0]


def cuts(model: Architecture, head: Head | None = None, shard: Shard = WHOLE) -> Iterator[Cut]:
    """The leader alone embeds, and adds the bias of a product that the ranks sum up."""
    is_summed = False
    for whole, own in zip(parameters(model, head), parameters(shard.of(model), head), strict=True):
        is_leaders = whole.name == "embedding" or (is_summed and whole.kind == "bias")
        if shard.size > 1 and whole.name == ("embedding" if model.tied_embeddings else "head"):
            shapes = whole.shape, (shard.vocabulary(model), model.hidden_size)
            full, part = (Parameter("head", "matrix", dict.fromkeys(whole.sources, shape)) for shape in shapes)
            yield Cut(full, part, shard)
        if not (shard.rank and is_leaders) and not (shard.size > 1 and whole.name == "head"):
            yield Cut(whole, own, shard)
        is_summed = whole.kind == "matrix" and whole.shape[1] != own.shape[1]
