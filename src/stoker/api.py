"""`build` and `load`. They import the compiler only when they need it."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeGuard

from stoker import runtime
from stoker.errors import OptionError
from stoker.runtime import Engine, Settings
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.selection import NoCodeError

if TYPE_CHECKING:
    import onnx

    from stoker.compiler.build_cache import CachedBuild
    from stoker.compiler.options import BuildOptions, Metric, Shapes
    from stoker.files.labels import Labels
    from stoker.files.overwriting import File
    from stoker.onnx.pytorch import Export
    from stoker.quantize.samples import Samples
    from stoker.verification.report import Report

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_log = logging.getLogger("stoker")


def build(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto | Any,
    *,
    example_inputs: Any = None,
    device: str = "auto",
    precision: str = "fp32",
    weights: str | None = None,
    shapes: Shapes | None = None,
    target: str | Sequence[str] | None = None,
    calibration: Samples | None = None,
    calibration_method: str | None = None,
    calibration_cache: str | os.PathLike[str] | None = None,
    dynamic_ranges: Mapping[str, float | Sequence[float]] | None = None,
    save_quantized: str | os.PathLike[str] | None = None,
    layer_precisions: Mapping[str, str] | None = None,
    layer_output_types: Mapping[str, str] | None = None,
    dla: str | None = None,
    dla_core: int | None = None,
    layer_devices: Mapping[str, str] | None = None,
    tolerance: float | None = None,
    metric: Metric | None = None,
    state: str | Mapping[str, str] | None = None,
    capacity: int | None = None,
    logits: str = "all",
    threads: int | None = None,
    workspace: int | None = None,
    optimization_level: int = 3,
    timing_cache: bool | str | os.PathLike[str] = True,
    dump_kernels: str | os.PathLike[str] | None = None,
    cache: bool | str | os.PathLike[str] = True,
    refit: Engine | str | os.PathLike[str] | bytes | None = None,
    frames: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    channel_order: str = "rgb",
    letterbox: bool = False,
    pixel_range: float | None = None,
    pad_value: int = 114,
    pad_at: str = "sides",
    detect: bool = False,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
    max_boxes: int | None = None,
    class_agnostic: bool = False,
    head: str | None = None,
    box_format: str | None = None,
    labels: Labels | None = None,
) -> Engine:
    """Build a tuned engine from an ONNX model.

    Args:
        model: A path, an `hf://OWNER/REPOSITORY/FILE` address, the model's bytes, or an `onnx.ModelProto`. Or
            from PyTorch a module, an `ExportedProgram`, the path of a `.pt2` file, or an `ONNXProgram`.
        example_inputs: For a module, a tuple of its arguments or a dictionary of its keywords.
        device: "cuda", a numbered GPU such as "cuda:1", "cpu", or "auto" for the GPU if there is one.
        precision: "fp32", "tf32", "fp16", "bf16", "int8", "fp8" or "auto".
        weights: "int8" or "int4" rounds the weights alone, in blocks. It needs no samples, and errs less with them.
        shapes: For each input, one shape to fix it, or the least, the optimum and the greatest. A list of such
            dictionaries gives several profiles. An input that is left out takes any size.
        target: Build for other machines: a board such as "jetson-orin", a CPU such as "aarch64", a GPU such as "sm_80",
            or a list of them. An engine that cannot run here can still be saved and inspected.
        calibration: Sample inputs, each a dictionary of arrays by name, or a folder of `.npz` or `.npy` files.
            "int8" and "auto" need them; with "fp16" they keep any tensor that would overflow in float32.
        calibration_method: Where INT8 clips: "minmax", "entropy" or "percentile". The default is "minmax", and
            "percentile" when a cache is written.
        calibration_cache: A calibration cache of TensorRT's. It is read if it exists, and else written first.
        dynamic_ranges: The largest magnitude of tensors, by name. These come before samples and a cache.
        save_quantized: Where to save the quantised model as standard ONNX.
        layer_precisions: Precisions by node name, or by a pattern with `*` and `?`.
        layer_output_types: Likewise, the types in which nodes store their outputs.
        dla: A board such as "jetson-orin": place layers on its DLA, in "fp16" or "int8". With that board as the
            `target`, the engine uses the DLA there. With no target, it emulates the DLA here.
        dla_core: The core that it uses, unless `load` names another. By default 0.
        layer_devices: With `dla`, "DLA" or "GPU" by node name or pattern.
        tolerance: For "auto", the largest error. By default a relative L2 error of 0.1 on any output of any sample.
        metric: For "auto", `metric(outputs, float32_outputs)` gives a sample's error, whose mean `tolerance` bounds.
        state: `{OUTPUT: INPUT}` for each output that feeds the next run's input, or "auto" to pair a decoder's
            `present` and `past_key_values`. `engine.create_sequence()` then keeps them on the device.
        capacity: The most positions that a sequence's state may grow to, unless it is given another. By default the
            greatest that `shapes` gives, or else 4096.
        logits: "last" computes only the last position's logits, and adds the output `next_token`, the greedy choice.
        threads: How many CPU threads to tune for and run on. By default, as many as the process may use.
        workspace: The most scratch bytes for a tactic, unless only the fallback needs so few. Any limit builds.
        optimization_level: From 0, which times nothing, to 5, which times every tactic.
        timing_cache: A file in which to keep the tuner's results, True for the usual one, or False for none.
        dump_kernels: A folder for each layer's generated source, and its PTX or assembly.
        cache: A folder in which to keep engines, kernels and timings, True for the usual one, or False for none.
        refit: An engine of the same model and options, but other weights. Its code is used, and nothing is compiled.
        frames: "rgb", "bgr", "gray" or "nv12". The engine's input is then `frame`: bytes of that format and any size,
            which it resizes, converts and normalises as the next seven options say.
        mean: Subtracted from each channel, in the order in which the model gets them.
        std: What each channel is then divided by.
        channel_order: "rgb" or "bgr", as the model wants them.
        letterbox: Keep the frame's proportions, and pad it.
        pixel_range: The value of white. By default 1, or 255 if `mean` or `std` exceeds 1.
        pad_value: The grey level of the padding.
        pad_at: "sides" centres the picture, and "end" pads below it and to its right.
        detect: Decode a detector's outputs and apply NMS. The outputs are `count`, `boxes`, `scores` and `classes`.
        score_threshold: Keep boxes that score more. The default is 0.25.
        iou_threshold: Drop a box that overlaps a better one of its class by more. The default is 0.45.
        max_boxes: The length of the list. The default is 300.
        class_agnostic: Let boxes of different classes suppress each other too.
        head: "yolov5", "yolov8", "end-to-end", "detr", "rt-detr" or "ssd", if the build asks for it.
        box_format: Likewise "xyxy", "cxcywh" or "yxyx", followed by "-normalized" unless the model gives pixels.
        labels: The names of the classes, or a file of them. By default they come from the model's metadata.
    """
    from stoker.compiler.options import BuildOptions, DlaRequest, read_detection, read_fitting
    from stoker.files.labels import read_labels

    if (layer_devices or dla_core is not None) and dla is None:
        raise OptionError('layers are placed only in a build for a DLA. Name the board with dla="jetson-orin" (--dla).')
    model = _exported(model, example_inputs, shapes)
    options = BuildOptions(
        device=model.device if device == "auto" and not target and _is_export(model) else device,
        precision=precision,
        weights=weights,
        shapes=shapes,
        target=target,
        calibration=calibration,
        calibration_method=calibration_method,
        calibration_cache=calibration_cache,
        dynamic_ranges=dynamic_ranges,
        save_quantized=save_quantized,
        layer_precisions=layer_precisions,
        layer_output_types=layer_output_types,
        dla=None if dla is None else DlaRequest(dla, layer_devices, core=dla_core or 0, emulates=not target),
        tolerance=tolerance,
        metric=metric,
        state=state,
        capacity=capacity,
        logits=logits,
        threads=threads,
        workspace=workspace,
        optimization_level=optimization_level,
        timing_cache=timing_cache,
        dump_kernels=dump_kernels,
        cache=cache,
        refit=refit,
        frames=frames,
        fitting=read_fitting(mean, std, channel_order, letterbox, pixel_range, pad_value, pad_at),
        detect=read_detection(
            detect,
            head,
            box_format,
            score_threshold=score_threshold,
            iou_threshold=iou_threshold,
            max_boxes=max_boxes,
            class_agnostic=bool(class_agnostic) or None,
        ),
        labels=() if labels is None else read_labels(labels),
    )
    engine = build_with(model, options, [labels] if isinstance(labels, str | os.PathLike) else [])
    engine._result_structure = model.result_structure if _is_export(model) else None
    return engine


def _is_export(model: object) -> TypeGuard[Export]:
    return type(model).__module__ == "stoker.onnx.pytorch"


def _exported(model: Any, example_inputs: Any, shapes: Shapes | None) -> Any:
    """Any other model is passed through, with no import."""
    if example_inputs is None and not any(kind.__module__.startswith("torch.") for kind in type(model).__mro__):
        return model
    from stoker.onnx.pytorch import export

    return export(model, example_inputs, shapes)


def verify(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto | Any,
    engine: Engine | str | os.PathLike[str] | bytes | None = None,
    *,
    inputs: Samples | None = None,
    tolerance: float | None = None,
    save_fault: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Compare an engine with onnxruntime. The report is true if they match, and else names the first faulty node.

    Args:
        model: As for `build`. A PyTorch module, with `example_inputs`, is itself the reference.
        engine: An engine of that model, its path or its bytes. Without one, `build(model, **options)` makes it.
        inputs: Arrays by name, an iterable of such, or a folder. By default they are the calibration samples, or are
            made up at each profile's smallest, usual and largest shapes.
        tolerance: The largest error that passes. By default it suits the engine's precision.
        save_fault: Where to save the faulty layer as a model of its own.
    """
    from stoker.compiler.options import check_tolerance
    from stoker.files.overwriting import check_outputs
    from stoker.files.tensors import files_of_samples
    from stoker.onnx.reading import model_files, read_model
    from stoker.onnx.writing import to_proto
    from stoker.verification.pytorch import ModuleReference
    from stoker.verification.verifying import verify_engine
    from stoker.vision.inputs import with_full_mask

    check_tolerance(tolerance)
    if inputs is None and not isinstance(options.get("calibration"), Iterator):
        inputs = options.get("calibration")
    model = _exported(model, options.pop("example_inputs", None), options.get("shapes"))
    judge = ModuleReference(model) if _is_export(model) and model.call else None
    if inputs is None and judge is not None:
        inputs = None if options.get("frames") else judge.examples()
    read = chain(
        model_files(model),
        files_of_samples(inputs),
        files_of_samples(options.get("calibration")),
        (path for path in (engine, options.get("labels")) if isinstance(path, str | os.PathLike)),
    )
    check_outputs([*files_written(options), *fault_files(save_fault)], read)
    if not isinstance(engine, Engine):
        engine = build(model, **options) if engine is None else load(engine, **options)
    source = with_full_mask(read_model(model)) if "frames" in engine.header else read_model(model)
    return verify_engine(to_proto(source), engine, inputs, tolerance, save_fault, judge)


