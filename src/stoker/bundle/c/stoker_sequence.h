/* Private to stoker.c: sequences, which are contexts that carry the engine's state. runtime/carried.py says how. */

static int read_links(stoker_engine *engine, cursor table) {
    int64_t count = next_count(&table, 64), inputs = engine->input_count, tensors = engine->tensor_count;
    if (!(engine->links = (state_link *)zeroed((size_t)count, sizeof(state_link)))) return -1;
    for (state_link *link = engine->links; engine->link_count < count; engine->link_count++, link++) {
        link->input = (int)next_integer(&table), link->output = (int)next_integer(&table);
        link->undo = (int)next_integer(&table), link->length = (int)next_integer(&table);
        int64_t rank = (next_integer(&table), next_blob(&table), next_count(&table, 16));
        int fits = link->input >= 0 && link->input < inputs && link->output >= inputs && link->output < tensors &&
                   link->undo < tensors && rank == engine->tensors[link->input].info.rank &&
                   rank == engine->tensors[link->output].info.rank;
        for (int axis = 0; fits && axis < rank; axis++) {
            int64_t source = link->starts[axis][0] = next_integer(&table),
                    at = link->starts[axis][1] = next_integer(&table);
            fits = at >= 0 && (source < 0 || (source < inputs && at < engine->tensors[source].info.rank));
        }
        if (!fits) return damaged(&engine->file, "its state does not fit its tensors");
        engine->tensors[link->input].info.is_state = engine->tensors[link->output].info.is_state = 1;
        if (link->undo >= 0) engine->tensors[link->undo].info.is_state = 1;
    }
    engine->capacity = next_integer(&table);
    return 0;
}

static int is_in_place(const stoker_engine *engine, const state_link *link) {
    return (link->length >= 0 || link->undo >= 0) && engine->tensors[link->output].info.in_place_input == link->input;
}

static int fill(stoker_context *context, int tensor, int byte) {
    const gpu *device = context->engine->device;
    int64_t bytes = bytes_of(context, tensor), *words = words_of(context);
    if (place_tensor(context, tensor, bytes)) return -1;
    int64_t address = words[context->engine->tensors[tensor].record];
    if (!device) return memset((void *)(intptr_t)address, byte, (size_t)bytes), 0;
    if (!bytes) return 0;
    return enter(device)
               ? -1
               : leave(device, call_driver(device, "cuMemsetD8Async", address, byte, bytes, words[WORD_STREAM]));
}

/* New pages are zero, and take no memory until a cache has grown into them. */
static int clear(stoker_context *context, int tensor) {
    int64_t bytes = bytes_of(context, tensor), *own = context->bindings[tensor].own;
    if (context->engine->device || bytes < 1 << 16) return fill(context, tensor, 0);
    if (resize(context, own, bytes, SPACE_HOST)) return -1;
    madvise((void *)(intptr_t)own[0], (size_t)bytes, MADV_NOHUGEPAGE);
    return place_tensor(context, tensor, bytes);
}

static int start_state(stoker_context *context) {
    const stoker_engine *engine = context->engine;
    for (int tensor = 0; tensor < engine->input_count; tensor++)
        if (!engine->tensors[tensor].info.is_state && check_input(context, tensor, 0)) return -1;
    for (const state_link *link = engine->links; link < engine->links + engine->link_count; link++) {
        for (int axis = 0; axis < engine->tensors[link->input].info.rank; axis++) {
            int64_t source = link->starts[axis][0], value = link->starts[axis][1];
            shape_of(context, link->input)[axis] = source == START_CAPACITY ? context->capacity
                                                   : source < 0             ? value
                                                                            : shape_of(context, source)[value];
        }
        context->bindings[link->input].has_shape = 1;
        if (clear(context, link->input)) return -1;
        if (!is_in_place(engine, link)) continue;
        context->bindings[link->output].given = context->bindings[link->input].own[0];
        context->bindings[link->output].capacity = context->bindings[link->input].own[1];
    }
    return await_stream(engine->device, (void *)(intptr_t)words_of(context)[WORD_STREAM]);
}

/* A step's results become the state only when shapes are next resolved, since until then its outputs may be read. */
static int settle_state(stoker_context *context) {
    const stoker_engine *engine = context->engine;
    if (!context->has_stepped) return start_state(context);
    for (const state_link *link = engine->links; context->has_result && link < engine->links + engine->link_count;
         link++) {
        if (is_in_place(engine, link)) continue;
        int64_t *old = context->bindings[link->input].own, *made = context->bindings[link->output].own, spare[2];
        memcpy(spare, old, sizeof spare), memcpy(old, made, sizeof spare), memcpy(made, spare, sizeof spare);
        memcpy(shape_of(context, link->input), shape_of(context, link->output),
               8 * (size_t)engine->tensors[link->input].info.rank);
    }
    context->has_result = 0;
    return 0;
}

