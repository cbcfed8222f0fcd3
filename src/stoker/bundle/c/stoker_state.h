/* Private to stoker.c: an engine, and the state that its plan works on. */

typedef int64_t (*entry_point)(int64_t *words);

typedef struct {
    stoker_tensor info;
    blob poison; /* The element that fills the outputs of a failed run. */
    int64_t flags, record;
} tensor_entry;

typedef struct {
    int input, output, undo, length;
    int64_t starts[STOKER_MAX_RANK][2];
} state_link;

struct stoker_engine {
    engine_file file;
    char *directory;
    int tensor_count, input_count, threads, ordinal;
    tensor_entry *tensors;
    cursor profiles, metadata, labels, messages, picks;
    int64_t state_words, kernel_count, *kernels, *modules;
    state_link *links;
    int64_t link_count, capacity;
    library code;
    entry_point shapes, run, close;
    gpu opened, *device; /* `device` is NULL on a CPU. */
    stoker_context *weights;
    int64_t seed, seeded_contexts;
    char warning[MESSAGE_BYTES];
};

typedef struct block {
    struct block *next;
    int64_t address, bytes;
    int is_on_gpu, is_captured; /* What a caller's graph uses stays until the context is freed. */
} block;

typedef struct {
    int64_t own[2]; /* The address and capacity of the context's memory for this tensor. */
    int64_t given, capacity;
    int has_shape, is_late;
} binding;

/* The plan's words follow this structure in memory. */
struct stoker_context {
    stoker_engine *engine;
    block *blocks;
    binding *bindings;
    void *listener; /* For a layer on top that answers some of the plan's requests itself. */
    int is_resolved, is_busy, has_started;
    int64_t capacity; /* 0 unless it is a sequence. */
    int has_stepped, has_result;
    int64_t host_status[STATUS_BYTES / 8];
};

static int64_t *words_of(stoker_context *context) { return (int64_t *)(void *)(context + 1); }

static volatile int64_t *status_of(stoker_context *context) {
    return (int64_t *)(intptr_t)words_of(context)[WORD_STATUS];
}

static block **link_to(stoker_context *context, int64_t address) {
    block **link = &context->blocks;
    while ((*link)->address != address) link = &(*link)->next;
    return link;
}

static void release(stoker_context *context, block **link) {
    block *found = *link;
    if (found->is_on_gpu)
        try_driver(context->engine->device, "cuMemFree_v2", found->address, 0, 0, 0);
    else
        munmap((void *)(intptr_t)found->address, (size_t)found->bytes);
    *link = found->next;
    free(found);
}

/* Replaces the block whose address and capacity are at `place`. On a GPU, its context must be current. */
static int resize(stoker_context *context, int64_t *place, int64_t bytes, int64_t space) {
    const gpu *device = context->engine->device;
    if (place[0]) {
        block **old = link_to(context, place[0]);
        int64_t stream = words_of(context)[WORD_STREAM];
        int is_capturing = 0;
        if (device && call_driver(device, "cuStreamIsCapturing", stream, AS_WORD(&is_capturing), 0, 0)) return -1;
        if (!is_capturing && !(*old)->is_captured) {
            if (device && call_driver(device, "cuStreamSynchronize", stream, 0, 0, 0)) return -1;
            release(context, old);
        }
        place[0] = place[1] = 0;
    }
    if (!bytes) return 0;
    block *fresh = (block *)zeroed(1, sizeof(block));
    if (!fresh) return -1;
    fresh->is_on_gpu = device && space == SPACE_DEVICE;
    fresh->address = fresh->is_on_gpu ? allocate_on_gpu(device, bytes) : allocate_on_host(bytes);
    if (!fresh->address) return free(fresh), -1;
    place[0] = fresh->address;
    place[1] = fresh->bytes = bytes;
    fresh->next = context->blocks;
    context->blocks = fresh;
    return 0;
}

/* Points a tensor's record at memory that has room for it. */
static int place_tensor(stoker_context *context, int64_t tensor, int64_t bytes) {
    const tensor_entry *entry = &context->engine->tensors[tensor];
    binding *bound = &context->bindings[tensor];
    if (bound->given && bytes > bound->capacity)
        return fail("'%s' needs %lld bytes, and was given %lld.", entry->info.name, (long long)bytes,
                    (long long)bound->capacity);
    if (!bound->given && (bytes > bound->own[1] || !bound->own[0])) {
        const gpu *device = context->engine->device;
        int64_t wanted = bytes + bound->own[1] / 4 + 16;
        /* A mask grows with the cache. Its address must stay, for the CUDA graph to. */
        int last = entry->info.rank - 1;
        if (device && entry->info.is_input && !entry->info.is_state && bytes && last >= 0 &&
            entry->info.shape[last] < 0) {
            int64_t column = bytes / words_of(context)[entry->record + 2 + last];
            if (context->capacity <= (1 << 22) / column && column * context->capacity > wanted)
                wanted = column * context->capacity;
        }
        if (enter(device) ||
            leave(device, resize(context, bound->own, wanted, entry->info.is_on_host ? SPACE_HOST : SPACE_DEVICE)))
            return -1;
    }
    words_of(context)[entry->record] = bound->given ? bound->given : bound->own[0];
    return 0;
}

static int seed_context(stoker_context *context, int64_t seed, int64_t *seeded_contexts) {
    volatile int64_t *status = status_of(context);
    status[STATUS_SEED] = seed;
    status[STATUS_RUN_NUMBER] = __atomic_fetch_add(seeded_contexts, 1, __ATOMIC_RELAXED) << RUN_NUMBER_BITS;
    status[STATUS_IS_SEEDED] = 1;
    return 0;
}

