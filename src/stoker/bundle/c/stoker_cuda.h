/* Private to stoker.c: NVIDIA's driver, opened at run time, so that no CUDA toolkit is needed to compile. */

#ifndef STOKER_DRIVER
#define STOKER_DRIVER "libcuda.so.1"
#endif

enum {
    DRIVER_FUNCTIONS = sizeof driver_names / sizeof *driver_names,
    OLDEST_DRIVER = 10000,
    PDL_DRIVER = 12030,
    CUDA_OUT_OF_MEMORY = 2,
    COMPUTE_MAJOR = 75,
    COMPUTE_MINOR = 76,
    MAX_DYNAMIC_SHARED_BYTES = 8,
    SHARED_PERCENTAGE = 9,
    PDL_SM = 90,
    CAPTURE_RELAXED = 2,
    STREAM_NON_BLOCKING = 1,
    HOST_PORTABLE_AND_MAPPED = 3
};

typedef struct {
    void *driver;
    intptr_t table[DRIVER_FUNCTIONS];
    int64_t context;
    int version, sm;
    pid_t process;
} gpu;

/* On x86-64 and aarch64, every integer or pointer parameter takes a register, and spare ones do no harm. */
typedef int (*driver_function)(int64_t, int64_t, int64_t, int64_t);
#define AS_WORD(pointer) ((int64_t)(intptr_t)(pointer))

static int try_driver(const gpu *device, const char *name, int64_t a, int64_t b, int64_t c, int64_t d) {
    driver_function function = (driver_function)(intptr_t)dlsym(device->driver, name);
    return function ? function(a, b, c, d) : -1;
}

static int driver_failure(const gpu *device, const char *name, int64_t code) {
    const char *error = NULL;
    int is_fatal =
        code == 214 || code == 700 || code == 702 || code == 709 || code == 710 || (code >= 714 && code <= 719);
    try_driver(device, "cuGetErrorName", code, AS_WORD(&error), 0, 0);
    return fail("%s failed with %s (%d).%s", name, error ? error : "an unknown error", (int)code,
                is_fatal ? " The CUDA context is lost for good: restart the process." : "");
}

static int call_driver(const gpu *device, const char *name, int64_t a, int64_t b, int64_t c, int64_t d) {
    int code = try_driver(device, name, a, b, c, d);
    return code ? driver_failure(device, name, code) : 0;
}

/* With `wanted` negative, takes the current context's device, or else the first. */
static int open_gpu(gpu *device, int wanted) {
    int ordinal = 0, count = 0, major = 0, minor = 0;
    device->process = getpid();
    if (!(device->driver = dlopen(STOKER_DRIVER, RTLD_NOW)))
        return fail("no NVIDIA GPU was found: libcuda.so.1 is not installed.");
    if (call_driver(device, "cuDriverGetVersion", AS_WORD(&device->version), 0, 0, 0)) return -1;
    if (device->version < OLDEST_DRIVER)
        return fail("the driver offers CUDA %d.%d, and Stoker needs CUDA 10.0 or later.", device->version / 1000,
                    device->version % 1000 / 10);
    if (call_driver(device, "cuInit", 0, 0, 0, 0) ||
        call_driver(device, "cuCtxGetCurrent", AS_WORD(&device->context), 0, 0, 0))
        return -1;
    if (device->context && call_driver(device, "cuCtxGetDevice", AS_WORD(&ordinal), 0, 0, 0)) return -1;
    if (wanted >= 0 && wanted != ordinal) {
        if (call_driver(device, "cuDeviceGetCount", AS_WORD(&count), 0, 0, 0)) return -1;
        if (wanted >= count) return fail("there is no GPU cuda:%d: this process sees %d.", wanted, count);
        ordinal = wanted, device->context = 0;
    }
    if (!device->context && call_driver(device, "cuDevicePrimaryCtxRetain", AS_WORD(&device->context), ordinal, 0, 0))
        return -1;
    if (call_driver(device, "cuDeviceGetAttribute", AS_WORD(&major), COMPUTE_MAJOR, ordinal, 0) ||
        call_driver(device, "cuDeviceGetAttribute", AS_WORD(&minor), COMPUTE_MINOR, ordinal, 0))
        return -1;
    device->sm = 10 * major + minor;
    for (int at = 0; at < DRIVER_FUNCTIONS; at++) {
        void *function = dlsym(device->driver, driver_names[at][0]);
        if (!function && driver_names[at][1]) function = dlsym(device->driver, driver_names[at][1]);
        if (device->version >= PDL_DRIVER || strcmp(driver_names[at][0], "cuLaunchKernelEx"))
            device->table[at] = (intptr_t)function;
    }
    return 0;
}

