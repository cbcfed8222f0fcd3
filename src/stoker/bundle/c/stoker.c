/* The C runtime. It links an engine's code and answers its requests; the logic of a run is all in that code. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "stoker.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Each part builds on those before it. */
#include "stoker_abi.h"

#include "stoker_file.h"

#include "stoker_host.h"

#include "stoker_cuda.h"

#include "stoker_state.h"

enum { MOST_THREADS = 256 };

static int read_tensors(stoker_engine *engine, cursor *table, int are_inputs) {
    int64_t count = next_count(table, 56);
    tensor_entry *grown =
        (tensor_entry *)realloc(engine->tensors, sizeof(tensor_entry) * (size_t)(engine->tensor_count + count + 1));
    if (!grown) return fail("out of memory.");
    for (engine->tensors = grown; count > 0; count--) {
        tensor_entry *entry = &grown[engine->tensor_count++];
        memset(entry, 0, sizeof *entry);
        entry->record = entry == grown ? (int64_t)WORD_TENSORS : entry[-1].record + 2 + entry[-1].info.rank;
        entry->info.name = next_blob(table).data;
        entry->info.type = next_blob(table).data;
        entry->poison = next_blob(table);
        entry->info.element_bytes = entry->poison.size;
        entry->info.is_input = are_inputs;
        int64_t rank = next_count(table, 24);
        if (rank > STOKER_MAX_RANK || !entry->poison.size) return damaged(&engine->file, "a tensor is not valid");
        for (; entry->info.rank < rank; entry->info.rank++, next_blob(table))
            entry->info.shape[entry->info.rank] = entry->info.usual_shape[entry->info.rank] = next_integer(table);
        engine->input_count += are_inputs;
    }
    return 0;
}

static void read_profiles(stoker_engine *engine, cursor *table) {
    engine->profiles = *table;
    for (int64_t profile = 0, profiles = next_count(table, 8); profile < profiles; profile++)
        for (int64_t inputs = next_count(table, 16); inputs > 0 && !table->broken; inputs--) {
            int64_t input = next_integer(table), rank = next_count(table, 24);
            if (input < 0 || input >= engine->input_count || rank != engine->tensors[input].info.rank)
                table->broken = 1;
            for (int axis = 0; axis < rank && !table->broken; axis++) {
                int64_t usual = (next_integer(table), next_integer(table));
                next_integer(table);
                if (!profile) engine->tensors[input].info.usual_shape[axis] = usual;
            }
        }
}

static int read_links(stoker_engine *engine, cursor table);

/* The first release's directories end before these lists, which then read as empty. */
static int read_later_lists(stoker_engine *engine, cursor table) {
    engine->metadata = table;
    for (int64_t strings = 2 * next_count(&table, 32); strings > 0; strings--) next_blob(&table);
    engine->labels = table;
    for (int64_t strings = next_count(&table, 16); strings > 0; strings--) next_blob(&table);
    return read_links(engine, table);
}

typedef struct {
    const char *name, *device;
    int64_t sm, merit;
    blob code;
} target;

/* Reads a target. If it does not fit this machine, its merit is 0 and `obstacle` says why. */
static target read_target(stoker_engine *engine, cursor *table, stoker_device wanted, char *obstacle) {
    target found;
    int64_t abi = next_integer(table);
    found.name = next_blob(table).data;
    found.device = next_blob(table).data;
    const char *machine = next_blob(table).data, *missing = NULL;
    int64_t feature_count = next_count(table, 16);
    for (int64_t at = 0; at < feature_count; at++) {
        const char *name = next_blob(table).data;
        if (!processor_has(name)) missing = name;
    }
    found.sm = next_integer(table);
    found.code = next_blob(table);
    obstacle[0] = 0;
    if (wanted == (found.sm ? STOKER_CPU : STOKER_CUDA))
        append(obstacle, "another device was asked for.");
    else if (abi != ABI)
        append(obstacle, "it was made by another version of Stoker.");
    else if (strcmp(machine, MACHINE))
        append(obstacle, "it needs an %s processor, and this one is " MACHINE ".", machine);
    else if (missing)
        append(obstacle, "it needs %s, which this processor lacks.", missing);
    else if (found.sm && !engine->opened.sm && open_gpu(&engine->opened, engine->ordinal))
        append(obstacle, "%s", last_error);
    else if (found.sm && found.sm != engine->opened.sm && (found.sm >= 90 || found.sm > engine->opened.sm))
        append(obstacle, "it needs an sm_%d GPU, and this one is sm_%d.", (int)found.sm, engine->opened.sm);
    found.merit = obstacle[0] ? 0 : 1 + feature_count + 1000 * (found.sm & 0xFFFF);
    return found;
}