void stoker_seed(stoker_context *context, uint64_t seed) {
    int64_t first = 0;
    seed_context(context, (int64_t)seed, &first);
}

static int answer(stoker_context *context, int64_t request, int64_t first, int64_t second, int64_t third) {
    const engine_file *file = &context->engine->file;
    switch (request) {
    case REQUEST_RESIZE: return resize(context, words_of(context) + first, second, third);
    case REQUEST_READ:
        return read_at(file, (void *)(intptr_t)first, file->start.weights.offset + (uint64_t)second, (uint64_t)third);
    case REQUEST_PLACE: return place_tensor(context, first, second);
    case REQUEST_CALL: return fail("the engine calls a Python function, and so runs only from Python.");
    case REQUEST_SEED: return seed_context(context, context->engine->seed, &context->engine->seeded_contexts);
    case REQUEST_CAPTURED:
        for (block *each = context->blocks; each; each = each->next) each->is_captured = 1;
        return 0;
    default: return 0;
    }
}

static void serve(int64_t *words) {
    stoker_context *context = (stoker_context *)(void *)words - 1;
    words[WORD_REPLY] = !answer(context, words[WORD_REQUEST], words[WORD_FIRST], words[WORD_SECOND], words[WORD_THIRD]);
}

/* Turns what an entry returned into 0, or into -1 and an error. */
static int conclude(stoker_context *context, int64_t outcome) {
    const int64_t *words = words_of(context);
    if (outcome == OUTCOME_DRIVER_FAILED)
        return driver_failure(context->engine->device, driver_names[words[WORD_DRIVER_FUNCTION]][0],
                              words[WORD_DRIVER_ERROR]);
    if (outcome == OUTCOME_OUT_OF_MEMORY) return fail("out of memory.");
    if (outcome <= 0) return outcome ? -1 : 0;
    cursor messages = context->engine->messages;
    const char *text = "";
    int64_t blames_input = 0;
    for (; outcome > 0 && !messages.broken; outcome--)
        blames_input = next_integer(&messages), text = next_blob(&messages).data;
    if (blames_input) context->has_started = 0;
    for (last_error[0] = 0; *text; text++) {
        char *end;
        if (*text != 1) {
            append(last_error, "%c", *text);
            continue;
        }
        append(last_error, "%lld", (long long)words[strtol(text + 1, &end, 10)]);
        text = end;
    }
    return -1;
}

void stoker_free_context(stoker_context *context) {
    if (!context) return;
    char error[MESSAGE_BYTES];
    const gpu *device = context->engine->device;
    int64_t *words = words_of(context);
    memcpy(error, last_error, sizeof error);
    int is_current = !enter(device);
    context->engine->close(words);
    /* Freeing waits for the work in flight. Unlike cuCtxSynchronize, it breaks nobody's capture. */
    while (context->blocks) release(context, &context->blocks);
    if (device && words[WORD_STATUS]) try_driver(device, "cuMemFreeHost", words[WORD_STATUS], 0, 0, 0);
    if (is_current) leave(device, 0);
    memcpy(last_error, error, sizeof error);
    free(context->bindings);
    free(context);
}

static int attach_gpu(const gpu *device, int64_t *words) {
    words[WORD_DRIVER] = AS_WORD(device->table);
    words[WORD_CUDA_CONTEXT] = device->context;
    words[WORD_UNATTENDED] = 1;
    if (call_driver(device, "cuMemHostAlloc", AS_WORD(words + WORD_STATUS), STATUS_BYTES, HOST_PORTABLE_AND_MAPPED, 0))
        return -1;
    memset((void *)(intptr_t)words[WORD_STATUS], 0, STATUS_BYTES);
    return call_driver(device, "cuMemHostGetDevicePointer_v2", AS_WORD(words + WORD_DEVICE_STATUS), words[WORD_STATUS],
                       0, 0);
}

stoker_context *stoker_create_context(stoker_engine *engine) {
    stoker_context *context = (stoker_context *)zeroed(1, sizeof(stoker_context) + 8 * (size_t)engine->state_words);
    if (!context) return NULL;
    int64_t *words = words_of(context);
    const gpu *device = engine->device;
    context->engine = engine;
    words[WORD_SERVICE] = AS_WORD(serve);
    words[WORD_KERNELS] = AS_WORD(engine->kernels);
    words[WORD_POOL] = pool_state;
    words[WORD_THREADS] = engine->threads;
    if (engine->weights) words[WORD_WEIGHTS] = words_of(engine->weights)[WORD_WEIGHTS];
    if (!device) words[WORD_STATUS] = words[WORD_DEVICE_STATUS] = AS_WORD(context->host_status);
    cursor picks = engine->picks;
    for (int64_t count = next_count(&picks, 32); count > 0; count--) {
        int64_t word = next_integer(&picks);
        words[word] = next_integer(&picks);
        picks.position += 16;
    }
    context->bindings = (binding *)zeroed((size_t)engine->tensor_count, sizeof(binding));
    if (!context->bindings || (device && (enter(device) || leave(device, attach_gpu(device, words)))))
        return stoker_free_context(context), (stoker_context *)NULL;
    for (int tensor = 0; tensor < engine->tensor_count; tensor++) {
        const tensor_entry *entry = &engine->tensors[tensor];
        context->bindings[tensor].has_shape = 1;
        words[entry->record + 1] = entry->info.rank;
        for (int axis = 0; axis < entry->info.rank; axis++)
            if ((words[entry->record + 2 + axis] = entry->info.shape[axis]) < 0)
                context->bindings[tensor].has_shape = 0;
    }
    return context;
}
