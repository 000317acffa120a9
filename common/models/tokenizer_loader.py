"""Converts a checkpoint's tokenizer, in any of its formats, to the one that the `tokenizers` library reads."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from common.errors import StartupError

_SENTENCEPIECE_FILES = "tokenizer.model", "spiece.model"


@dataclass(frozen=True)
class LoadedTokenizer:
    """The defaults describe a checkpoint without a tokenizer."""

    serialized: str | None = None  # as transformers configures it, which may differ from the tokenizer.json on disk
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    end_id: int | None = None


def load_tokenizer(model_directory: Path) -> LoadedTokenizer:
    if not (model_directory / "tokenizer.json").exists():
        sentencepiece_files = list(filter(Path.exists, (model_directory / name for name in _SENTENCEPIECE_FILES)))
        if sentencepiece_files:
            _check_sentencepiece_file(sentencepiece_files[0])
        elif not (model_directory / "vocab.json").exists():
            return LoadedTokenizer()
    tokenizer: Any = AutoTokenizer.from_pretrained(model_directory)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return LoadedTokenizer(
        serialized=tokenizer.backend_tokenizer.to_str(),
        chat_template=tokenizer.get_chat_template() if tokenizer.chat_template else None,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        end_id=tokenizer.eos_token_id,
    )


def _check_sentencepiece_file(file: Path) -> None:
    """transformers takes any file that it cannot parse for a tiktoken vocabulary, and asks for that package."""
    from sentencepiece import SentencePieceProcessor  # other checkpoints load without it

    try:
        SentencePieceProcessor(model_file=str(file))
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(
            f"{file} is not a valid SentencePiece model ({error}); download it again, or add tokenizer.json"
        ) from error