static const char *fitting_board(int sm) {
    return sm == 53   ? "jetson-nano"
           : sm == 62 ? "jetson-tx2"
           : sm == 72 ? "jetson-xavier"
           : sm == 87 ? "jetson-orin"
                      : NULL;
}

/* Prefers a GPU to the CPU, and newer instructions to older. */
static int choose_target(stoker_engine *engine, cursor *table, stoker_device wanted, blob *code) {
    char reasons[MESSAGE_BYTES] = "", obstacle[MESSAGE_BYTES];
    target best = {"", "", 0, 0, {"", 0}};
    for (int64_t count = next_count(table, 88); count > 0; count--) {
        target found = read_target(engine, table, wanted, obstacle);
        if (found.merit > best.merit) best = found;
        if (!found.merit)
            append(reasons, "\n  Its %s code for %s does not fit: %s", found.device, found.name, obstacle);
        if (!found.merit && found.sm && wanted == STOKER_AUTO && !engine->warning[0])
            append(engine->warning, "The engine runs on the CPU. Its code for %s does not fit: %s", found.name,
                   obstacle);
    }
    if (table->broken) return damaged(&engine->file, "its directory is not valid");
    if (best.sm) engine->device = &engine->opened, engine->warning[0] = 0;
    *code = best.code;
    if (best.merit) return 0;
    int sm = engine->opened.sm;
    const char *processor = strcmp(MACHINE, "x86_64") ? MACHINE : processor_has("avx2") ? "x86-64-v3" : "x86-64";
    fail("'%s' cannot run on this machine.%s\n  Build it for this machine: stoker build MODEL --target ",
         engine->file.path, reasons);
    if (sm && !fitting_board(sm))
        append(last_error, "sm_%d", sm);
    else
        append(last_error, "%s", sm ? fitting_board(sm) : processor);
    return -1;
}

static int load_kernels(stoker_engine *engine, cursor *table) {
    int64_t count = next_count(table, 56);
    if (!(engine->kernels = (int64_t *)zeroed((size_t)count, 8)) ||
        !(engine->modules = (int64_t *)zeroed((size_t)count, 8)))
        return -1;
    while (engine->kernel_count < count) {
        int64_t at = engine->kernel_count++;
        const char *name = next_blob(table).data;
        blob cubin = next_blob(table), ptx = next_blob(table);
        int64_t shared = next_integer(table);
        if (ptx.size && engine->device) {
            if (load_kernel(engine->device, name, cubin, ptx, shared, engine->modules + at, engine->kernels + at))
                return -1;
        } else if (!strcmp(name, NAME_LIBRARY)) {
            continue; /* With a null entry, the plan takes the generated kernels that stand behind the library. */
        } else if (!(engine->kernels[at] = exported(&engine->code, name))) {
            return damaged(&engine->file, "a kernel is missing");
        }
    }
    return 0;
}

/* On a stream of its own: the default one may not be used while a blocking stream is being captured. */
static int set_up(stoker_context *weights, entry_point setup) {
    const gpu *device = weights->engine->device;
    int64_t *words = words_of(weights);
    if (enter(device)) return -1;
    if (device && call_driver(device, "cuStreamCreate", AS_WORD(words + WORD_STREAM), STREAM_NON_BLOCKING, 0, 0))
        return leave(device, -1);
    int failed = conclude(weights, setup(words));
    if (device) try_driver(device, "cuStreamDestroy_v2", words[WORD_STREAM], 0, 0, 0);
    return leave(device, failed);
}