def register_operator(
    name: str,
    *,
    domain: str = "",
    body: str | onnx.FunctionProto | None = None,
    callback: Callable[..., Any] | None = None,
    shapes: Callable[..., Any] | None = None,
) -> None:
    """Give an operator a meaning for the rest of this process, in place of any that it had.

    Args:
        name: The `op_type` of its nodes.
        domain: Their domain.
        body: An ONNX function, as a proto or in ONNX's text syntax. It is compiled like the rest of the model.
        callback: In place of a body, `callback(*arrays, **attributes)` computes the outputs whenever an engine runs.
        shapes: With a callback, `shapes(*inputs, **attributes)` returns a `(dtype, shape)` for each output. Each input
            has a `dtype` and a `shape`, whose sizes may be symbolic and take `+ - * // %`.
    """
    from stoker.onnx.custom import define_operator

    define_operator(name, domain, body, callback, shapes)


def files_written(options: Mapping[str, Any]) -> list[tuple[str, File]]:
    """The files that a build with these options may write, each with its option."""
    named = ((name, options.get(name)) for name in ("calibration_cache", "timing_cache", "save_quantized"))
    return [
        (f"{name} (--{name.replace('_', '-')})", path) for name, path in named if isinstance(path, str | os.PathLike)
    ]


def fault_files(path: File | None) -> list[tuple[str, File]]:
    """The files that `verify` may write for `save_fault`."""
    if path is None:
        return []
    return [("save_fault (--save-fault)", each) for each in (path, f"{os.path.splitext(path)[0]}.inputs.npz")]


