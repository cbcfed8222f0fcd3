/* The C runtime, with the further entries of core.h. */
#include "../../c/stoker.c"

#include "core.h"

enum { POINTER_CONTEXT = 1, POINTER_MEMORY_TYPE = 2, POINTER_IS_MANAGED = 8, MEMORY_TYPE_DEVICE = 2 };

core_text core_header(const stoker_engine *engine, const char *file) {
    section header = engine->file.start.header;
    core_text text = {file + header.offset, lies_within(header, engine->file.start.size) ? header.size : 0};
    return text;
}

core_text core_details(const stoker_engine *engine) {
    cursor table = engine->picks;
    int64_t picks = next_count(&table, 32);
    table.position += 32 * picks;
    blob details = next_blob(&table);
    core_text text = {details.data, details.size};
    return text;
}

int core_target(stoker_engine *engine) {
    char obstacle[MESSAGE_BYTES];
    cursor table = engine->profiles;
    read_profiles(engine, &table);
    for (int number = 0, count = (int)next_count(&table, 88); number < count; number++) {
        blob code = read_target(engine, &table, stoker_engine_device(engine), obstacle).code;
        if (code.data + code.size == engine->picks.end) return number;
    }
    return 0;
}

int core_decides_shapes(const stoker_engine *engine, int tensor) {
    return (engine->tensors[tensor].flags & DECIDES_SHAPES) != 0;
}

static void serve_listener(int64_t *words) {
    stoker_context *context = (stoker_context *)(void *)words - 1;
    const core_listener *listener = (const core_listener *)context->listener;
    int64_t request = words[WORD_REQUEST], first = words[WORD_FIRST], second = words[WORD_SECOND];
    if (request == REQUEST_CALL)
        words[WORD_REPLY] = !listener->call(listener->owner, first, words);
    else if (request == REQUEST_PAUSE)
        words[WORD_REPLY] = !listener->pause(listener->owner, first, second);
    else if (request != REQUEST_PLACE || !listener->place(listener->owner, (int)first, second))
        serve(words);
}

void core_listen(stoker_context *context, core_listener *listener) {
    context->listener = listener;
    words_of(context)[WORD_SERVICE] = AS_WORD(serve_listener);
}

int core_step(stoker_context *context, int is_stepping) {
    const gpu *device = context->engine->device;
    int64_t *words = words_of(context);
    int failed = 0;
    if (words[WORD_STEPPING] == is_stepping) return 0;
    if (enter(device)) return -1;
    for (int64_t *event = words + WORD_START_EVENT; device && event <= words + WORD_END_EVENT; event++) {
        if (*event) try_driver(device, "cuEventDestroy_v2", *event, 0, 0, 0);
        *event = 0;
        if (is_stepping) failed |= call_driver(device, "cuEventCreate", AS_WORD(event), 0, 0, 0);
    }
    words[WORD_STEPPING] = is_stepping && !failed;
    return leave(device, failed);
}

int core_is_late(const stoker_context *context, int tensor) { return context->bindings[tensor].is_late; }

int64_t core_arena_bytes(stoker_context *context) { return words_of(context)[WORD_ARENA_BYTES]; }

void core_poison(const stoker_engine *engine, int tensor, void *address, int64_t bytes, void *stream) {
    const tensor_entry *entry = &engine->tensors[tensor];
    char *filled = entry->info.is_on_host ? (char *)address : (char *)malloc((size_t)bytes);
    for (int64_t at = 0; filled && at < bytes; at += (int64_t)entry->poison.size)
        memcpy(filled + at, entry->poison.data, entry->poison.size);
    if (!filled || entry->info.is_on_host) return;
    if (!enter(engine->device)) {
        try_driver(engine->device, "cuMemcpyHtoDAsync_v2", AS_WORD(address), AS_WORD(filled), bytes, AS_WORD(stream));
        leave(engine->device, try_driver(engine->device, "cuStreamSynchronize", AS_WORD(stream), 0, 0, 0));
    }
    free(filled);
}

int core_record(const stoker_engine *engine, void *event, void *stream) {
    const gpu *device = engine->device;
    if (!device) return 0;
    return enter(device) ? -1
                         : leave(device, call_driver(device, "cuEventRecord", AS_WORD(event), AS_WORD(stream), 0, 0));
}

int core_resize(stoker_context *context, int64_t place[2], int64_t bytes) {
    return resize(context, place, bytes, SPACE_DEVICE);
}

void *core_allocate(const stoker_engine *engine, size_t bytes) {
    void *address = NULL;
    if (!engine->device) return posix_memalign(&address, 256, bytes) ? NULL : address;
    if (enter(engine->device)) return NULL;
    address = (void *)(intptr_t)allocate_on_gpu(engine->device, (int64_t)bytes);
    return leave(engine->device, 0), address;
}

void core_free(const stoker_engine *engine, void *address) {
    if (!engine->device)
        free(address);
    else if (address && !enter(engine->device))
        leave(engine->device, try_driver(engine->device, "cuMemFree_v2", AS_WORD(address), 0, 0, 0));
}

static int loaded_driver(gpu *device) {
    memset(device, 0, sizeof *device);
    device->process = getpid();
    return (device->driver = dlopen(STOKER_DRIVER, RTLD_NOW | RTLD_NOLOAD)) != NULL;
}

int core_has_driver(void) {
    gpu device;
    return loaded_driver(&device);
}

int core_current_device(void) {
    gpu device;
    int ordinal = 0;
    return loaded_driver(&device) && !try_driver(&device, "cuCtxGetDevice", AS_WORD(&ordinal), 0, 0, 0) ? ordinal : 0;
}

int core_is_on_gpu(const void *address) {
    gpu device;
    int64_t type = 0, is_managed = 0;
    if (!loaded_driver(&device)) return 0;
    try_driver(&device, "cuPointerGetAttribute", AS_WORD(&type), POINTER_MEMORY_TYPE, AS_WORD(address), 0);
    try_driver(&device, "cuPointerGetAttribute", AS_WORD(&is_managed), POINTER_IS_MANAGED, AS_WORD(address), 0);
    return type == MEMORY_TYPE_DEVICE && !is_managed;
}

int core_fetch(void *destination, const void *source, size_t bytes) {
    gpu device;
    if (!loaded_driver(&device) ||
        try_driver(&device, "cuPointerGetAttribute", AS_WORD(&device.context), POINTER_CONTEXT, AS_WORD(source), 0))
        return memcpy(destination, source, bytes), 0;
    /* Memory from a stream-ordered pool belongs to no context. */
    if ((!device.context && open_gpu(&device, -1)) || enter(&device)) return -1;
    int failed = call_driver(&device, "cuCtxSynchronize", 0, 0, 0, 0) ||
                 call_driver(&device, "cuMemcpy", AS_WORD(destination), AS_WORD(source), (int64_t)bytes, 0);
    return leave(&device, -failed);
}
