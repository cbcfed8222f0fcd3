"""`torch.compile(backend="stoker")` against eager PyTorch, and what a call costs beyond the bare engine's.

    pip install torch torchvision transformers onnxscript
    python -m benchmarks.pytorch [classifier] [encoder] [break]

It runs on the GPU if there is one. The ways of calling take turns, and each waits for its last result.
"""

import logging
import statistics
import sys
import time

import torch

import stoker
from stoker.torch import backend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS = 15 if DEVICE == "cuda" else 3
IN_A_ROW = QUEUED = 10


def classifier():
    import torchvision

    return torchvision.models.resnet18(), [torch.randn(1, 3, 224, 224)]


def encoder():
    import transformers

    config = transformers.BertConfig(hidden_size=256, num_hidden_layers=2, num_attention_heads=4)
    return transformers.BertModel(config), [torch.randint(1000, (2, length)) for length in (16, 37, 9, 100)]


class Broken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (torch.nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        x = self.first(x).relu()
        return self.second(x) if x.mean() > 1 else self.third(x)


MODELS = {
    "classifier": classifier,
    "encoder": encoder,
    "break": lambda: (Broken(), [torch.randn(8, 64) * n for n in (1, 99)]),
}


def microseconds(calls):
    def once(call):
        start = time.perf_counter()
        call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start)

    rounds = [[statistics.median(once(call) for _ in range(IN_A_ROW)) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def print_overheads(module, compiled, x):
    engine = stoker.build(module, example_inputs=(x,))
    context, y = engine.create_context(), engine(x)
    for tensor, each in zip((x, y), (*engine.inputs, *engine.outputs), strict=True):
        context.set_address(each.name, tensor.data_ptr())

    def bare_backend(graph, examples):
        return lambda *arguments: (context.enqueue(), (y,))[1]

    floor = torch.compile(module, backend=bare_backend)
    calls = [context.enqueue, lambda: engine(x), lambda: compiled(x), lambda: floor(x)]
    bare, called, ours, dynamo = microseconds(calls)
    print(f"  bare engine {bare:.0f} µs; engine(x) {called - bare:+.0f}; torch.compile {ours - bare:+.0f}, ", end="")
    print(f"of which TorchDynamo around the bare engine takes {dynamo - bare:.0f}")
    if DEVICE == "cuda":
        queued = [lambda call=call: [call() for _ in range(QUEUED)] for call in calls[:3]]
        bare, called, ours = (each / QUEUED for each in microseconds(queued))
        print(
            f"  {QUEUED} in a row: bare {bare:.0f} µs; engine(x) {called - bare:+.0f}; torch.compile {ours - bare:+.0f}"
        )


@torch.no_grad()
def main():
    logging.basicConfig()
    torch.backends.cudnn.allow_tf32 = False
    for name in sys.argv[1:] or MODELS:
        torch.manual_seed(0)
        module, inputs = MODELS[name]()
        module, inputs = module.to(DEVICE).eval(), [x.to(DEVICE) for x in inputs]
        compiled = torch.compile(module, backend=backend)
        for x in inputs:
            torch.testing.assert_close(compiled(x), module(x), rtol=1e-3, atol=1e-4)
        print(f"{name} matches eager PyTorch on {len(inputs)} inputs", flush=True)
        if name == "classifier":
            print_overheads(module, compiled, inputs[0])


if __name__ == "__main__":
    main()
