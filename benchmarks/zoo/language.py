"""Encoders, and both phases of a decoder."""

import functools

import torch
from torch import nn
from torch.nn import functional

from benchmarks.zoo.parts import Wired, from_transformers


def padded_tokens(batch, length):
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))).long()
    return torch.randint(1000, 30000, (batch, length)), mask


def encoder(family, **settings):
    return Wired(from_transformers(family, **settings), lambda model, ids, mask: model(ids, mask).last_hidden_state)


def bert():
    return encoder("Bert"), padded_tokens(1, 128)


def bert_many():
    return encoder("Bert"), padded_tokens(64, 256)


def deberta():
    widths = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "vocab_size": 32000}
    positions = {"position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
    model = encoder("DebertaV2", num_hidden_layers=6, relative_attention=True, **widths, **positions)
    # Bucketing the distances copies a number to the device, which no CUDA graph can hold. An export folds it too.
    buckets = model.inner.encoder.get_rel_pos(torch.empty(8, 256, 768))
    model.inner.encoder.get_rel_pos = lambda *_: buckets
    return model, padded_tokens(8, 256)


def qwen_prefill():
    widths = {"hidden_size": 896, "intermediate_size": 4864, "vocab_size": 32000}
    inner = from_transformers("Qwen2", num_hidden_layers=8, num_attention_heads=14, num_key_value_heads=2, **widths)
    return Wired(inner, lambda model, ids: model(ids, use_cache=False).last_hidden_state), padded_tokens(1, 2048)[:1]


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class DecoderLayer(nn.Module):
    def __init__(self, width, heads, groups, hidden):
        super().__init__()
        self.size, self.group, self.first, self.second = width // heads, heads // groups, RmsNorm(width), RmsNorm(width)
        outputs = width, groups * self.size, groups * self.size, width, hidden, hidden
        self.q, self.k, self.v, self.out, self.gate, self.up = (nn.Linear(width, each, False) for each in outputs)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x, cos, sin, keys, values):
        normal, half = self.first(x), self.size // 2
        q, k, v = (each(normal).unflatten(-1, (-1, self.size)).transpose(1, 2) for each in (self.q, self.k, self.v))
        q, k = (each * cos + torch.cat([-each[..., half:], each[..., :half]], -1) * sin for each in (q, k))
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        repeated = (each[:, :, None].expand(-1, -1, self.group, -1, -1).flatten(1, 2) for each in (keys, values))
        x = x + self.out(functional.scaled_dot_product_attention(q, *repeated).transpose(1, 2).flatten(2))
        normal = self.second(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal)), keys, values


class Decoder(nn.Module):
    """One step, with the cache as inputs and outputs, as exporters write it."""

    def __init__(self, depth, width, heads, groups, hidden, words):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(words, width), RmsNorm(width), nn.Linear(width, words, False)
        self.layers = nn.ModuleList(DecoderLayer(width, heads, groups, hidden) for _ in range(depth))

    def forward(self, ids, cos, sin, *past):
        x, present = self.table(ids), []
        for number, layer in enumerate(self.layers):
            x, *pair = layer(x, cos, sin, *past[2 * number : 2 * number + 2])
            present += pair
        return self.head(self.norm(x)), *present


def llama_step(batch=1, head=64, tokens=1023):
    """Llama 3.2 1B, after some tokens."""
    angles = torch.randn(head // 2).repeat(2)
    past = [torch.randn(batch, 512 // head, tokens, head) for _ in range(32)]
    model = Decoder(16, 2048, 2048 // head, 512 // head, 8192, 128256)
    return model, (torch.arange(batch)[:, None] + 1234, angles.cos(), angles.sin(), *past)


STEPS = {
    "llama_step_batch_4": functools.partial(llama_step, batch=4),
    "llama_step_head_256": functools.partial(llama_step, head=256),
    "llama_step_4096": functools.partial(llama_step, tokens=4095),
}


MODELS = bert, bert_many, deberta, qwen_prefill, llama_step
