"""Jetson boards, by the names that they are sold under. The figures are those of NVIDIA's data sheets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Board:
    """`gpu` and `cpu` name entries of `cuda.gpus.GPUS` and `native.MACHINES`, and `dla` one of `dla.boards`."""

    gpu: str
    multiprocessors: int
    bytes_per_second: float
    cpu: str
    cores: int
    oldest_cuda: str
    dla: str = ""
    dla_cores: int = 0


_AGX_XAVIER = Board("sm_72", 8, 137e9, "carmel", 6, "10.0", "jetson-xavier", 2)
_AGX_ORIN = Board("sm_87", 16, 205e9, "cortex-a78ae", 6, "11.4", "jetson-orin", 2)
_AGX_THOR = Board("sm_110", 20, 273e9, "cortex-a78ae", 14, "13.0")

BOARDS = {
    "jetson-nano": Board("sm_53", 1, 25e9, "cortex-a57", 4, "10.0"),
    "jetson-tx2": Board("sm_62", 2, 58e9, "cortex-a57", 4, "10.0"),
    "jetson-tx2-nx": Board("sm_62", 2, 51e9, "cortex-a57", 4, "10.2"),
    "jetson-xavier": _AGX_XAVIER,
    "jetson-agx-xavier": _AGX_XAVIER,
    "jetson-xavier-nx": Board("sm_72", 6, 59e9, "carmel", 6, "10.2", "jetson-xavier", 2),
    "jetson-orin": _AGX_ORIN,
    "jetson-agx-orin": _AGX_ORIN,
    "jetson-orin-nx": Board("sm_87", 8, 102e9, "cortex-a78ae", 6, "11.4", "jetson-orin", 2),
    "jetson-orin-nano": Board("sm_87", 8, 68e9, "cortex-a78ae", 6, "11.4"),
    "jetson-thor": _AGX_THOR,
    "jetson-agx-thor": _AGX_THOR,
}
