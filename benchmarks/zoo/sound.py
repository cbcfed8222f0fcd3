"""Recognising speech, and making it."""

import torch
from torch import nn

from benchmarks.zoo.parts import Attend, Shortcut, Wired, from_transformers


def lstm():
    inner = nn.LSTM(256, 512, 2, batch_first=True, bidirectional=True)
    return Wired(inner, lambda model, x: model(x)[0]), (torch.randn(8, 200, 256),)


def whisper_encoder():
    widths = {"d_model": 768, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    inner = from_transformers("Whisper", encoder_layers=12, decoder_layers=1, **widths).encoder
    return Wired(inner, lambda model, x: model(x).last_hidden_state), (torch.randn(1, 80, 3000),)


def conformer():
    """Blocks of feed-forward, attention, a long depthwise convolution, and feed-forward again."""
    width = 512

    def feed_forward():
        return Shortcut(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))

    def block():
        convs = [nn.Conv1d(width, 2 * width, 1), nn.GLU(1), nn.Conv1d(width, width, 31, padding=15, groups=width)]
        convs += nn.BatchNorm1d(width), nn.SiLU(), nn.Conv1d(width, width, 1)
        in_time = Wired(nn.Sequential(*convs), lambda inner, x: inner(x.transpose(1, 2)).transpose(1, 2))
        middle = Attend(width, 8), Shortcut(nn.LayerNorm(width), in_time)
        return nn.Sequential(feed_forward(), *middle, feed_forward(), nn.LayerNorm(width))

    return nn.Sequential(nn.Linear(320, width), *(block() for _ in range(8))), (torch.randn(4, 375, 320),)


def hifigan():
    """A vocoder: transposed convolutions that stretch a spectrogram, each followed by dilated residual ones."""

    def pair(width, window, dilation):
        first, second = (
            nn.Conv1d(width, width, window, padding=gap * (window // 2), dilation=gap) for gap in (dilation, 1)
        )
        return Shortcut(nn.LeakyReLU(0.1), first, nn.LeakyReLU(0.1), second)

    layers, width = [nn.Conv1d(80, 512, 7, padding=3)], 512
    for stride in (8, 8, 2, 2):
        layers += nn.LeakyReLU(0.1), nn.ConvTranspose1d(width, width // 2, 2 * stride, stride, stride // 2)
        width //= 2
        branches = (nn.Sequential(*(pair(width, window, gap) for gap in (1, 3, 5))) for window in (3, 7, 11))
        layers.append(Wired(nn.ModuleList(branches), lambda parts, x: sum(part(x) for part in parts) / len(parts)))
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(width, 1, 7, padding=3), nn.Tanh()), (
        torch.randn(1, 80, 400),
    )


MODELS = lstm, whisper_encoder, conformer, hifigan
