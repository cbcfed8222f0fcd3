"""The steps of `stoker-exec`, its first and last lines, and its exit status."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence

import stoker.tensorrt as trt
from stoker import StokerError, __version__
from stoker.cli.trtexec import files, log, reports
from stoker.cli.trtexec.arguments import Options, UnknownOptionError, parse_arguments
from stoker.cli.trtexec.bindings import Bindings
from stoker.cli.trtexec.building import build
from stoker.cli.trtexec.flags import help_text
from stoker.cli.trtexec.timing import time_queries
from stoker.errors import OptionError
from stoker.files.overwriting import check_outputs
from stoker.runtime import EngineFileError, cuda, read_header
from stoker.runtime.tensorrt.buffers import current


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or not {"--help", "-h"}.isdisjoint(arguments):
        log.write(help_text())
        return 0
    major, minor, patch = map(int, trt.__version__.split(".")[:3])
    banner = f"TensorRT.trtexec [TensorRT v{major}{minor:02}{patch:02}] # {' '.join(['stoker-exec', *arguments])}"
    log.write(f"&&&& RUNNING {banner}")
    has_passed = False
    try:
        _run(parse_arguments(arguments))
        has_passed = True
    except StokerError as error:
        if isinstance(error, UnknownOptionError):
            log.write(help_text())
        log.error(str(error))
    except MemoryError:
        log.error("Out of memory. Use smaller shapes.")
    except KeyboardInterrupt:
        log.error("Interrupted")
    finally:
        log.write(f"&&&& {'PASSED' if has_passed else 'FAILED'} {banner}")
    return 0 if has_passed else 1


@contextlib.contextmanager
def _step(failure: str) -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        log.error(str(error))
        raise StokerError(failure) from error


def _run(options: Options) -> None:
    for warning in options.warnings:
        log.warning(warning)
    check_outputs(files.outputs(options), files.inputs(options))
    _select_device(options["device"])
    log.info(f"TensorRT version: {trt.__version__} (as Stoker {__version__} reports it)")
    logger = log.LibraryLogger(is_verbose=bool(options["verbose"]))
    with _step("Engine set up failed"):
        plan = _plan(options, logger)
        if options["getPlanVersionOnly"]:
            log.info(f"Plan was created with Stoker version {read_header(plan)['stoker']}")
            return
        skips = options["skipInference"] or options["buildDLAStandalone"]
        describes = ("loadEngine", "dumpLayerInfo", "exportLayerInfo", "dumpOptimizationProfile", "dumpRefit")
        if skips and not any(options[flag] for flag in describes):
            return
        engine = _engine(plan, options, logger)
    reports.report_engine(engine, options)
    if not skips:
        _infer(engine, options)


def _select_device(ordinal: int) -> None:
    gpu = cuda.find_gpu()
    if ordinal and gpu is None:
        raise OptionError(f"Cannot find device ID {ordinal}: there is no GPU.")
    if ordinal and gpu is not None:
        gpu = cuda.Gpu(ordinal=ordinal)
        gpu.driver.call("cuCtxSetCurrent", gpu.context)
    log.info(f"Selected Device: {'CPU' if gpu is None else gpu.name}")


def _plan(options: Options, logger: trt.ILogger) -> bytes:
    if not options["loadEngine"]:
        return build(options, logger)
    plan = files.read(options["loadEngine"], "the engine")
    log.info(f"Loaded engine with size: {len(plan) / (1 << 20):g} MiB")
    return plan


def _engine(plan: bytes, options: Options, logger: trt.ILogger) -> trt.ICudaEngine:
    start = time.perf_counter()
    engine = trt.Runtime(logger).deserialize_cuda_engine(plan)
    if engine is None:
        raise EngineFileError("Engine deserialization failed")
    log.info(f"Engine deserialized in {time.perf_counter() - start:g} sec.")
    if options["dumpRefit"] or options["refitFromOnnx"]:
        refitter, model = trt.Refitter(engine, logger), options["refitFromOnnx"]
        for name in refitter.get_all_weights() if options["dumpRefit"] else ():
            log.info(f"Refittable weights: {name}")
        if model and not (
            trt.OnnxParserRefitter(refitter, logger).refit_from_file(model) and refitter.refit_cuda_engine()
        ):
            raise EngineFileError("Engine refit failed")
    return engine


def _infer(engine: trt.ICudaEngine, options: Options) -> None:
    gpu = engine._description.program.gpu
    with current(gpu):
        with _step("Inference set up failed"):
            every = [Bindings(engine, options, gpu) for _ in range(options["streams"])]
        every[0].announce(options)
        if gpu is None:
            log.info("The engine runs on the CPU: lines that say GPU give the CPU's time, and nothing is copied.")
        log.info("Starting inference")
        with _step("Error occurred during inference"):
            reports.report_times(time_queries(every, options), options)
            if options["dumpProfile"] or options["exportProfile"]:
                _profile(every[0], options)
        reports.report_outputs(every[0], options)


def _profile(bindings: Bindings, options: Options) -> None:
    """Pausing after each layer slows a run, so it has a run of its own, on an engine that is warm already."""
    profiler = bindings.context.profiler = reports.LayerTimes()
    again = {**options.given, "warmUp": 0, "sleepTime": 0, "duration": max(options["duration"], 0)}
    trace = time_queries([bindings], dataclasses.replace(options, given=again))
    reports.report_profile(profiler.times, max(map(len, profiler.times.values()), default=len(trace.queries)), options)
