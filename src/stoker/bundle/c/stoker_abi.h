/* Private to stoker.c. Generated from runtime/abi.py, which says what these mean: do not edit. */

enum {
    ABI = 3,
    COPY_TASK_BYTES = 65536,
    POOL_BYTES = 65536,
    STATUS_BYTES = 64,
    RUN_NUMBER_BITS = 40,
    UNKNOWN = -1,
    UNDO_SHIFT = 32,
    ON_HOST = 1,
    DECIDES_SHAPES = 2,
    SIZED_AFTERWARDS = 4,
    IN_PLACE_SHIFT = 8
};

#define NAME_SETUP "stoker_setup"
#define NAME_SHAPES "stoker_shapes"
#define NAME_RUN "stoker_run"
#define NAME_CLOSE "stoker_close"
#define NAME_PARALLEL "stoker_parallel"
#define NAME_COPY "stoker_copy"
#define NAME_LIBRARY "cuBLASLt"
#define NAME_DLA_RUN "stoker.dla.run"
#define NAME_DLA_VERDICT "stoker.dla.verdict"

enum {
    WORD_ZERO = 0,
    WORD_SERVICE = 1,
    WORD_KERNELS = 2,
    WORD_POOL = 3,
    WORD_THREADS = 4,
    WORD_STATUS = 5,
    WORD_DEVICE_STATUS = 6,
    WORD_DRIVER = 7,
    WORD_CUDA_CONTEXT = 8,
    WORD_START_EVENT = 10,
    WORD_END_EVENT = 11,
    WORD_WEIGHTS = 12,
    WORD_PART = 15,
    WORD_STREAM = 16,
    WORD_TIMEOUT = 17,
    WORD_CANCEL = 18,
    WORD_STEPPING = 19,
    WORD_UNATTENDED = 20,
    WORD_REQUEST = 21,
    WORD_FIRST = 22,
    WORD_SECOND = 23,
    WORD_THIRD = 24,
    WORD_REPLY = 25,
    WORD_ARENA_BYTES = 26,
    WORD_DRIVER_ERROR = 28,
    WORD_DRIVER_FUNCTION = 29,
    WORD_PRIVATE = 30,
    WORD_TENSORS = 48
};

enum {
    STATUS_FAULT = 0,
    STATUS_IS_SEEDED = 1,
    STATUS_SEED = 2,
    STATUS_RUN_NUMBER = 3
};

enum {
    REQUEST_RESIZE = 1,
    REQUEST_READ = 2,
    REQUEST_PLACE = 3,
    REQUEST_CALL = 4,
    REQUEST_PAUSE = 5,
    REQUEST_POLL = 6,
    REQUEST_MULTIPLY = 7,
    REQUEST_CAPTURED = 8,
    REQUEST_SEED = 9,
    REQUEST_DLA = 10
};

enum {
    PART_WHOLE = 0,
    PART_KERNELS = 1,
    PART_SHAPES = 2
};

enum {
    SPACE_DEVICE = 0,
    SPACE_HOST = 1
};

enum {
    START_FIXED = -1,
    START_CAPACITY = -2,
    START_GROWING = -3
};

enum {
    OUTCOME_SUCCESS = 0,
    OUTCOME_SERVICE_FAILED = -1,
    OUTCOME_CANCELLED = -2,
    OUTCOME_TIMED_OUT = -3,
    OUTCOME_DRIVER_FAILED = -4,
    OUTCOME_OUT_OF_MEMORY = -5
};

static const char *const driver_names[][2] = {
    {"cuCtxPushCurrent_v2", NULL},
    {"cuCtxPopCurrent_v2", NULL},
    {"cuLaunchKernel", NULL},
    {"cuLaunchKernelEx", NULL},
    {"cuTensorMapEncodeTiled", NULL},
    {"cuMemcpyHtoDAsync_v2", NULL},
    {"cuMemcpyDtoHAsync_v2", NULL},
    {"cuMemcpyDtoDAsync_v2", NULL},
    {"cuStreamSynchronize", NULL},
    {"cuStreamIsCapturing", NULL},
    {"cuThreadExchangeStreamCaptureMode", NULL},
    {"cuGraphCreate", NULL},
    {"cuGraphAddKernelNode", NULL},
    {"cuGraphAddMemcpyNode", NULL},
    {"cuGraphNodeGetType", NULL},
    {"cuGraphAddDependencies", NULL},
    {"cuGraphAddDependencies_v2", NULL},
    {"cuGraphInstantiate_v2", "cuGraphInstantiate"},
    {"cuGraphLaunch", NULL},
    {"cuGraphDestroy", NULL},
    {"cuGraphExecDestroy", NULL},
    {"cuEventRecord", NULL},
    {"cuEventElapsedTime", NULL},
    {"cuStreamGetCaptureInfo_v2", NULL},
    {"cuStreamUpdateCaptureDependencies", NULL},
};