static int check_process(const gpu *device) {
    return device && device->process != getpid()
               ? fail("a GPU engine cannot be used after fork: CUDA does not survive in a child.")
               : 0;
}

static __thread int entries, capture_mode;

/* Makes the GPU's context current, until `leave`. It also relaxes the thread's capture mode, without which allocating,
 * freeing or waiting would break a stream capture anywhere in the process. Without a GPU, these do nothing. */
static int enter(const gpu *device) {
    if (!device) return 0;
    if (check_process(device) || call_driver(device, "cuCtxPushCurrent_v2", device->context, 0, 0, 0)) return -1;
    if (entries++) return 0;
    capture_mode = CAPTURE_RELAXED;
    try_driver(device, "cuThreadExchangeStreamCaptureMode", AS_WORD(&capture_mode), 0, 0, 0);
    return 0;
}

static int leave(const gpu *device, int result) {
    int64_t popped;
    if (!device) return result;
    if (!--entries) try_driver(device, "cuThreadExchangeStreamCaptureMode", AS_WORD(&capture_mode), 0, 0, 0);
    try_driver(device, "cuCtxPopCurrent_v2", AS_WORD(&popped), 0, 0, 0);
    return result;
}

static int64_t allocate_on_gpu(const gpu *device, int64_t bytes) {
    int64_t address = 0, available = 0, total = 0;
    int code = try_driver(device, "cuMemAlloc_v2", AS_WORD(&address), bytes, 0, 0);
    if (code == CUDA_OUT_OF_MEMORY) {
        try_driver(device, "cuMemGetInfo_v2", AS_WORD(&available), AS_WORD(&total), 0, 0);
        fail(
            "out of GPU memory: %.1f MiB are needed, and %.1f of %.1f MiB are free. Use smaller inputs, or build a "
            "smaller engine: "
            "stoker build MODEL --precision fp16",
            (double)bytes / 1048576, (double)available / 1048576, (double)total / 1048576);
    } else if (code) {
        driver_failure(device, "cuMemAlloc", code);
    }
    return code ? 0 : address;
}

/* Loads the cubin or, if this GPU or driver cannot, has the driver compile the PTX. */
static int load_kernel(const gpu *device, const char *name, blob cubin, blob ptx, int64_t shared, int64_t *module,
                       int64_t *function) {
    if ((!cubin.size || try_driver(device, "cuModuleLoadData", AS_WORD(module), AS_WORD(cubin.data), 0, 0)) &&
        call_driver(device, "cuModuleLoadData", AS_WORD(module), AS_WORD(ptx.data), 0, 0)) {
        append(last_error, " This sm_%d GPU with CUDA %d.%d cannot load the engine's GPU code.", device->sm,
               device->version / 1000, device->version % 1000 / 10);
        return -1;
    }
    if (call_driver(device, "cuModuleGetFunction", AS_WORD(function), *module, AS_WORD(name), 0)) return -1;
    if (device->sm >= PDL_SM && call_driver(device, "cuFuncSetAttribute", *function, SHARED_PERCENTAGE, 100, 0))
        return -1;
    return shared > 48 << 10 ? call_driver(device, "cuFuncSetAttribute", *function, MAX_DYNAMIC_SHARED_BYTES, shared, 0)
                             : 0;
}
