"""What several families are made of."""

import torch
from torch import nn
from torch.nn import functional


class Wired(nn.Module):
    """Some modules, and `run(modules, *inputs)` to say how they are called."""

    def __init__(self, inner, run):
        super().__init__()
        self.inner, self.run = inner, run

    def forward(self, *inputs):
        return self.run(self.inner, *inputs)


class Shortcut(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attend(nn.Module):
    """Attention after a normalisation, with a residual. Keys and values may come from a sequence `other` wide."""

    def __init__(self, width, heads, other=None):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(size or width, width) for size in (None, other, other, None))

    def forward(self, x, other=None):
        normal = self.norm(x)
        source = normal if other is None else other
        parts = self.q(normal), self.k(source), self.v(source)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return x + self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def pictures(batch, height, width=None):
    return (torch.randn(batch, 3, height, width or height),)


def from_torchvision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, **options)


def from_transformers(family, **settings):
    import transformers

    return getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**settings))
