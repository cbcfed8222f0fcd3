"""`stoker run` on a folder or a video. Decoding, inference and writing each have a thread."""

from __future__ import annotations

import collections
import contextlib
import json
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import typer
from PIL import Image
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from stoker import InputError, OptionError, RunError
from stoker.cli.console import note, say
from stoker.cli.shots import Feeder, Shot, files_in
from stoker.files.drawing import drawn, save_picture
from stoker.files.video import USUAL_RATE, WRITTEN_FORMATS, Video, save_video
from stoker.runtime.engine_file import save_atomically

Record: TypeAlias = Mapping[str, Any]
_T = TypeVar("_T")

LINES = (".jsonl", ".ndjson")
_AHEAD = 3


def check_output(output: Path | None) -> None:
    if output is None or output.suffix.lower() in (*LINES, *WRITTEN_FORMATS):
        return
    if output.suffix and not output.is_dir():
        raise OptionError(
            f"the results of a folder or a video cannot be written to '{output}'.\n"
            f"  Give --output a .jsonl file, a video ({', '.join(WRITTEN_FORMATS)}), or a folder for drawn pictures."
        )
    if not output.parent.is_dir() or (output.exists() and (not output.is_dir() or any(output.iterdir()))):
        raise OptionError(f"drawn pictures cannot be written to '{output}'. Give --output an empty or a new folder.")


def run_stream(path: Path, feeder: Feeder, infer: Callable[[Shot], Record], output: Path | None, as_json: bool) -> None:
    tally, start = collections.Counter[str](), time.perf_counter()
    with contextlib.ExitStack() as stack:
        total: int | None
        if path.is_dir():
            files = files_in(path)
            shots, total, rate = feeder.from_files(path, files), len(files), USUAL_RATE
        else:
            video = stack.enter_context(Video(path))
            shots, total, rate = feeder.from_video(path, video), video.count, video.rate
        decoded = stack.enter_context(contextlib.closing(_ahead(shots)))
        inferred = stack.enter_context(contextlib.closing(_ahead(_attempt(infer, shot) for shot in decoded)))
        columns = (*Progress.get_default_columns()[1:], MofNCompleteColumn())
        bar = stack.enter_context(Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()))

        def results() -> Iterator[tuple[Shot, Record]]:
            for shot, record in bar.track(inferred, total):
                tally["broken" if shot.problem else "whole"] += 1
                if shot.problem:
                    note(f"Warning: skipped {shot.name}: {shot.problem.splitlines()[0]}")
                    continue
                if as_json:
                    typer.echo(_line(shot, record))
                elif output is None:
                    say(f"{shot.name}: {_in_brief(record)}")
                yield shot, record
            if not tally["whole"]:
                raise InputError(f"no frame of '{path}' could be run. Check the file, and the options for pictures.")

        _write(output, results(), rate)
    seconds, skipped = time.perf_counter() - start, f", and skipped {tally['broken']}" * bool(tally["broken"])
    note(f"Ran {tally['whole']} frame(s) in {seconds:.1f} s ({tally['whole'] / seconds:.1f} a second){skipped}.")
    if output is not None:
        note(f"Wrote {output}.")


def _ahead(items: Iterator[_T]) -> Generator[_T, None, None]:
    """The items, of which another thread keeps a few ready."""
    pool = ThreadPoolExecutor(1)
    try:
        waiting = collections.deque(pool.submit(next, items, None) for _ in range(_AHEAD))
        while (item := waiting.popleft().result()) is not None:
            waiting.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def _attempt(infer: Callable[[Shot], Record], shot: Shot) -> tuple[Shot, Record]:
    try:
        return shot, {} if shot.problem else infer(shot)
    except (InputError, RunError) as error:
        return replace(shot, problem=str(error)), {}


def _line(shot: Shot, record: Record) -> str:
    return json.dumps({**shot.place, **record}, allow_nan=False)


def _in_brief(record: Record) -> str:
    if "detections" in record:
        counts = collections.Counter(item["label"] for item in record["detections"])
        return ", ".join(f"{label} x{count}" if count > 1 else label for label, count in counts.items()) or "no boxes"
    if "top" in record:
        return ", ".join(f"{item['label']} {item['score']:.3f}" for item in record["top"])
    return ", ".join(f"{each['name']} mean {each.get('mean', float('nan')):.5g}" for each in record["outputs"])


def drawn_shot(shot: Shot, record: Record) -> Image.Image:
    found = record.get("detections", record.get("top"))
    if shot.shown is None or found is None:
        raise OptionError(
            "only a detector's boxes or a classifier's classes are drawn, and only on a picture.\n"
            "  Give --input a picture, and build a detector with --detect."
        )
    return drawn(shot.shown, found)


def save_lines(path: Path, results: Iterable[tuple[Shot, Record]]) -> None:
    save_atomically(path, (f"{_line(*result)}\n".encode() for result in results))


def _write(output: Path | None, results: Iterator[tuple[Shot, Record]], rate: Fraction) -> None:
    if output is None:
        collections.deque(results, 0)
    elif output.suffix.lower() in LINES:
        save_lines(output, results)
    elif output.suffix.lower() in WRITTEN_FORMATS:
        save_video(output, ((shot.place.get("time"), drawn_shot(shot, record)) for shot, record in results), rate)
    else:
        for shot, record in results:
            picture, path = drawn_shot(shot, record), output / shot.place.get("file", f"{shot.place['frame']:06}.jpg")
            with contextlib.suppress(OSError):  # Saving then says what is wrong.
                path.parent.mkdir(parents=True, exist_ok=True)
            save_picture(path, picture)
