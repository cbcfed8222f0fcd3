"""Models of the kinds that people deploy, at their real sizes, with seeded weights.

Each of `MODELS` gives a PyTorch model and its inputs. The model's first result is the one that is checked.
"""

import contextlib
import io

import torch
from torch import nn

from benchmarks.zoo import diffusion, language, sound, vision

MODELS = {model.__name__: model for family in (vision, diffusion, language, sound) for model in family.MODELS}
WITH_VARIANTS = MODELS | language.STEPS


@torch.no_grad()
def make(name, device="cuda"):
    """In eval mode, with its batch norms set from the inputs so that activations keep their size."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = WITH_VARIANTS[name]()
    model.to(device).eval()
    for path, norm in model.named_modules():
        # DeepLab's pyramid has a branch of one pixel, from which no variance can be had.
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d) and "convs.4" not in path:
            norm.weight.fill_(0.3 if path.endswith("bn3") else 1.0)  # Damped residuals keep rounding errors small.
            norm.bias.fill_(0.5)
            norm.momentum = 1.0
            norm.train()
    model(*inputs)
    return model.eval(), inputs


@torch.no_grad()
def export(model, inputs, path, **options):
    """As users do it. PyTorch's newer exporter would unroll a recurrent layer."""
    is_recurrent = any(isinstance(part, nn.RNNBase) for part in model.modules())
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, inputs, str(path), dynamo=not is_recurrent, **options)


def first(results):
    return results[0] if isinstance(results, tuple) else results
