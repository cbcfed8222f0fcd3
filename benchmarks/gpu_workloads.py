"""The GPU's workloads: the zoo, and the models that are measured at any batch size."""

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks import zoo
from benchmarks.zoo.detector import Detector
from benchmarks.zoo.parts import from_torchvision

TOKENS, VOCABULARY, SIDE = 128, 30000, 224


class Bert(torch.nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)

    def forward(self, x):
        return self.bert(x).last_hidden_state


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
    """A float32 model on the GPU, and its inputs.

    With no batch it is the zoo's. Otherwise `name` is "bert", "detector" or one of torchvision's classifiers.
    """
    if batch is None:
        return zoo.make(name)
    torch.manual_seed(0)
    if name == "bert":
        return Bert().cuda().eval(), (torch.randint(0, VOCABULARY, (batch, TOKENS), device="cuda"),)
    side, model = (640, Detector()) if name == "detector" else (SIDE, from_torchvision(name))
    return _settled(model.cuda(), side).eval(), (torch.randn(batch, 3, side, side, device="cuda"),)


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
