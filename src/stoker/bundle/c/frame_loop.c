/* Runs an engine frame after frame, as a camera's program would. It compiles as C and as C++.
 *
 *     frame_loop ENGINE [--frames N] [--device cpu|cuda] [--shape NAME=1x3x224x224] [--input NAME=FILE] [--save FOLDER]
 *                       [--seed N]
 *
 * An input's file holds its raw elements; one without a file is zeros. --save writes the last frame's outputs as
 * FOLDER/0.bin, FOLDER/1.bin and so on. With --seed, random operators draw the same numbers in every frame.
 * With an engine that has state, every frame is the first step of a sequence.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "stoker.h"

typedef struct {
    void *data;
    size_t bytes;
} buffer;

static int complain(const char *message, const char *subject) {
    return fprintf(stderr, "frame_loop: %s%s\n", message, subject), 1;
}

static int report(void) { return complain(stoker_last_error(), ""); }

/* The value of `--option VALUE`, or with a name that of `--option NAME=VALUE`. */
static const char *option(char **arguments, const char *flag, const char *name) {
    size_t length = name ? strlen(name) : 0;
    for (; arguments[0]; arguments += 2)
        if (!strcmp(arguments[0], flag) &&
            (!name || (!strncmp(arguments[1], name, length) && arguments[1][length] == '=')))
            return arguments[1] + (name ? length + 1 : 0);
    return NULL;
}

static int check_options(const stoker_engine *engine, char **arguments) {
    for (; arguments[0]; arguments += 2) {
        char *pair[] = {arguments[0], arguments[1], NULL};
        int is_known = option(pair, "--frames", NULL) || option(pair, "--device", NULL) ||
                       option(pair, "--save", NULL) || option(pair, "--seed", NULL);
        for (int tensor = 0; tensor < stoker_tensor_count(engine); tensor++) {
            const stoker_tensor *info = stoker_tensor_at(engine, tensor);
            is_known |= info->is_input && (option(pair, "--shape", info->name) || option(pair, "--input", info->name));
        }
        if (!is_known) return complain("no such option or input: ", arguments[strchr(arguments[1], '=') != NULL]);
    }
    return 0;
}

static int fit(stoker_context *context, int tensor, buffer *memory) {
    int64_t bytes = stoker_get_bytes(context, tensor);
    if (bytes < 0) return report();
    if (memory->data && memory->bytes == (size_t)bytes) return 0;
    free(memory->data);
    memory->data = calloc((memory->bytes = (size_t)bytes) + 1, 1);
    return memory->data ? 0 : complain("out of memory", "");
}

static int prepare_input(stoker_context *context, int tensor, const stoker_tensor *info, char **arguments,
                         buffer *memory) {
    int64_t shape[STOKER_MAX_RANK];
    const char *text = option(arguments, "--shape", info->name), *path = option(arguments, "--input", info->name);
    int rank = text ? 0 : info->rank;
    if (info->is_state) return 0;
    for (int axis = 0; axis < rank; axis++) shape[axis] = info->usual_shape[axis] < 0 ? 1 : info->usual_shape[axis];
    for (; text && *text && rank < STOKER_MAX_RANK; text += strcspn(text, "x"), text += *text == 'x')
        shape[rank++] = strtoll(text, NULL, 10);
    if (stoker_set_shape(context, tensor, shape, rank)) return report();
    if (fit(context, tensor, memory)) return 1;
    if (!path) return 0;
    FILE *file = fopen(path, "rb");
    int fits = file && fread(memory->data, 1, memory->bytes + 1, file) == memory->bytes;
    if (file) fclose(file);
    return fits ? 0 : complain("this file is missing, or does not have its input's size: ", path);
}

static int run_frame(const stoker_engine *engine, stoker_context *context, buffer *memory) {
    int tensor = 0, count = stoker_tensor_count(engine);
    if (stoker_has_state(engine)) stoker_reset(context);
    /* A real program puts the next picture into its input's buffer here. */
    for (; tensor < count && stoker_tensor_at(engine, tensor)->is_input; tensor++)
        if (!stoker_tensor_at(engine, tensor)->is_state &&
            stoker_write(context, tensor, memory[tensor].data, memory[tensor].bytes, NULL))
            return report();
    if (stoker_enqueue(context, NULL)) return report();
    for (; tensor < count; tensor++) {
        if (stoker_tensor_at(engine, tensor)->is_state) continue;
        if (fit(context, tensor, &memory[tensor])) return 1;
        if (stoker_read(context, tensor, memory[tensor].data, memory[tensor].bytes, NULL)) return report();
    }
    return 0;
}

