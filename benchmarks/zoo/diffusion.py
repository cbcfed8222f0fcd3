"""Stable Diffusion 1.5's widths and heads, with one block at each level."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.zoo.parts import Attend

TEXT_WIDTH = 768


def normalized_conv(inputs, outputs):
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(normalized_conv(inputs, outputs), normalized_conv(outputs, outputs))
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x):
        return self.skip(x) + self.body(x)


class Spatial(nn.Module):
    """Attention among the pixels. With a text, also attention to that, and a GEGLU."""

    def __init__(self, width, heads, *, has_text):
        super().__init__()
        self.own = Attend(width, heads)
        if has_text:
            self.cross, self.norm = Attend(width, heads, TEXT_WIDTH), nn.LayerNorm(width)
            self.wide, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, image, text=None):
        x = self.own(image.flatten(2).transpose(1, 2))
        if text is not None:
            x = self.cross(x, text)
            value, gate = self.wide(self.norm(x)).chunk(2, -1)
            x = x + self.narrow(value * functional.gelu(gate))
        return x.transpose(1, 2).reshape(image.shape)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        pairs = [(320, 320), (320, 640), (640, 1280)]
        self.first, self.last = nn.Conv2d(4, 320, 3, 1, 1), nn.Conv2d(320, 4, 3, 1, 1)
        self.down = nn.ModuleList(
            nn.ModuleList([Residual(a, b), Spatial(b, 8, has_text=True), nn.Conv2d(b, b, 3, 2, 1)]) for a, b in pairs
        )
        self.up = nn.ModuleList(
            nn.ModuleList([Residual(2 * b, a), Spatial(a, 8, has_text=True)]) for a, b in pairs[::-1]
        )

    def forward(self, x, text):
        x, skips = self.first(x), []
        for residual, spatial, shrink in self.down:
            skips.append(x := spatial(residual(x), text))
            x = shrink(x)
        for (residual, spatial), skip in zip(self.up, skips[::-1], strict=True):
            x = spatial(residual(torch.cat([functional.interpolate(x, scale_factor=2.0), skip], 1)), text)
        return self.last(x)


def sd_unet():
    return Denoiser(), (torch.randn(2, 4, 64, 64), torch.randn(2, 77, TEXT_WIDTH))


def vae_decoder():
    layers = [nn.Conv2d(4, 512, 3, 1, 1), Residual(512, 512), Spatial(512, 1, has_text=False)]
    for inputs, outputs in [(512, 512), (512, 256), (256, 128)]:
        layers += nn.Upsample(scale_factor=2.0), nn.Conv2d(inputs, inputs, 3, 1, 1), Residual(inputs, outputs)
    return nn.Sequential(*layers, normalized_conv(128, 3)), (torch.randn(1, 4, 64, 64),)


MODELS = sd_unet, vae_decoder
