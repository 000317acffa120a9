"""Tiny random checkpoints with a tokenizer of their own, so that tests need no download."""

import contextlib

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from common.errors import StartupError
from common.models.describe import describe
from common.options import Options

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 333
END_ID = 0
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = "the quick brown fox jumps over the lazy dog, and then the other dogs wander off; café €5 日本語 naïve 🙂"


def byte_level_tokenizer(corpus=_CORPUS):
    """Most of its tokens are single bytes, so random output is full of broken and many-token characters."""
    tables = Tokenizer(models.BPE())
    tables.pre_tokenizer, tables.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    tables.train_from_iterator([corpus], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tables, eos_token="<end>", chat_template=CHAT_TEMPLATE)


def make_checkpoint(
    folder, family="llama", *, seed=0, shard_size="1GB", tokenizer=byte_level_tokenizer, generation=None, **settings
):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "bos_token_id": None,
        "eos_token_id": END_ID,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape | settings))
    model.generation_config.update(**generation or {})
    return save_random(model, folder, tokenizer, shard_size)


def save_random(model, folder, tokenizer=byte_level_tokenizer, shard_size="1GB"):
    for name, parameter in model.named_parameters():  # the default has biases of 0, gains of 1 and flat attention
        parameter.data.normal_(1 if "norm" in name else 0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        tokenizer().save_pretrained(folder)
    with contextlib.suppress(StartupError):  # a server would take seconds to import transformers for this
        describe(Options(model=str(folder)))
    return str(folder)


def assert_greedy(result, log_probs, tolerance=3e-4):
    """`log_probs` are an oracle's, for the result's own tokens."""
    beam = result.beams[0]
    assert beam.output_token_ids == log_probs.argmax(-1).tolist()
    torch.testing.assert_close(torch.tensor(beam.log_probs), log_probs.max(-1).values, atol=tolerance, rtol=0)


def oracle_log_probs(model, prompt, output, dtype=torch.float32):
    """[output tokens, vocabulary], from transformers."""
    if isinstance(model, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *output[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(-1)