static int check_next_state(stoker_context *context) {
    const stoker_engine *engine = context->engine;
    for (const state_link *link = engine->links; link < engine->links + engine->link_count; link++) {
        const stoker_tensor *info = &engine->tensors[link->input].info;
        for (int axis = 0; axis < info->rank; axis++) {
            long long size = shape_of(context, link->output)[axis];
            if (link->starts[axis][0] == START_GROWING && size > context->capacity)
                return fail(
                    "the sequence is full: '%s' would have %lld positions, and its capacity is %lld. Reset it, "
                    "or create one with a larger capacity.",
                    info->name, size, (long long)context->capacity);
            if (info->shape[axis] >= 0 && size != info->shape[axis])
                return fail("axis %d of the next '%s' would be %lld, and must be %lld.", axis, info->name, size,
                            (long long)info->shape[axis]);
        }
    }
    return 0;
}

/* Puts back what a failed step has overwritten in a cache, from its log. */
static void roll_back(stoker_context *context, const state_link *link, void *stream) {
    const gpu *device = context->engine->device;
    size_t element = context->engine->tensors[link->input].info.element_bytes;
    int64_t logged = bytes_of(context, link->undo), bytes = bytes_of(context, link->input);
    int64_t *log = (int64_t *)malloc((size_t)logged + 1);
    char *cache = device ? (char *)malloc((size_t)bytes + 1) : (char *)(intptr_t)context->bindings[link->input].own[0];
    if (log && cache && !transfer(context, link->undo, log, logged, stream, 0) &&
        !(device && transfer(context, link->input, cache, bytes, stream, 0)) && !await_stream(device, stream)) {
        for (int64_t at = 0; at < logged / 8; at++)
            if (log[at] >= 0) memcpy(cache + (size_t)(log[at] >> UNDO_SHIFT) * element, log + at, element);
        if (device && !transfer(context, link->input, cache, bytes, stream, 1)) await_stream(device, stream);
    }
    free(log);
    if (device) free(cache);
}

static int step(stoker_context *context, void *stream) {
    const stoker_engine *engine = context->engine;
    const state_link *link, *end = engine->links + engine->link_count;
    char error[MESSAGE_BYTES];
    words_of(context)[WORD_STREAM] = AS_WORD(stream);
    context->has_started = 0;
    if (context->has_result) context->is_resolved = 0;
    if (check_process(engine->device) || resolve_shapes(context)) return -1;
    for (link = engine->links; link < end; link++)
        if (link->undo >= 0 && fill(context, link->undo, 0xFF)) return -1;
    if (!launch(context, stream) && !await_stream(engine->device, stream) && !take_fault(context, stream) &&
        !check_next_state(context))
        return context->has_stepped = context->has_result = 1, 0;
    memcpy(error, last_error, sizeof error);
    await_stream(engine->device, stream);
    *status_of(context) = 0;
    for (link = engine->links; link < end; link++)
        if (link->undo >= 0 && is_in_place(engine, link)) roll_back(context, link, stream);
    memcpy(last_error, error, sizeof error);
    return -1;
}

int stoker_has_state(const stoker_engine *engine) { return engine->link_count > 0; }

stoker_context *stoker_create_sequence(stoker_engine *engine, int64_t capacity) {
    if (!engine->link_count)
        return fail("the engine has no state. Build it with --state OUTPUT=INPUT or --state auto."),
               (stoker_context *)NULL;
    if (capacity < 0 || capacity > (int64_t)1 << 40)
        return fail("a capacity is a positive number, or 0 for the engine's own."), (stoker_context *)NULL;
    stoker_context *context = stoker_create_context(engine);
    if (!context) return NULL;
    context->capacity = capacity ? capacity : engine->capacity;
    words_of(context)[WORD_UNATTENDED] = 0;
    return context;
}

int stoker_step(stoker_context *context, void *stream) {
    if (!context->capacity) return fail("stoker_step takes a context from stoker_create_sequence.");
    return stoker_enqueue(context, stream);
}

void stoker_reset(stoker_context *context) { context->has_stepped = context->has_result = context->is_resolved = 0; }

int64_t stoker_sequence_length(stoker_context *context) {
    const stoker_engine *engine = context->engine;
    const state_link *cache = engine->links, *end = cache + engine->link_count, *counter = engine->links;
    while (cache < end && cache->length < 0) cache++;
    while (cache < end && counter < end && counter->input != cache->length) counter++;
    if (cache == end || counter == end || !context->has_stepped) return 0;
    return shape_of(context, context->has_result ? counter->output : counter->input)[1];
}
