/* Private to libnvinfer: what it needs of the C runtime beyond stoker.h. Failures are reported as there. */
#pragma once

#include "../../c/stoker.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const char *data;
    size_t size;
} core_text;

/* Each returns 0, or else -1 to fail the run. */
typedef struct core_listener {
    int (*place)(void *owner, int tensor, int64_t bytes);
    int (*call)(void *owner, int64_t number, const int64_t *words);
    int (*pause)(void *owner, int64_t layer, int64_t nanoseconds);
    void *owner;
} core_listener;

#pragma GCC visibility push(hidden)

/* The JSON of the header, from the file that the engine was loaded from, and that of the plan's details. */
core_text core_header(const stoker_engine *engine, const char *file);
core_text core_details(const stoker_engine *engine);
/* The place, in the header's list, of the target in use. */
int core_target(stoker_engine *engine);
int core_decides_shapes(const stoker_engine *engine, int tensor);

void core_listen(stoker_context *context, core_listener *listener);
/* Whether runs pause after each layer. */
int core_step(stoker_context *context, int is_stepping);
/* For shapes that have been resolved: whether the data sizes an output, and the working memory. */
int core_is_late(const stoker_context *context, int tensor);
int64_t core_arena_bytes(stoker_context *context);
void core_poison(const stoker_engine *engine, int tensor, void *address, int64_t bytes, void *stream);
int core_record(const stoker_engine *engine, void *event, void *stream);
/* Replaces a block of the context's, of which `place` holds the address and the size. Only within a run. */
int core_resize(stoker_context *context, int64_t place[2], int64_t bytes);
/* The engine's device's memory. */
void *core_allocate(const stoker_engine *engine, size_t bytes);
void core_free(const stoker_engine *engine, void *address);

/* These ask the driver only if the program has loaded it. */
int core_has_driver(void);
int core_current_device(void);
int core_is_on_gpu(const void *address);
/* Copies from the GPU, once all its work is done, or from the host. */
int core_fetch(void *destination, const void *source, size_t bytes);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