static int load_code(stoker_engine *engine, cursor *table) {
    const tensor_entry *end = engine->tensors + engine->tensor_count;
    engine->state_words = next_integer(table);
    if (next_count(table, 8) != engine->tensor_count || engine->state_words > 1 << 28 ||
        engine->state_words < (engine->tensor_count ? end[-1].record + 2 + end[-1].info.rank : (int64_t)WORD_TENSORS))
        return damaged(&engine->file, "its code does not fit its tensors");
    for (tensor_entry *entry = engine->tensors; entry < end; entry++) {
        entry->flags = next_integer(table);
        entry->info.in_place_input = (int)(entry->flags >> IN_PLACE_SHIFT) - 1;
        entry->info.is_on_host = !engine->device || entry->flags & ON_HOST;
    }
    if (load_pool(table)) return -1;
    int64_t objects = next_count(table, 16);
    if (link_library(&engine->code, table, objects, pool_entry) || enter(engine->device) ||
        leave(engine->device, load_kernels(engine, table)))
        return -1;
    int64_t messages = next_count(table, 24);
    for (engine->messages = *table; messages > 0; messages--) next_integer(table), next_blob(table);
    engine->picks = *table;
    entry_point setup = (entry_point)exported(&engine->code, NAME_SETUP);
    engine->shapes = (entry_point)exported(&engine->code, NAME_SHAPES);
    engine->run = (entry_point)exported(&engine->code, NAME_RUN);
    engine->close = (entry_point)exported(&engine->code, NAME_CLOSE);
    if (table->broken || !setup || !engine->shapes || !engine->run || !engine->close)
        return damaged(&engine->file, "its code is not whole");
    if (!(engine->weights = stoker_create_context(engine))) return -1;
    return set_up(engine->weights, setup);
}

static int load_engine(stoker_engine *engine, const char *path, stoker_device device) {
    const section *where = &engine->file.start.directory;
    if (open_file(&engine->file, path) || !(engine->directory = (char *)zeroed(where->size, 1)) ||
        read_at(&engine->file, engine->directory, where->offset, where->size))
        return -1;
    blob directory = {engine->directory, where->size}, code;
    cursor table = cursor_over(directory);
    if (read_tensors(engine, &table, 1) || read_tensors(engine, &table, 0)) return -1;
    read_profiles(engine, &table);
    if (choose_target(engine, &table, device, &code)) return -1;
    if (read_later_lists(engine, table)) return -1;
    table = cursor_over(code);
    return load_code(engine, &table);
}

static stoker_engine *load(const char *path, const blob *memory, stoker_device device, int ordinal, int threads) {
    if (!path || threads < 0 || threads > MOST_THREADS)
        return fail("stoker_load takes a path, and from 0 to %d threads.", MOST_THREADS), (stoker_engine *)NULL;
    stoker_engine *engine = (stoker_engine *)zeroed(1, sizeof(stoker_engine));
    if (!engine) return NULL;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    engine->seed = ((int64_t)now.tv_sec * 1000000000 + now.tv_nsec) ^ (int64_t)getpid() << 40;
    engine->ordinal = ordinal;
    if (memory) engine->file.memory = *memory;
    engine->threads = threads ? threads : default_threads();
    int failed = load_engine(engine, path, device);
    forget_objects(&engine->code);
    if (engine->file.descriptor >= 0) close(engine->file.descriptor);
    return failed ? (stoker_free_engine(engine), (stoker_engine *)NULL) : engine;
}

stoker_engine *stoker_load(const char *path, stoker_device device, int threads) {
    return load(path, NULL, device, -1, threads);
}

stoker_engine *stoker_load_from_memory(const void *data, size_t bytes, stoker_device device, int threads) {
    blob memory = {data ? (const char *)data : "", data ? bytes : 0};
    return load("the engine in memory", &memory, device, -1, threads);
}

stoker_engine *stoker_load_on_gpu(const char *path, int ordinal) {
    if (ordinal < 0) return fail("GPUs are numbered from 0, not %d.", ordinal), (stoker_engine *)NULL;
    return load(path, NULL, STOKER_CUDA, ordinal, 0);
}

void stoker_free_engine(stoker_engine *engine) {
    if (!engine) return;
    stoker_free_context(engine->weights);
    if (engine->device && !enter(engine->device)) {
        for (int64_t at = 0; at < engine->kernel_count; at++)
            if (engine->modules[at]) try_driver(engine->device, "cuModuleUnload", engine->modules[at], 0, 0, 0);
        leave(engine->device, 0);
    }
    if (engine->code.image) munmap(engine->code.image, engine->code.size);
    free(engine->kernels);
    free(engine->modules);
    free(engine->links);
    free(engine->tensors);
    free(engine->directory);
    free(engine);
}

stoker_device stoker_engine_device(const stoker_engine *engine) { return engine->device ? STOKER_CUDA : STOKER_CPU; }

/* The first string of an item, in a list whose items have `fields` strings each, or NULL. */
static const char *listed_string(cursor list, int fields, int64_t item) {
    if (item < 0 || item >= next_count(&list, 16 * fields)) return NULL;
    for (int64_t skipped = 0; skipped < item * fields; skipped++) next_blob(&list);
    return next_blob(&list).data;
}

