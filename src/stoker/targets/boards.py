"""Jetson boards, by the names that they are sold under. The figures are those of NVIDIA's data sheets."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Board:
    """`gpu` and `cpu` name entries of `cuda.gpus.GPUS` and `native.MACHINES`, and `dla` one of `dla.boards`.

    The CPU and the GPU share the memory.
    """

    gpu: str
    multiprocessors: int
    hertz: float
    memory_gib: int
    bytes_per_second: float
    cpu: str
    cores: int
    oldest_cuda: str
    dla: str = ""
    dla_cores: int = 0


_NANO = Board("sm_53", 1, 0.92e9, 4, 25e9, "cortex-a57", 4, "10.0")
_AGX_XAVIER = Board("sm_72", 8, 1.38e9, 32, 137e9, "carmel", 6, "10.0", "jetson-xavier", 2)
_AGX_ORIN = Board("sm_87", 16, 1.3e9, 64, 205e9, "cortex-a78ae", 6, "11.4", "jetson-orin", 2)
_ORIN_NX = Board("sm_87", 8, 0.92e9, 16, 102e9, "cortex-a78ae", 6, "11.4", "jetson-orin", 2)
_ORIN_NANO = Board("sm_87", 8, 0.625e9, 8, 68e9, "cortex-a78ae", 6, "11.4")
_AGX_THOR = Board("sm_110", 20, 1.57e9, 128, 273e9, "cortex-a78ae", 14, "13.0")

BOARDS = {
    "jetson-nano": _NANO,
    "jetson-nano-2gb": replace(_NANO, memory_gib=2),
    "jetson-tx2": Board("sm_62", 2, 1.3e9, 8, 58e9, "cortex-a57", 4, "10.0"),
    "jetson-tx2-nx": Board("sm_62", 2, 1.3e9, 4, 51e9, "cortex-a57", 4, "10.2"),
    "jetson-xavier": _AGX_XAVIER,
    "jetson-agx-xavier": _AGX_XAVIER,
    "jetson-xavier-nx": Board("sm_72", 6, 1.1e9, 8, 59e9, "carmel", 6, "10.2", "jetson-xavier", 2),
    "jetson-orin": _AGX_ORIN,
    "jetson-agx-orin": _AGX_ORIN,
    "jetson-agx-orin-32gb": replace(_AGX_ORIN, multiprocessors=14, hertz=0.93e9, memory_gib=32),
    "jetson-orin-nx": _ORIN_NX,
    "jetson-orin-nx-8gb": replace(_ORIN_NX, hertz=0.765e9, memory_gib=8, dla_cores=1),
    "jetson-orin-nano": _ORIN_NANO,
    "jetson-orin-nano-4gb": replace(_ORIN_NANO, multiprocessors=4, memory_gib=4, bytes_per_second=34e9),
    "jetson-orin-nano-super": replace(_ORIN_NANO, hertz=1.02e9, bytes_per_second=102e9),
    "jetson-thor": _AGX_THOR,
    "jetson-agx-thor": _AGX_THOR,
}
