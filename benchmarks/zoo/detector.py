"""A one-stage detector, up to its boxes and scores."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def _unit(inputs, outputs, window=1, stride=1):
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _Stage(nn.Module):
    """Half of the channels go through residual pairs of convolutions, and every step's result is kept."""

    def __init__(self, inputs, outputs, pairs):
        super().__init__()
        half = outputs // 2
        self.first, self.last = _unit(inputs, outputs), _unit((2 + pairs) * half, outputs)
        self.pairs = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(pairs))

    def forward(self, x):
        kept = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            kept.append(kept[-1] + pair(kept[-1]))
        return self.last(torch.cat(kept, 1))


class Detector(nn.Module):
    """In the manner and at the size of YOLOv8s: three scales, 80 classes, and box sides as distributions."""

    def __init__(self):
        super().__init__()
        steps = [(32, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 1)]
        self.stem = _unit(3, 32, 3, 2)
        self.backbone = nn.ModuleList(
            nn.Sequential(_unit(inputs, outputs, 3, 2), _Stage(outputs, outputs, pairs))
            for inputs, outputs, pairs in steps
        )
        self.up = nn.ModuleList([_Stage(768, 256, 1), _Stage(384, 128, 1)])
        self.shrink = nn.ModuleList([_unit(128, 128, 3, 2), _unit(256, 256, 3, 2)])
        self.down = nn.ModuleList([_Stage(384, 256, 1), _Stage(768, 512, 1)])
        self.sides, self.classes = (
            nn.ModuleList(
                nn.Sequential(_unit(inputs, width, 3), _unit(width, width, 3), nn.Conv2d(width, outputs, 1))
                for inputs in (128, 256, 512)
            )
            for width, outputs in ((64, 64), (128, 80))
        )

    def forward(self, x):
        levels = [self.stem(x)]
        for step in self.backbone:
            levels.append(step(levels[-1]))
        fine, middle, coarse = levels[2:]
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.down[0](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.shrink[1](middle), coarse], 1))
        levels = fine, middle, coarse
        sides, classes = (
            torch.cat([head(level).flatten(2) for head, level in zip(heads, levels, strict=True)], 2)
            for heads in (self.sides, self.classes)
        )
        cells = [(level.shape[2], level.shape[3], x.shape[2] // level.shape[2]) for level in levels]
        grid = [(row + 0.5, column + 0.5, step) for h, w, step in cells for row, column in np.ndindex(h, w)]
        centres, steps = x.new_tensor(grid).T.split([2, 1])
        distances = (sides.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0, device=x.device)[:, None]).sum(2)
        boxes = torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1) * steps
        return boxes.transpose(1, 2), classes.sigmoid()
