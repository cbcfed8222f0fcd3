"""Choosing, among the targets of an engine file, the one that suits this machine best."""

import re
import warnings
from typing import List, NamedTuple, Optional, Sequence, Tuple

from . import host
from .abi import ABI
from .cuda import Driver, Gpu
from .engine_file import EngineFile
from .errors import DeviceError, EngineFileError, StokerError
from .tables import Target, decode_code

NUMBERED_GPU = re.compile("cuda:([0-9]{1,9})")


class NoCodeError(EngineFileError):
    """The engine file is sound, but none of its machine code runs here."""

    reasons: Sequence[str] = ()


class Choice(NamedTuple):
    number: int
    gpu: Optional[Gpu]


def parse_device(device: object) -> Tuple[str, Optional[int]]:
    """'auto', 'cpu' or 'cuda', and the GPU's number if one is given, as in 'cuda:1'."""
    numbered = NUMBERED_GPU.fullmatch(str(device))
    if numbered is None and str(device) not in ("auto", "cpu", "cuda"):
        raise StokerError(f"device must be 'auto', 'cpu', 'cuda' or a numbered GPU such as 'cuda:1', not {device!r}.")
    return (str(device), None) if numbered is None else ("cuda", int(numbered.group(1)))


def _host_obstacle(target: Target) -> Optional[str]:
    if target.abi != ABI:
        return f"it was made by another version of Stoker (ABI {target.abi}, and this one has {ABI})"
    if target.machine != host.machine():
        return f"it needs an {target.machine} processor, and this one is {host.machine()}"
    missing = sorted(set(target.features) - host.processor_features())
    return f"it needs {', '.join(missing)}, which this processor lacks" if missing else None


def _gpu_obstacle(target: Target, gpu: Gpu, exact: bool) -> Optional[str]:
    # From sm_90 on, kernels use instructions that later GPUs drop. Older PTX is compiled by any later driver.
    if gpu.sm != target.sm and (exact or target.sm >= min(gpu.sm, 90)):
        return f"it needs an sm_{target.sm} GPU, and the {gpu.name} is sm_{gpu.sm}"
    shared = max((kernel.shared_bytes for kernel in decode_code(target.code).kernels), default=0)
    if shared > max(gpu.shared_bytes_per_block, 48 << 10):
        return f"it needs {shared} bytes of shared memory, and the {gpu.name} has {gpu.shared_bytes_per_block}"
    return None


def choose_target(
    file: EngineFile, device: str = "auto", driver: Optional[Driver] = None, exact: bool = False
) -> Choice:
    """Prefers a GPU to the CPU, and newer instructions to older.

    `exact` passes over code made for an older GPU, unless that would leave the engine to the CPU.
    """
    targets, (device, ordinal) = file.directory.targets, parse_device(device)
    exact = exact and all(target.device == "cuda" for target in targets)
    obstacles: List[str] = []
    gpu = None if ordinal is None else Gpu(driver, ordinal)
    for number in sorted(range(len(targets)), key=lambda each: (-targets[each].sm, -len(targets[each].features))):
        target = targets[number]
        if device not in ("auto", target.device):
            continue
        obstacle = _host_obstacle(target)
        if obstacle is None and target.device == "cuda":
            try:
                gpu = gpu or Gpu(driver)
                obstacle = _gpu_obstacle(target, gpu, exact)
            except DeviceError as error:
                obstacle = str(error).rstrip(".")
        if obstacle is not None:
            obstacles.append(f"Its {target.device} code for {target.name} does not fit: {obstacle}.")
        elif target.device == "cuda":
            return Choice(number, gpu)
        else:
            passed_over = [text for text in obstacles if text.startswith("Its cuda")]
            if passed_over:
                warnings.warn(f"{file.name} runs on the CPU. {' '.join(passed_over)}", RuntimeWarning, stacklevel=4)
            return Choice(number, None)
    found = obstacles or [f"It holds no {'machine' if device == 'auto' else device} code."]
    advice = f"Build it for this machine: stoker build MODEL --target {_fitting_target(gpu)}"
    refusal = NoCodeError("\n  ".join([f"{file.name} cannot run on this machine.", *found, advice]))
    refusal.reasons = found
    raise refusal


def _fitting_target(gpu: Optional[Gpu]) -> str:
    if host.machine() == "x86_64":
        processor = "x86-64-v3" if "avx2" in host.processor_features() else "x86-64"
        return f"sm_{gpu.sm}" if gpu else processor
    boards = {53: "jetson-nano", 62: "jetson-tx2", 72: "jetson-xavier", 87: "jetson-orin", 110: "jetson-thor"}
    return boards.get(gpu.sm, f"sm_{gpu.sm}") if gpu else host.machine()