def build_with(model: Any, options: BuildOptions, also_read: Sequence[File] = ()) -> Engine:
    from stoker.compiler.build_cache import CachedBuild

    stage, settings = options.stopwatch.stage, Settings(options.numbered_device, options.threads)
    with stage("Looking in the cache"):
        cached = CachedBuild.of(model, options)
        file = cached.recall()
    if file is None:
        with _collecting_seldom():
            file = _compiled(model, options, also_read, cached)
    else:
        file.sources = tuple(map(os.path.abspath, [*cached.files, *also_read]))
    try:
        with stage("Loading the engine"):
            return runtime.load(file, settings)
    except NoCodeError:
        if not options.target:
            raise
        return Engine(file, settings)
    finally:
        _log.debug("%s", options.stopwatch.table())


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Nearly all that a build makes lives to its end, and looking through it for garbage took a tenth of the time."""
    young, *older = gc.get_threshold()
    if is_changed := 0 < young < _OBJECTS_BETWEEN_COLLECTIONS:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        if is_changed:
            gc.set_threshold(young, *older)


def _compiled(model: Any, options: BuildOptions, also_read: Sequence[File], cached: CachedBuild) -> EngineFile:
    with options.stopwatch.stage("Loading the compiler"):
        import stoker.onnx  # noqa: F401 (it has a quick way to import onnx-ir)
        from stoker.compiler.pipeline import compile_source
        from stoker.files.overwriting import check_outputs
        from stoker.files.tensors import files_of_samples
        from stoker.onnx.reading import LOCATIONS, model_files, read_model

    with options.stopwatch.stage("Reading the model"):
        source = read_model(model)
    inputs = [*model_files(source), *files_of_samples(options.calibration), *also_read]
    inputs += [options.refit] if isinstance(options.refit, str | os.PathLike) else []
    outputs = files_written(vars(options))
    check_outputs(outputs, inputs)
    with options.stopwatch.stage("Importing and simplifying"):
        file = cached.keep(source.meta.get(LOCATIONS, ()), lambda: compile_source(source, options))
    file.sources = tuple(map(os.path.abspath, [*inputs, *(path for _, path in outputs)]))
    return file


def load(
    engine: str | os.PathLike[str] | bytes,
    *,
    device: str = "auto",
    threads: int | None = None,
    trusted: bool = True,
    dla_core: int | None = None,
) -> Engine:
    """Load a saved engine, from a path or its bytes.

    Where its machine code does not fit this machine, it is made again from the graph in the file. An engine holds
    native code: for a file from a stranger pass `trusted=False`, which ignores that code and always makes it again.
    `dla_core` is the core for an engine that uses a DLA, or -1 to leave everything to the GPU, as a stranger's does.
    """

    def regenerate(file: EngineFile, reason: str) -> EngineFile:
        from stoker.compiler.regeneration import regenerate

        _log.log(logging.WARNING if trusted else logging.INFO, "Regenerating the code of %s. %s", file.name, reason)
        return regenerate(file, device, threads, trusted=trusted)

    settings = Settings(device, threads, dla_core=dla_core if trusted else -1)
    if trusted:
        return runtime.load(engine, settings, regenerate)
    # A stranger's graph may take for ever, so it runs only when asked to.
    return runtime.load(regenerate(EngineFile(engine), "Its own code is not trusted."), settings, warm_up=False)