const char *stoker_metadata_key(const stoker_engine *engine, int entry) {
    return listed_string(engine->metadata, 2, entry);
}

const char *stoker_metadata(const stoker_engine *engine, const char *key) {
    cursor list = engine->metadata;
    for (int64_t entries = key ? next_count(&list, 32) : 0; entries > 0; entries--) {
        const char *name = next_blob(&list).data, *value = next_blob(&list).data;
        if (!strcmp(name, key)) return value;
    }
    return NULL;
}

const char *stoker_label(const stoker_engine *engine, int number) { return listed_string(engine->labels, 1, number); }

const char *stoker_engine_warning(const stoker_engine *engine) { return engine->warning[0] ? engine->warning : NULL; }

int stoker_tensor_count(const stoker_engine *engine) { return engine->tensor_count; }

const stoker_tensor *stoker_tensor_at(const stoker_engine *engine, int tensor) {
    if (tensor >= 0 && tensor < engine->tensor_count) return &engine->tensors[tensor].info;
    fail("there is no tensor %d: the engine has %d.", tensor, engine->tensor_count);
    return NULL;
}

int stoker_find_tensor(const stoker_engine *engine, const char *name) {
    for (int tensor = 0; tensor < engine->tensor_count; tensor++)
        if (!strcmp(engine->tensors[tensor].info.name, name)) return tensor;
    return fail("the model has no tensor named '%s'.", name);
}

static int64_t *shape_of(stoker_context *context, int64_t tensor) {
    return words_of(context) + context->engine->tensors[tensor].record + 2;
}

/* -1 while an axis is not known. Sizes too large for any memory stop at 2^56. */
static int64_t bytes_of(stoker_context *context, int tensor) {
    const stoker_tensor *info = &context->engine->tensors[tensor].info;
    const int64_t *shape = shape_of(context, tensor), most = (int64_t)1 << 56;
    int64_t bytes = (int64_t)info->element_bytes;
    for (int axis = 0; axis < info->rank; axis++) {
        if (shape[axis] < 0) return -1;
        bytes = shape[axis] && bytes > most / shape[axis] ? most : bytes * shape[axis];
    }
    return bytes;
}

/* The tensor, unless it is a sequence's own. */
static const stoker_tensor *settable(stoker_context *context, int tensor) {
    const stoker_tensor *info = stoker_tensor_at(context->engine, tensor);
    if (!info || !info->is_state || !context->capacity) return info;
    fail("'%s' is state, which the sequence keeps by itself.", info->name);
    return NULL;
}

int stoker_set_shape(stoker_context *context, int tensor, const int64_t *shape, int rank) {
    const stoker_tensor *info = settable(context, tensor);
    if (!info) return -1;
    if (!info->is_input) return fail("'%s' is an output, whose shape follows from the inputs'.", info->name);
    if (rank != info->rank) return fail("input '%s' is given %d axes, and needs %d.", info->name, rank, info->rank);
    for (int axis = 0; axis < rank; axis++)
        if (shape[axis] < 0 || (info->shape[axis] >= 0 && shape[axis] != info->shape[axis]))
            return fail("axis %d of input '%s' cannot be %lld: the engine takes %lld, where -1 is any size.", axis,
                        info->name, (long long)shape[axis], (long long)info->shape[axis]);
    for (int axis = 0; axis < rank; axis++) {
        if (shape_of(context, tensor)[axis] != shape[axis]) context->is_resolved = 0;
        shape_of(context, tensor)[axis] = shape[axis];
    }
    context->bindings[tensor].has_shape = 1;
    return 0;
}

static int check_profiles(stoker_context *context) {
    cursor table = context->engine->profiles;
    int failed = 0;
    for (int64_t profile = 0, profiles = next_count(&table, 8); profile < profiles; profile++) {
        failed = 0;
        for (int64_t inputs = next_count(&table, 16); inputs > 0; inputs--)
            for (int64_t input = next_integer(&table), rank = next_integer(&table), axis = 0; axis < rank; axis++) {
                long long least = next_integer(&table), most = (next_integer(&table), next_integer(&table));
                long long size = shape_of(context, input)[axis];
                if (size < least || size > most)
                    failed =
                        fail("axis %d of input '%s' is %lld, and optimization profile %d allows %lld to %lld.",
                             (int)axis, context->engine->tensors[input].info.name, size, (int)profile, least, most);
            }
        if (!failed) break;
    }
    return failed;
}

