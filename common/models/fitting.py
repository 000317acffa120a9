"""Checks that a drafter suits its model, and settles what depends on both."""

from msgspec.structs import replace
from tokenizers import Tokenizer

from common.errors import StartupError
from common.models.card import ModelCard

_MOST_PADDING = 0.01  # by which the vocabularies of models with one tokenizer differ


def fitted(drafter: ModelCard, card: ModelCard) -> ModelCard:
    """A drafter attends to all tokens, whatever windows it has: at worst it guesses less well."""
    own, model, head = drafter.architecture, card.architecture, drafter.head
    if own.encoder:
        raise StartupError("it has an encoder")
    if own.learned_positions and own.max_positions < model.max_positions:
        raise StartupError(f"it has fewer positions than the model's {model.max_positions}")
    if abs(own.vocab_size - model.vocab_size) > (0 if head else _MOST_PADDING * model.vocab_size):
        raise StartupError(f"its vocabulary has {own.vocab_size} tokens, and the model's {model.vocab_size}")
    if drafter.tokenizer_file and card.tokenizer_file:
        theirs, ours = (Tokenizer.from_file(file).get_vocab() for file in (drafter.tokenizer_file, card.tokenizer_file))
        if (others := len(ours.items() - theirs.items())) > _MOST_PADDING * len(ours):
            raise StartupError(f"it has another tokenizer: {others} of the model's {len(ours)} tokens differ there")
    if head:
        if own.hidden_size != model.hidden_size or own.hidden_size % 2:
            sizes = f"its hidden size is {own.hidden_size}, and the model's {model.hidden_size}"
            raise StartupError(f"{sizes}; they must be equal and even")
        layers = model.num_layers
        taps = [layers] if head.kind == "redrafter" else head.taps or sorted([2, layers // 2, layers - 3])
        if head.kind == "eagle3" and not 0 <= min(taps) <= max(taps) < layers:
            raise StartupError(f"it reads the inputs of layers {taps}; the model has {layers} layers")
        # It runs on the model's own batch, whose positions may then lie behind the sequence limit.
        head, own = replace(head, taps=taps), replace(own, mrope_sections=model.mrope_sections)
    own = replace(own, vocab_size=model.vocab_size, windows=[None] * own.num_layers)
    return replace(drafter, architecture=own, dtype=card.dtype, head=head)
