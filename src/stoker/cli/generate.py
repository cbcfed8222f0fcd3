"""`stoker generate`: stream text from an exported decoder."""

from __future__ import annotations

from typing import Annotated

import typer

import stoker
from stoker.cli import options
from stoker.cli.console import note, plain, say, say_json
from stoker.text.generation import MAX_TOKENS

_ENDINGS = {"max_tokens": " It stopped at --max-tokens.", "context": " It stopped at the model's last position."}


def generate(
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="An export of optimum's or onnxruntime-genai's, or hf://OWNER/NAME.")
    ],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to answer or, with --raw, to continue.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message, before the prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the model's chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="Stop here, if no end token has come.")] = MAX_TOKENS,
    temperature: Annotated[float | None, typer.Option(min=0, help="Draw at random. Default: greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw among so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw among the fewest that have this probability.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the draws repeatable.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    weights: options.Weights = None,
    threads: options.Threads = None,
    optimization_level: Annotated[int, typer.Option(min=0, max=5, help="0 times no tactic, and 5 times them all.")] = 3,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Generate text with a language model.

    Example: stoker generate smollm2 --prompt "Why is the sky blue?"
    """
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    generation = stoker.generate(
        folder,
        prompt if system is None else messages,
        raw=raw,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        device=device,
        precision=precision,
        weights=weights,
        threads=threads,
        optimization_level=optimization_level,
    )
    for piece in generation:
        if not as_json:
            typer.echo("\t".join(map(plain, piece.split("\t"))), nl=False)
    if as_json:
        keys = "text", "tokens", "tokens_per_second", "prompt_tokens", "prefill_seconds", "stop_reason"
        say_json({key: getattr(generation, key) for key in keys})
        return
    say()
    ending = _ENDINGS.get(generation.stop_reason or "", "")
    note(
        f"{len(generation.tokens)} tokens, {generation.tokens_per_second:.1f} a second, after a prompt of "
        f"{len(generation.prompt_tokens)} in {generation.prefill_seconds:.2f} s.{ending}"
    )
