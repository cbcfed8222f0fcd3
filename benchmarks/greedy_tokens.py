"""Compares the greedy tokens of a model's exports, in FP32, with PyTorch's. It needs torch and transformers.

python -m benchmarks.greedy_tokens HuggingFaceTB/SmolLM2-135M-Instruct FOLDER ... [--export NEW_FOLDER]

`--export` first writes one more, by torch.onnx at opset 23, which needs onnxscript.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers

import stoker

PROMPT, TOKENS = "Explain why the sky is blue.", 48


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        given = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
        logits = self.model(ids, **given, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(model, tokenizer, folder):
    with torch.no_grad():
        layers = model(
            torch.ones(2, 5, dtype=torch.long), past_key_values=transformers.DynamicCache()
        ).past_key_values.layers
    past = [x for layer in layers for x in (layer.keys, layer.values)]
    names = [f"{layer}.{kind}" for layer in range(len(layers)) for kind in ("key", "value")]
    step = {0: "batch", 1: "count"}
    folder.mkdir(parents=True)
    torch.onnx.export(
        Step(model).eval(),
        (torch.ones(2, 3, dtype=torch.long), torch.ones(2, 8, dtype=torch.long), torch.arange(5, 8).repeat(2, 1), past),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(step, {0: "batch", 1: "total"}, step, [{0: "batch", 2: "past"}] * len(past)),
        opset_version=23,
        verbose=False,
    )
    for part in (tokenizer, model.config, model.generation_config):
        part.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="*")
    parser.add_argument("--export", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--optimization-level", type=int, default=3)
    arguments = parser.parse_args()
    options = {"device": arguments.device, "optimization_level": arguments.optimization_level}
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    if arguments.export:
        export(model, tokenizer, arguments.export)
    chat = {"conversation": [{"role": "user", "content": PROMPT}], "add_generation_prompt": True, "return_dict": True}
    ids = (tokenizer.apply_chat_template(**chat) if tokenizer.chat_template else tokenizer(PROMPT))["input_ids"]
    greedy = model.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False, repetition_penalty=1.0)
    expected, agree = greedy[0, len(ids) :].tolist(), True
    for folder in filter(None, [*arguments.folders, arguments.export]):
        list(generation := stoker.generate(folder, PROMPT, max_tokens=TOKENS, **options))
        same = sum(ours == theirs for ours, theirs in zip(generation.tokens, expected, strict=False))
        print(f"{folder}: {same} of {len(expected)} tokens are PyTorch's")
        agree &= (generation.prompt_tokens, generation.tokens) == (ids, expected)
    sys.exit(not agree)


if __name__ == "__main__":
    main()
