"""Incremental text against decoding everything at once."""

from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from common.serving.text import Detokenizer, StopStrings
from common.serving.tokenizer import Tokenizer
from tests.support.checkpoints import byte_level_tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=300)
texts = st.text(" the dog.é€日本🙂\n", max_size=30)


def sentence_piece_style():
    """As Llama 2's: a word's space is part of it but dropped at the start, and unknown characters become bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁thedog.") + ["▁t", "he", "▁the"]
    model = models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, [("▁", "t"), ("h", "e"), ("▁t", "he")], byte_fallback=True
    )
    tables = tokenizers.Tokenizer(model)
    tables.normalizer = normalizers.Replace(" ", "▁")
    tables.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tables


def loaded(tables, folder):
    tables.save(str(folder / "tokenizer.json"))
    return Tokenizer(SimpleNamespace(tokenizer_file=str(folder / "tokenizer.json")))


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return loaded(byte_level_tokenizer().backend_tokenizer, tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    return loaded(sentence_piece_style(), tmp_path_factory.mktemp("pieces"))


def pieces_of(tokenizer, prompt, output):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, output), detokenizer.rest()]


@seeded
@given(prompt=texts, output=texts)
def test_valid_text_comes_in_whole_characters(byte_level, sentence_piece, prompt, output):
    for tokenizer in byte_level, sentence_piece:
        pieces = pieces_of(tokenizer, tokenizer.encode_prompt(prompt + "."), tokenizer.encode_prompt(output))
        assert ("".join(pieces), pieces[-1]) == (output, "")


@seeded
@given(
    prompt=st.lists(st.integers(0, 332), min_size=1, max_size=6),
    output=st.lists(st.integers(0, 332) | st.integers(100, 187), max_size=120),
)
def test_any_tokens_join_to_their_decoded_text(byte_level, prompt, output):
    assert "".join(pieces_of(byte_level, prompt, output)) == byte_level.decode(output)


def test_each_token_has_its_bytes(byte_level, sentence_piece):
    text = "the dog the\t€ 日本 \x7f\xa0\xad🙂"
    for tokenizer in byte_level, sentence_piece:
        assert b"".join(map(tokenizer.bytes_of, tokenizer.encode_prompt(text))) == text.encode()
        assert tokenizer.bytes_of(9999) is None


def test_an_endless_run_of_invalid_bytes_is_not_held_back(byte_level):
    output = byte_level.encode_prompt("😀")[:1] * 500 + byte_level.encode_prompt("😀")
    pieces = pieces_of(byte_level, [5], output)
    assert "".join(pieces) == "\ufffd" * 500 + "😀"
    assert max(map(len, pieces)) <= 32


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_a_stop_string_never_leaks_and_is_never_missed(pieces, stops):
    finder, sent, text = StopStrings(stops), "", "".join(pieces)
    for piece in pieces:
        if finder.matched is None:
            sent += finder.add(piece)
    endings = [(end, -len(stop)) for stop in stops for end in range(len(text) + 1) if text[:end].endswith(stop)]
    assert sent + finder.rest() == (text[: sum(min(endings))] if endings else text)
    assert (finder.matched is not None) == bool(endings)


@pytest.mark.parametrize(
    ("stop", "expected_text", "expected_token_count"),
    [
        ("<x>", "ab", 3),
        ("b<x>", "a", 3),
        ("<x>c", "ab", 4),
        ("b<x>c<y>d", "a", 6),
        ("c<y", "abcd", None),  # a part of a special token is not text
        ("x", "abcd", None),
        ("<x>d", "abcd", None),
        ("bc", "a", 4),  # the output text has no special tokens
    ],
)
def test_stop_strings_match_special_tokens(stop, expected_text, expected_token_count):
    finder, text, token_count = StopStrings([stop]), "", None
    for index, token in enumerate(["a", "b", "<x>", "c", "<y>", "d"]):
        text += finder.add("", token) if token.startswith("<") else finder.add(token)
        if finder.matched:
            token_count = index + 1
            break
    assert (text + finder.rest(), token_count) == (expected_text, expected_token_count)
