"""Drafters for a tiny model, in their published formats: in plain PyTorch, trained on the model's greedy outputs."""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy, silu
from transformers.models.llama import modeling_llama as llama

from tests.support.checkpoints import VOCABULARY, make_checkpoint

HIDDEN = 72
KNOWN = [token for token in range(VOCABULARY) if token % 17]  # to the EAGLE-3 head


def make_target(folder):
    """Quieter layers than other tiny models have, so that there is something to learn within seconds."""
    model = transformers.AutoModelForCausalLM.from_pretrained(make_checkpoint(folder, num_hidden_layers=6))
    for name, parameter in model.named_parameters():
        parameter.data *= 0.004 if "o_proj" in name or "down_proj" in name else 1
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def make_draft_model(target, folder):
    """The target's first two layers, with a smaller vocabulary."""
    model = transformers.AutoModelForCausalLM.from_pretrained(target.name_or_path, num_hidden_layers=2)
    model.resize_token_embeddings(VOCABULARY - 2)
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def hidden_states(target, ids):
    return target(torch.as_tensor(ids), output_hidden_states=True).hidden_states


class Eagle(nn.Module):
    def __init__(self, target, normed_residual=False):
        super().__init__()
        shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 24, "num_hidden_layers": 1}
        self.config = transformers.LlamaConfig(
            vocab_size=VOCABULARY, hidden_size=HIDDEN, intermediate_size=96, **shape, attn_implementation="sdpa"
        )
        self._embed, self._normed_residual = [target.get_input_embeddings()], normed_residual
        self.midlayer = llama.LlamaDecoderLayer(self.config, 0)
        self.midlayer.hidden_norm, self.norm = llama.LlamaRMSNorm(HIDDEN), llama.LlamaRMSNorm(HIDDEN)
        for name, outputs in ("q_proj", 48), ("k_proj", 24), ("v_proj", 24):
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * HIDDEN, outputs, bias=False))
        self.fc, self.lm_head = nn.Linear(3 * HIDDEN, HIDDEN, bias=False), nn.Linear(HIDDEN, len(KNOWN), bias=False)
        self.register_buffer("d2t", torch.tensor(KNOWN) - torch.arange(len(KNOWN)))
        self.register_buffer("t2d", torch.isin(torch.arange(VOCABULARY), torch.tensor(KNOWN)))
        self._rotary = llama.LlamaRotaryEmbedding(self.config)

    def settings(self):
        return self.config.to_dict() | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(KNOWN)}

    def fused(self, states):
        return self.fc(torch.cat([states[2], states[3], states[3]], -1))  # layers 2, 6 // 2 and 6 - 3

    def forward(self, hidden, following):
        layer = self.midlayer
        normed, angles = layer.hidden_norm(hidden), self._rotary(hidden, torch.arange(hidden.shape[1])[None])
        joined = torch.cat([layer.input_layernorm(self._embed[0](following)), normed], -1)
        hidden = (normed if self._normed_residual else hidden) + layer.self_attn(joined, angles, None)[0]
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        logits = torch.full((*following.shape, VOCABULARY), -30.0)
        return hidden, logits.index_copy(2, torch.tensor(KNOWN), self.lm_head(self.norm(hidden)))

    def unroll(self, states, ids):
        """Logits for the tokens 2 and 3 after each position."""
        hidden, first = self(self.fused(states)[:, :-1], ids[:, 1:])
        return first, self(hidden[:, :-1], ids[:, 2:])[1]

    def logits_after(self, states, ids, path):
        hidden = self.fused(states)
        for depth in range(len(path) + 1):
            made, logits = self(hidden, torch.tensor([ids[1:] + path[:depth]]))
            hidden = torch.cat([hidden, made[:, -1:]], 1)
        return logits[0, -1]


class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.linear = nn.Linear(size, size)

    def forward(self, x):
        return x + silu(self.linear(x))


class Recurrent(nn.Module):
    def __init__(self, target, exit_size=100):
        super().__init__()
        self._embed, self._exit_size = [target.get_input_embeddings()], exit_size
        self.input_proj = nn.Identity() if exit_size == 2 * HIDDEN else nn.Linear(2 * HIDDEN, exit_size)
        self.lm_head = nn.Sequential(Block(exit_size), Block(exit_size), nn.Linear(exit_size, VOCABULARY, bias=False))
        self.rnn_u, self.rnn_w = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, HIDDEN, bias=False)

    def settings(self):
        sizes = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "exit_dim": self._exit_size, "num_draft_layers": 2}
        return {"model_type": "recurrent_drafting_drafter", "architectures": ["Drafter"], "rnn": True} | sizes

    def forward(self, context, state, token):
        state = silu(self.rnn_w(self._embed[0](token)) + self.rnn_u(state))
        return state, self.lm_head(self.input_proj(torch.cat([context, state], -1)))

    def unroll(self, states, ids):
        context = states[-1][:, :-1]
        state, first = self(context, torch.zeros_like(context), ids[:, 1:])
        return first, self(context[:, :-1], state[:, :-1], ids[:, 2:])[1]

    def logits_after(self, states, ids, path):
        state = torch.zeros(HIDDEN)
        for token in ids[-1], *path:
            state, logits = self(states[-1][0, -1], state, torch.tensor(token))
        return logits


def train(head, target, steps=150):
    ids = torch.randint(1, VOCABULARY, (512, 6))
    ids = target.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False, eos_token_id=None
    )
    output = target(ids, output_hidden_states=True)
    best, optimizer = output.logits.argmax(-1), torch.optim.Adam(head.parameters(), 1e-2)
    for _ in range(steps):
        batch = torch.randint(len(ids), (24,))
        unrolled = head.unroll([state[batch] for state in output.hidden_states], ids[batch])
        loss = sum(cross_entropy(logits.mT, best[batch, depth:]) for depth, logits in enumerate(unrolled, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return head.requires_grad_(False)


def save(folder, settings, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)