static int check_input(stoker_context *context, int tensor, int needs_values) {
    const binding *bound = &context->bindings[tensor];
    const char *name = context->engine->tensors[tensor].info.name;
    int64_t bytes = bytes_of(context, tensor);
    if (!bound->has_shape) return fail("the shape of input '%s' has not been set.", name);
    if (!needs_values) return 0;
    if (!bound->given && bytes > bound->own[1])
        return fail("input '%s' has not been written at this shape, or given an address.", name);
    return place_tensor(context, tensor, bytes);
}

static int settle_state(stoker_context *context);

static int resolve_shapes(stoker_context *context) {
    const stoker_engine *engine = context->engine;
    if (context->is_resolved) return 0;
    if (context->capacity && settle_state(context)) return -1;
    for (int tensor = 0; tensor < engine->input_count; tensor++)
        if (check_input(context, tensor, engine->tensors[tensor].flags & DECIDES_SHAPES)) return -1;
    if (check_profiles(context) || conclude(context, engine->shapes(words_of(context)))) return -1;
    for (int tensor = engine->input_count; tensor < engine->tensor_count; tensor++)
        context->bindings[tensor].is_late = bytes_of(context, tensor) < 0;
    context->is_resolved = 1;
    return 0;
}

int stoker_get_shape(stoker_context *context, int tensor, int64_t *shape) {
    const stoker_tensor *info = stoker_tensor_at(context->engine, tensor);
    if (!info || (info->is_input ? check_input(context, tensor, 0) : resolve_shapes(context))) return -1;
    for (int axis = 0; axis < info->rank; axis++) shape[axis] = shape_of(context, tensor)[axis];
    return info->rank;
}

int64_t stoker_get_bytes(stoker_context *context, int tensor) {
    int64_t shape[STOKER_MAX_RANK];
    if (stoker_get_shape(context, tensor, shape) < 0) return -1;
    int64_t bytes = bytes_of(context, tensor);
    return bytes < 0 ? fail("the size of '%s' is known only after a run.", context->engine->tensors[tensor].info.name)
                     : bytes;
}

int stoker_set_address(stoker_context *context, int tensor, void *address, size_t capacity) {
    const stoker_tensor *info = settable(context, tensor);
    if (!info) return -1;
    if ((uintptr_t)address % info->element_bytes)
        return fail("the address of '%s' must be a multiple of %d.", info->name, (int)info->element_bytes);
    context->bindings[tensor].given = AS_WORD(address);
    context->bindings[tensor].capacity = capacity > (size_t)INT64_MAX ? INT64_MAX : (int64_t)capacity;
    if (context->engine->tensors[tensor].flags & DECIDES_SHAPES) context->is_resolved = 0;
    return 0;
}

static int transfer(stoker_context *context, int tensor, void *host, int64_t bytes, void *stream, int is_write) {
    const gpu *device = context->engine->device;
    int64_t address = words_of(context)[context->engine->tensors[tensor].record];
    if (!bytes) return 0;
    if (context->engine->tensors[tensor].info.is_on_host) {
        memcpy(is_write ? (void *)(intptr_t)address : host, is_write ? host : (void *)(intptr_t)address, (size_t)bytes);
        return 0;
    }
    if (enter(device)) return -1;
    return leave(
        device, is_write ? call_driver(device, "cuMemcpyHtoDAsync_v2", address, AS_WORD(host), bytes, AS_WORD(stream))
                         : call_driver(device, "cuMemcpyDtoHAsync_v2", AS_WORD(host), address, bytes, AS_WORD(stream)));
}

/* The tensor's size, once it has a place and is known to fit `offered` bytes. */
static int64_t prepare_transfer(stoker_context *context, int tensor, size_t offered, void *stream) {
    int64_t bytes = settable(context, tensor) ? stoker_get_bytes(context, tensor) : -1;
    if (bytes < 0) return -1;
    if ((uint64_t)bytes > offered)
        return fail("'%s' has %lld bytes, not %lld.", context->engine->tensors[tensor].info.name, (long long)bytes,
                    (long long)offered);
    words_of(context)[WORD_STREAM] = AS_WORD(stream);
    return place_tensor(context, tensor, bytes) ? -1 : bytes;
}

int stoker_write(stoker_context *context, int tensor, const void *source, size_t bytes, void *stream) {
    int64_t count = prepare_transfer(context, tensor, bytes, stream);
    if (count < 0) return -1;
    if (context->engine->tensors[tensor].flags & DECIDES_SHAPES) context->is_resolved = 0;
    return transfer(context, tensor, (void *)(uintptr_t)source, count, stream, 1);
}

