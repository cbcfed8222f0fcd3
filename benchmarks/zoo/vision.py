"""Pictures, volumes and point clouds."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from benchmarks.zoo.detector import Detector
from benchmarks.zoo.parts import Attend, Shortcut, Wired, from_torchvision, pictures


def resnet50():
    return from_torchvision("resnet50"), pictures(8, 224)


def resnet50_single():
    return from_torchvision("resnet50"), pictures(1, 224)


def resnet50_many():
    return from_torchvision("resnet50"), pictures(256, 224)


def resnext50():
    return from_torchvision("resnext50_32x4d"), pictures(8, 224)


def convnext():
    """Its residual branches start switched off, and would then be too faint to check."""
    return from_torchvision("convnext_tiny", layer_scale=0.3), pictures(8, 224)


def deeplab():
    inner = from_torchvision("deeplabv3_resnet50", weights_backbone=None)
    return Wired(inner, lambda model, x: model(x)["out"]), pictures(1, 512, 1024)


def yolo():
    return Detector(), pictures(1, 640)


def detr():
    """ResNet-50, six layers over its last map, and six in which 100 queries attend to that."""

    def feed_forward():
        return Shortcut(nn.LayerNorm(256), nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 256))

    def run(parts, x):
        places = parts.encoder(parts.backbone(x).flatten(2).transpose(1, 2))
        queries = parts.queries.weight.expand(len(x), -1, -1)
        for own, cross, last in parts.decoder:
            queries = last(cross(own(queries), places))
        return parts.head(queries)

    parts = {
        "backbone": nn.Sequential(*list(from_torchvision("resnet50").children())[:-2], nn.Conv2d(2048, 256, 1)),
        "encoder": nn.Sequential(*(part for _ in range(6) for part in (Attend(256, 8), feed_forward()))),
        "decoder": nn.ModuleList(
            nn.ModuleList([Attend(256, 8), Attend(256, 8, 256), feed_forward()]) for _ in range(6)
        ),
        "queries": nn.Embedding(100, 256),
        "head": nn.Linear(256, 96),
    }
    return Wired(nn.ModuleDict(parts), run), pictures(1, 800)


class UNet3d(nn.Module):
    """As nnU-Net lays it out."""

    def __init__(self, widths):
        super().__init__()
        pairs = list(itertools.pairwise([1, *widths]))
        self.down = nn.ModuleList(self._block(*pair, stride=2 if level else 1) for level, pair in enumerate(pairs))
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in pairs[:0:-1])
        self.mix = nn.ModuleList(self._block(2 * narrow, narrow, stride=1) for narrow, _ in pairs[:0:-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    @staticmethod
    def _block(inputs, outputs, stride):
        convs = nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)
        units = ((conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()) for conv in convs)
        return nn.Sequential(*itertools.chain(*units))

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(x))
        for up, mix, skip in zip(self.up, self.mix, skips[-2::-1], strict=True):
            x = mix(torch.cat([up(x), skip], 1))
        return self.head(x)


def unet3d():
    return UNet3d([32, 64, 128, 256]), (torch.randn(1, 1, 96, 96, 96),)


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(64 + 32 * at, 64 if at == 4 else 32, 3, 1, 1) for at in range(5))

    def forward(self, x):
        seen = [x]
        for conv in self.convs[:4]:
            seen.append(functional.leaky_relu(conv(torch.cat(seen, 1)), 0.2))
        return x + 0.2 * self.convs[4](torch.cat(seen, 1))


def esrgan():
    body = [nn.Conv2d(3, 64, 3, 1, 1), *(DenseBlock() for _ in range(9))]
    body += nn.Conv2d(64, 256, 3, 1, 1), nn.PixelShuffle(2), nn.LeakyReLU(0.2), nn.Upsample(scale_factor=2.0)
    return nn.Sequential(*body, nn.Conv2d(64, 64, 3, 1, 1), nn.Conv2d(64, 3, 3, 1, 1)), pictures(1, 256)


def pointnet():
    def stack(*widths):
        units = ((nn.Conv1d(a, b, 1), nn.BatchNorm1d(b), nn.ReLU()) for a, b in itertools.pairwise(widths))
        return nn.Sequential(*itertools.chain(*units))

    def run(parts, x):
        local = parts[0](x)
        return parts[2](torch.cat([local, parts[1](local).amax(2, keepdim=True).expand(-1, -1, x.shape[2])], 1))

    parts = nn.ModuleList([stack(3, 64), stack(64, 128, 1024), stack(1088, 512, 256, 13)])
    return Wired(parts, run), (torch.randn(8, 3, 4096),)


def crnn():
    """Reads lines of text: convolutions, then GRUs along the line."""

    def run(parts, x):
        return parts[2](parts[1](parts[0](x).flatten(1, 2).permute(2, 0, 1))[0])

    layers = []
    for at, (a, b) in enumerate(itertools.pairwise([3, 64, 128, 256, 256])):
        layers += nn.Conv2d(a, b, 3, 1, 1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d((2, 2 if at < 2 else 1))
    parts = [nn.Sequential(*layers), nn.GRU(512, 256, 2, bidirectional=True), nn.Linear(512, 97)]
    return Wired(nn.ModuleList(parts), run), pictures(16, 32, 256)


MODELS = (
    resnet50,
    resnet50_single,
    resnet50_many,
    resnext50,
    convnext,
    deeplab,
    yolo,
    detr,
    unet3d,
    esrgan,
    pointnet,
    crnn,
)
