"""Which processors a build is for: this machine's, or those that targets name."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from stoker.caches import kernel_cache
from stoker.compiler.options import BuildOptions, one_of
from stoker.errors import OptionError
from stoker.loops.kernels import Target
from stoker.native import MACHINES, host_machine
from stoker.runtime import cuda, tables
from stoker.runtime.errors import DeviceError
from stoker.runtime.host import default_threads, machine
from stoker.targets.boards import BOARDS
from stoker.targets.cpu.target import CpuTarget
from stoker.targets.cuda.gpus import GPUS, GpuModel, describe_gpu, with_nearest_ptx

_BASELINES = {"x86_64": "x86-64", "aarch64": "aarch64"}
_INSTALL_CUDA = "In Stoker's source folder run `pip install '.[cuda]'`, which brings Triton"
_log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Processor:
    """`target` runs the layers. `host` runs the plan and prepares the weights, and for a CPU is the same."""

    target: Target
    host: CpuTarget
    name: str = ""
    is_fallback: bool = False
    """A board's CPU, for when its GPU cannot be used."""


def target_names(options: BuildOptions) -> list[str]:
    given = [options.target] if isinstance(options.target, str) else options.target or []
    words = (word.strip() for text in given for word in str(text).split(","))
    return list(dict.fromkeys(one_of("target", word, [*BOARDS, *MACHINES, *GPUS]) for word in words))


def names_of(targets: Sequence[tables.Target]) -> list[str]:
    """The names that build an engine's targets again; none if it was built for a machine like this one."""
    gpu, names = cuda.find_gpu(), []
    for target in targets:
        if target.name in BOARDS or target.name in MACHINES:
            names.append(target.name)
        elif target.sm and (len(targets) > 1 or gpu is None or (target.sm, target.machine) != (gpu.sm, machine())):
            names += f"sm_{target.sm}", *[_BASELINES[target.machine]] * all(each.sm for each in targets)
    return names


def processors_for(options: BuildOptions) -> list[Processor]:
    names = target_names(options)
    if not names:
        threads = options.threads or default_threads()
        host, gpu = CpuTarget(host_machine(), threads, kernel_cache(options.cache)), _local_gpu(options)
        return [Processor(host if gpu is None else _gpu_target(describe_gpu(gpu), gpu, options), host)]
    if options.precision == "auto":
        raise OptionError(
            "precision 'auto' times engines, so it needs to run on the machine itself. Choose fp16 or int8."
        )
    processors = [processor for name in names for processor in _named(name, names, options)]
    if not processors:
        raise OptionError(f"the target {', '.join(names)} has no {options.device} device. Leave the device out.")
    return processors


def notices_for(processors: Sequence[Processor]) -> list[str]:
    """What the user should know of an engine that was built for a board."""
    boards = dict.fromkeys(processor.name for processor in processors if processor.name in BOARDS)
    return [
        f"The code for {name} (CUDA {BOARDS[name].oldest_cuda} or later) has never run on such a board, and its "
        "tactics are estimates. Run the self-test and the tuner of `stoker bundle` there."
        for name in boards
    ]


def _named(name: str, names: Sequence[str], options: BuildOptions) -> Iterator[Processor]:
    threads, cache = options.threads or default_threads(), kernel_cache(options.cache)
    if name in BOARDS:
        board = BOARDS[name]
        host = CpuTarget(MACHINES[board.cpu], options.threads or board.cores, cache)
        if options.device != "cpu":
            own = replace(
                GPUS[board.gpu],
                multiprocessors=board.multiprocessors,
                hertz=board.hertz,
                bytes_per_second=board.bytes_per_second,
            )
            yield Processor(_gpu_target(own, None, options), host, name)
        if options.device != "cuda":
            yield Processor(host, host, name, is_fallback=options.device == "auto")
    elif name in MACHINES and options.device != "cuda":
        host = CpuTarget(MACHINES[name], threads, cache)
        yield Processor(host, host)
    elif name in GPUS and options.device != "cpu":
        # Its plan runs on the kinds of CPU that are named beside it, or else on this machine's.
        kinds = [MACHINES[other].architecture for other in names if other in MACHINES] or [host_machine().architecture]
        for kind in dict.fromkeys(kinds):
            host = CpuTarget(MACHINES[_BASELINES[kind]], threads, cache)
            yield Processor(_gpu_target(GPUS[name], None, options), host)


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _gpu_target(model: GpuModel, gpu: cuda.Gpu | None, options: BuildOptions) -> Target:
    if not _has_triton():
        raise DeviceError(f"cannot build for the {model.name}: its kernel compiler is missing.\n  {_INSTALL_CUDA}.")
    # A build for a CPU never pays for importing these.
    from stoker.targets.cuda.target import CudaTarget
    from stoker.targets.cuda.toolchain.compile import knows

    if not knows(model):
        own, model = model.architecture, with_nearest_ptx(model)
        message = "The %s (%s) gets PTX for %s, which its driver compiles. A newer Triton or Stoker may be faster."
        _log.warning(message, model.name, own, model.architecture)
    return CudaTarget(model, gpu, tf32=options.precision == "tf32", cache=kernel_cache(options.cache))


def _local_gpu(options: BuildOptions) -> cuda.Gpu | None:
    device = options.device
    if device == "cpu":
        return None
    try:
        gpu = cuda.Gpu(ordinal=options.ordinal)
    except DeviceError as error:
        if device == "auto":
            return None
        advice = 'Build with device="cpu" (--device cpu), or for a GPU elsewhere with a target such as --target sm_80.'
        raise DeviceError(f"cannot build for cuda: {error}\n  {advice}") from None
    if device == "auto" and not _has_triton():
        _log.warning("Building for the CPU. %s, to use the %s.", _INSTALL_CUDA, gpu.name)
        return None
    return gpu