int stoker_read(stoker_context *context, int tensor, void *destination, size_t bytes, void *stream) {
    int64_t count = prepare_transfer(context, tensor, bytes, stream);
    return count < 0 || transfer(context, tensor, destination, count, stream, 0) ? -1
                                                                                 : stoker_synchronize(context, stream);
}

static int await_stream(const gpu *device, void *stream) {
    if (!device) return 0;
    return enter(device) ? -1 : leave(device, call_driver(device, "cuStreamSynchronize", AS_WORD(stream), 0, 0, 0));
}

static int lies_in_an_input(stoker_context *context, int64_t start, int64_t bytes) {
    for (const binding *input = context->bindings; input < context->bindings + context->engine->input_count; input++) {
        int64_t size = bytes_of(context, (int)(input - context->bindings));
        if (input->given && input->given < start + bytes && start < input->given + (size > 0 ? size : 1)) return 1;
    }
    return 0;
}

/* Fills each output whose size is known, and keeps the error that led here. A refused run leaves the inputs whole. */
static int poison_outputs(stoker_context *context, void *stream) {
    char error[MESSAGE_BYTES];
    memcpy(error, last_error, sizeof error);
    for (int tensor = context->engine->input_count; tensor < context->engine->tensor_count; tensor++) {
        const binding *bound = &context->bindings[tensor];
        blob element = context->engine->tensors[tensor].poison;
        int64_t bytes = bytes_of(context, tensor), room = bound->given ? bound->capacity : bound->own[1];
        if (context->capacity && context->engine->tensors[tensor].info.is_state) continue;
        if (!context->has_started && bound->given && lies_in_an_input(context, bound->given, bytes)) continue;
        char *filled = bytes > 0 && bytes <= room ? (char *)malloc((size_t)bytes) : NULL;
        for (int64_t at = 0; filled && at < bytes; at += (int64_t)element.size)
            memcpy(filled + at, element.data, element.size);
        if (filled && !place_tensor(context, tensor, bytes) && !transfer(context, tensor, filled, bytes, stream, 1))
            await_stream(context->engine->device, stream);
        free(filled);
    }
    memcpy(last_error, error, sizeof error);
    return -1;
}

/* Reports a fault that a GPU's kernel has left, once every kernel has seen it. */
static int take_fault(stoker_context *context, void *stream) {
    int64_t fault = *status_of(context);
    if (!fault) return 0;
    if (await_stream(context->engine->device, stream)) return -1;
    *status_of(context) = 0;
    return conclude(context, fault);
}

static int launch(stoker_context *context, void *stream) {
    const stoker_engine *engine = context->engine;
    words_of(context)[WORD_STREAM] = AS_WORD(stream);
    context->has_started = 0;
    for (int tensor = 0; tensor < engine->input_count; tensor++) {
        if (engine->tensors[tensor].flags & DECIDES_SHAPES) context->is_resolved = 0;
        if (check_input(context, tensor, 1)) return -1;
    }
    if (check_process(engine->device) || take_fault(context, stream) || resolve_shapes(context)) return -1;
    for (int tensor = engine->input_count; tensor < engine->tensor_count; tensor++)
        if (!context->bindings[tensor].is_late && place_tensor(context, tensor, bytes_of(context, tensor))) return -1;
    context->has_started = 1;
    return conclude(context, engine->run(words_of(context)));
}

#include "stoker_sequence.h"

int stoker_enqueue(stoker_context *context, void *stream) {
    for (int64_t at = 0; !context->capacity && at < context->engine->link_count; at++)
        if (context->engine->links[at].length >= 0 || context->engine->links[at].undo >= 0)
            return fail("the engine keeps its KV cache itself, so it runs in a context from stoker_create_sequence.");
    if (__atomic_exchange_n(&context->is_busy, 1, __ATOMIC_ACQUIRE))
        return fail("the context is in use by another thread. Give each thread a context of its own.");
    int result =
        (context->capacity ? step(context, stream) : launch(context, stream)) ? poison_outputs(context, stream) : 0;
    __atomic_store_n(&context->is_busy, 0, __ATOMIC_RELEASE);
    return result;
}

int stoker_synchronize(stoker_context *context, void *stream) {
    if (await_stream(context->engine->device, stream)) return -1;
    return take_fault(context, stream) ? poison_outputs(context, stream) : 0;
}
