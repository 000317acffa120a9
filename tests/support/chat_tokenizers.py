"""Small tokenizers of each type that chat models use."""

import string

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.checkpoints import byte_level_tokenizer

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<|im_start|>", "<|im_end|>", "<|user|>", "<|system|>"]
TURN_DELIMITER = "<Turn>"  # added but not special, as DeepSeek-R1's delimiters are
ORDINARY_ADDED_TOKENS = ["<think>", "</think>"]
_PIECES = ["▁Hello", "▁H", "el", "lo", "ello", "▁", *string.ascii_letters, *string.punctuation, "\n"]


def create_tokenizer(kind, chat_template=None):
    if kind == "byte level":
        backend = byte_level_tokenizer().backend_tokenizer
    else:
        pieces = [*SPECIAL_TOKENS, *_PIECES, *(f"<0x{byte:02X}>" for byte in range(256))]
        if kind == "unigram":  # its model produces a special token from text, without the added vocabulary
            model = models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True)
        else:
            merges = [("▁", "H"), ("e", "l"), ("l", "o"), ("el", "lo"), ("▁H", "ello")]
            vocabulary = {piece: index for index, piece in enumerate(pieces)}
            model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
        backend = Tokenizer(model)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    is_normalized = kind == "normalizing"
    if is_normalized:
        backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    backend.add_special_tokens(
        [AddedToken(token, normalized=is_normalized, rstrip=token == "<|user|>") for token in SPECIAL_TOKENS]
    )
    backend.add_tokens([TURN_DELIMITER, *ORDINARY_ADDED_TOKENS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )
