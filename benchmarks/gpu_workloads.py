"""The models that the GPU is measured on, with seeded weights, as PyTorch modules and as ONNX."""

import contextlib
import io

import numpy as np
import onnx
import onnxruntime
import torch
import torchvision

TOKENS, VOCABULARY, SIDE = 128, 30000, 224


class Bert(torch.nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)

    def forward(self, x):
        return self.bert(x).last_hidden_state


def _unit(inputs, outputs, window=1, stride=1):
    return torchvision.ops.Conv2dNormActivation(inputs, outputs, window, stride, activation_layer=torch.nn.SiLU)


class _Stage(torch.nn.Module):
    """Half of the channels go through residual pairs of convolutions, and every step's result is kept."""

    def __init__(self, inputs, outputs, pairs):
        super().__init__()
        half = outputs // 2
        self.first, self.last = _unit(inputs, outputs), _unit((2 + pairs) * half, outputs)
        self.pairs = torch.nn.ModuleList(
            torch.nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(pairs)
        )

    def forward(self, x):
        kept = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            kept.append(kept[-1] + pair(kept[-1]))
        return self.last(torch.cat(kept, 1))


class Detector(torch.nn.Module):
    """In the manner and at the size of YOLOv8s: three scales, 80 classes, and box sides as distributions."""

    def __init__(self):
        super().__init__()
        steps = [(32, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 1)]
        self.stem = _unit(3, 32, 3, 2)
        self.backbone = torch.nn.ModuleList(
            torch.nn.Sequential(_unit(inputs, outputs, 3, 2), _Stage(outputs, outputs, pairs))
            for inputs, outputs, pairs in steps
        )
        self.up = torch.nn.ModuleList([_Stage(768, 256, 1), _Stage(384, 128, 1)])
        self.shrink = torch.nn.ModuleList([_unit(128, 128, 3, 2), _unit(256, 256, 3, 2)])
        self.down = torch.nn.ModuleList([_Stage(384, 256, 1), _Stage(768, 512, 1)])
        self.sides, self.classes = (
            torch.nn.ModuleList(
                torch.nn.Sequential(_unit(inputs, width, 3), _unit(width, width, 3), torch.nn.Conv2d(width, outputs, 1))
                for inputs in (128, 256, 512)
            )
            for width, outputs in ((64, 64), (128, 80))
        )

    def forward(self, x):
        levels = [self.stem(x)]
        for step in self.backbone:
            levels.append(step(levels[-1]))
        fine, middle, coarse = levels[2:]
        middle = self.up[0](torch.cat([torch.nn.functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.up[1](torch.cat([torch.nn.functional.interpolate(middle, scale_factor=2), fine], 1))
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


@torch.no_grad()
def _settled(model, side):
    """Weights whose outputs are worth checking: torchvision's own give zeros for MobileNetV2 and ViT."""
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.fill_(0.2 if path.endswith("bn3") else 1.0)  # Damped residuals keep rounding errors small.
            module.bias.fill_(1.0)
            module.momentum = 1.0  # The one batch below sets the running statistics.
        elif isinstance(module, torch.nn.Linear):
            module.weight.normal_(0, 0.02)
    model.train()(torch.randn(16, 3, side, side, device="cuda"))
    return model


def workload(name, batch):
    """A float32 model on the GPU, and an input. `name` is "bert", "detector" or one of torchvision's classifiers."""
    torch.manual_seed(0)
    if name == "bert":
        return Bert().cuda().eval(), torch.randint(0, VOCABULARY, (batch, TOKENS), device="cuda")
    side, make = (640, Detector) if name == "detector" else (SIDE, getattr(torchvision.models, name))
    return _settled(make().cuda(), side).eval(), torch.randn(batch, 3, side, side, device="cuda")


def export(model, x, path, free_axes=()):
    """As users do it. The input is named "x"."""
    shapes = (dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC),) if free_axes else None
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, (x,), path, dynamo=True, input_names=["x"], dynamic_shapes=shapes, external_data=False)


def _suppress(graph, inputs, least_score):
    limits = {"most": np.array([100]), "overlap": np.float32([0.5]), "least_score": np.float32([least_score])}
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in limits.items())
    graph.node.append(onnx.helper.make_node("NonMaxSuppression", [*inputs, *limits], ["selected"], "suppress"))
    graph.output.append(onnx.helper.make_tensor_value_info("selected", onnx.TensorProto.INT64, ["kept", 3]))


def add_suppression(path, least_score):
    """Ends an exported detector with non-maximum suppression: up to 100 boxes of each class."""
    model = onnx.load(path)
    _suppress(model.graph, [output.name for output in model.graph.output], least_score)
    onnx.save(model, path)


def suppressed(boxes, scores, least_score):
    """What onnxruntime's suppression keeps of these."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[] boxes, float[] scores) => () {}'
    )
    _suppress(model.graph, ["boxes", "scores"], least_score)
    feed = {"boxes": boxes.cpu().numpy(), "scores": scores.cpu().numpy()}
    return torch.from_numpy(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0])