static int show_output(stoker_context *context, int tensor, const stoker_tensor *info, buffer memory,
                       const char *folder, int number) {
    int64_t shape[STOKER_MAX_RANK];
    char path[4096];
    if (info->is_state) return 0;
    printf("%s: %s [", info->name, info->type);
    for (int axis = 0, rank = stoker_get_shape(context, tensor, shape); axis < rank; axis++)
        printf("%s%lld", axis ? ", " : "", (long long)shape[axis]);
    printf("]\n");
    if (!folder) return 0;
    snprintf(path, sizeof path, "%s/%d.bin", folder, number);
    FILE *file = fopen(path, "wb");
    int is_written = file && fwrite(memory.data, 1, memory.bytes, file) == memory.bytes;
    return file && !fclose(file) && is_written ? 0 : complain("cannot write ", path);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static int loop(const stoker_engine *engine, stoker_context *context, char **arguments, buffer *memory) {
    const char *given = option(arguments, "--frames", NULL), *seed = option(arguments, "--seed", NULL);
    long frames = given ? strtol(given, NULL, 10) : 100;
    int inputs = 0, count = stoker_tensor_count(engine);
    if (frames < 1) return complain("--frames must be a positive number, not ", given);
    for (; inputs < count && stoker_tensor_at(engine, inputs)->is_input; inputs++)
        if (prepare_input(context, inputs, stoker_tensor_at(engine, inputs), arguments, &memory[inputs])) return 1;
    if (run_frame(engine, context, memory)) return 1; /* The first frame allocates memory, and is not timed. */
    double start = seconds();
    for (long frame = 0; frame < frames; frame++) {
        if (seed) stoker_seed(context, strtoull(seed, NULL, 10));
        if (run_frame(engine, context, memory)) return 1;
    }
    double each = (seconds() - start) / (double)frames;
    for (int tensor = inputs; tensor < count; tensor++)
        if (show_output(context, tensor, stoker_tensor_at(engine, tensor), memory[tensor],
                        option(arguments, "--save", NULL), tensor - inputs))
            return 1;
    printf("%ld frames on the %s, %.3f ms each\n", frames, stoker_engine_device(engine) == STOKER_CUDA ? "GPU" : "CPU",
           each * 1e3);
    return 0;
}

int main(int count, char **arguments) {
    const char *device = count >= 2 && count % 2 == 0 ? option(arguments + 2, "--device", NULL) : "";
    int ordinal = -1;
    char extra;
    if (device && strcmp(device, "cpu") && strcmp(device, "cuda") &&
        (sscanf(device, "cuda:%9d%c", &ordinal, &extra) != 1 || ordinal < 0)) {
        fputs(
            "usage: frame_loop ENGINE [--frames N] [--device cpu|cuda|cuda:N] [--shape NAME=1x3x224x224] "
            "[--input NAME=FILE] [--save FOLDER] [--seed N]\n",
            stderr);
        return 2;
    }
    stoker_device kind = !device ? STOKER_AUTO : strcmp(device, "cpu") ? STOKER_CUDA : STOKER_CPU;
    stoker_engine *engine =
        ordinal < 0 ? stoker_load(arguments[1], kind, 0) : stoker_load_on_gpu(arguments[1], ordinal);
    if (!engine) return report();
    if (stoker_engine_warning(engine)) complain("warning: ", stoker_engine_warning(engine));
    int tensors = stoker_tensor_count(engine);
    stoker_context *context =
        stoker_has_state(engine) ? stoker_create_sequence(engine, 0) : stoker_create_context(engine);
    buffer *memory = (buffer *)calloc((size_t)tensors + 1, sizeof(buffer));
    int status = !context                               ? report()
                 : !memory                              ? complain("out of memory", "")
                 : check_options(engine, arguments + 2) ? 2
                                                        : loop(engine, context, arguments + 2, memory);
    while (memory && tensors) free(memory[--tensors].data);
    free(memory);
    stoker_free_context(context);
    stoker_free_engine(engine);
    return status;
}
