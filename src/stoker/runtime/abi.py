"""What a runtime and a plan's machine code agree on.

A change here needs a new `ABI` number, and `python -m stoker.bundle.abi_header` to bring it to the C runtime. Code of
any other number is regenerated from the engine's portable graph.

A plan exports four functions of the form `int64 entry(int64 *state)`. The state is an array of words: those of `Word`,
then a record for each input and output (address, rank, dimensions), then the plan's own.
"""

from enum import IntEnum
from typing import List, Sequence

ABI = 3

SETUP = "stoker_setup"
SHAPES = "stoker_shapes"
RUN = "stoker_run"
CLOSE = "stoker_close"
PARALLEL = "stoker_parallel"
COPY = "stoker_copy"  # In a GPU's plan, a kernel for the thread pool: destination, source, bytes.
COPY_TASK_BYTES = 1 << 16

LIBRARY = "cuBLASLt"  # The name of a kernel that has no code. A runtime that cannot call it leaves its entry null.

DLA_RUN, DLA_VERDICT = "stoker.dla.run", "stoker.dla.verdict"  # Host calls that go by `Request.DLA`.

POOL_BYTES = 1 << 16
STATUS_BYTES = 64
RUN_NUMBER_BITS = 40  # The bits above these number an engine's states, in the order of their first draws.
UNKNOWN = -1  # A dimension that only the run itself decides.
UNDO_SHIFT = 32  # In the log of what a step overwrites in a cache, an element's offset lies above its old bits.

ON_HOST = 1  # A tensor's flag: its address is a host address on a GPU too.
DECIDES_SHAPES = 2  # A tensor's flag: `stoker_shapes` reads its values.
SIZED_AFTERWARDS = 4  # An output's flag: the data decides its shape, and the host may learn that later; see `Part`.
IN_PLACE_SHIFT = 8  # Above it, an output's flags count from 1 the input whose memory it may be given.


class Word(IntEnum):
    """The words that every state starts with."""

    ZERO = 0

    # Filled by the runtime when it makes the state.
    SERVICE = 1  # void service(int64 *state)
    KERNELS = 2  # An array with the address, or the CUfunction, of each kernel.
    POOL = 3
    THREADS = 4
    STATUS = 5  # The address of the words of `Status`.
    DEVICE_STATUS = 6  # The same memory, as the GPU addresses it.
    DRIVER = 7  # An array with the address of each of `DRIVER_FUNCTIONS`.
    CUDA_CONTEXT = 8
    START_EVENT = 10
    END_EVENT = 11

    WEIGHTS = 12  # The block that `stoker_setup` fills, whose address the runtime copies to every later state.

    # Set by the runtime for a run.
    PART = 15
    STREAM = 16
    TIMEOUT = 17  # In nanoseconds; 0 for none.
    CANCEL = 18
    STEPPING = 19
    UNATTENDED = 20  # Nobody waits for the GPU, so it must poison the outputs of a faulty run by itself.

    # A request to the service. The plan clears `REPLY`, and the service sets it to 1 on success.
    REQUEST = 21
    FIRST = 22
    SECOND = 23
    THIRD = 24
    REPLY = 25

    # Set by the plan.
    ARENA_BYTES = 26  # For the current shapes.
    DRIVER_ERROR = 28
    DRIVER_FUNCTION = 29

    PRIVATE = 30
    TENSORS = 48


class Status(IntEnum):
    """The words of a block of host memory that kernels can reach."""

    FAULT = 0  # The number of the message for what a kernel has found, in 32 bits.
    IS_SEEDED = 1
    SEED = 2  # This and the next are the `RandomState` of the portable graph.
    RUN_NUMBER = 3


class Request(IntEnum):
    """What a plan asks of its runtime, with the meaning of `FIRST`, `SECOND` and `THIRD`."""

    RESIZE = 1  # Block's word, bytes, `Space`. A block is two words, address and capacity; its contents are lost.
    READ = 2  # Host address, offset in the file's weights, bytes.
    PLACE = 3  # Tensor's number, bytes. Sets the address of an output whose dimensions have just been written.
    CALL = 4  # Host call's number.
    PAUSE = 5  # Layer's number, nanoseconds that it took.
    POLL = 6  # A chance to notice signals, given a few times a second while a Loop runs.
    MULTIPLY = 7  # Address of `cublas.Operands`, word for that of the `cublas.Call`. Only if `LIBRARY` is not null.
    CAPTURED = 8  # The caller is capturing the stream, so a graph of theirs will use the blocks that the state has now.
    SEED = 9  # The run is to draw random numbers, and `IS_SEEDED` is 0.
    DLA = 10  # Host call's number, word for its verdict. A runtime that ignores this leaves all to the GPU.


class Part(IntEnum):
    """How much of its work `stoker_run` does, where outputs are `SIZED_AFTERWARDS`."""

    WHOLE = 0  # Waits for their shapes, asks for a `PLACE` for each, and copies it there.
    KERNELS = 1  # Writes them at the addresses that are set, records `END_EVENT`, and does not wait.
    SHAPES = 2  # Only writes the shapes that the last run gave them.


class Space(IntEnum):
    DEVICE = 0  # The target's own memory, which on a CPU is the host's.
    HOST = 1


class Start(IntEnum):
    """The size of an axis of the state before the first step. Instead of these, a number stands for that input."""

    FIXED = -1
    CAPACITY = -2
    GROWING = -3  # Like `FIXED`, but it may grow, up to the capacity.


class Outcome(IntEnum):
    """What an entry returns. A positive number stands for that message of the plan, counted from 1."""

    SUCCESS = 0
    SERVICE_FAILED = -1
    CANCELLED = -2
    TIMED_OUT = -3
    DRIVER_FAILED = -4
    OUT_OF_MEMORY = -5


# Each with its exported names, best first. One that the driver lacks is null in the table.
DRIVER_FUNCTIONS = (
    ("cuCtxPushCurrent_v2",),
    ("cuCtxPopCurrent_v2",),
    ("cuLaunchKernel",),
    ("cuLaunchKernelEx",),
    ("cuTensorMapEncodeTiled",),
    ("cuMemcpyHtoDAsync_v2",),
    ("cuMemcpyDtoHAsync_v2",),
    ("cuMemcpyDtoDAsync_v2",),
    ("cuStreamSynchronize",),
    ("cuStreamIsCapturing",),
    ("cuThreadExchangeStreamCaptureMode",),
    ("cuGraphCreate",),
    ("cuGraphAddKernelNode",),
    ("cuGraphAddMemcpyNode",),
    ("cuGraphNodeGetType",),
    ("cuGraphAddDependencies",),
    ("cuGraphAddDependencies_v2",),
    ("cuGraphInstantiate_v2", "cuGraphInstantiate"),
    ("cuGraphLaunch",),
    ("cuGraphDestroy",),
    ("cuGraphExecDestroy",),
    ("cuEventRecord",),
    ("cuEventElapsedTime",),
    ("cuStreamGetCaptureInfo_v2",),
    ("cuStreamUpdateCaptureDependencies",),
)


def tensor_records(ranks: Sequence[int]) -> List[int]:
    """The first word of each tensor's record, and lastly the first of the plan's own words."""
    starts = [int(Word.TENSORS)]
    for rank in ranks:
        starts.append(starts[-1] + 2 + rank)
    return starts
