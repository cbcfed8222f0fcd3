/* Runs Stoker engines from C99 or C++. Compile stoker.c with your program, and link with -pthread -ldl.
 *
 * A function that fails returns NULL or -1, and stoker_last_error() then says why. An engine serves any number of
 * threads, each with a context of its own. An engine file holds native code: load only files that you trust.
 */
#ifndef STOKER_H
#define STOKER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define STOKER_MAX_RANK 32

typedef struct stoker_engine stoker_engine;
typedef struct stoker_context stoker_context;
typedef enum { STOKER_AUTO, STOKER_CPU, STOKER_CUDA } stoker_device;

typedef struct {
    const char *name;
    const char *type; /* As NumPy spells it: "float32", "int64", "bool". */
    size_t element_bytes;
    int is_input;
    int is_on_host; /* Its address is the host's: always on a CPU, and on a GPU if its values size an output. */
    int rank;
    int64_t shape[STOKER_MAX_RANK];       /* -1 for a free axis. */
    int64_t usual_shape[STOKER_MAX_RANK]; /* An input's optimum in the first profile; -1 where it has none. */
    int in_place_input;                   /* The input whose address this output may be given, or -1. */
    int is_state;                         /* A sequence sets and keeps it by itself. */
} stoker_tensor;

/* The reason for this thread's last failure. */
const char *stoker_last_error(void);

/* With `threads` 0, as many as the process may use. A GPU engine works in the calling thread's CUDA context, or else
 * in the first device's primary one. */
stoker_engine *stoker_load(const char *path, stoker_device device, int threads);
/* From the bytes of an engine file, which may be freed afterwards. */
stoker_engine *stoker_load_from_memory(const void *data, size_t bytes, stoker_device device, int threads);
stoker_engine *stoker_load_on_gpu(const char *path, int ordinal); /* As Python's "cuda:N". */
void stoker_free_engine(stoker_engine *engine); /* After its contexts. */
stoker_device stoker_engine_device(const stoker_engine *engine);
/* Why an engine that has GPU code runs on the CPU, or else NULL. */
const char *stoker_engine_warning(const stoker_engine *engine);

/* The model's metadata and the names of its classes, in UTF-8. The strings last as long as the engine. Each function
 * returns NULL where there is none, which is no failure. Entries and classes are numbered from 0. */
const char *stoker_metadata(const stoker_engine *engine, const char *key);
const char *stoker_metadata_key(const stoker_engine *engine, int entry);
const char *stoker_label(const stoker_engine *engine, int number);

/* Tensors are numbered from 0, the inputs first. */
int stoker_tensor_count(const stoker_engine *engine);
const stoker_tensor *stoker_tensor_at(const stoker_engine *engine, int tensor);
int stoker_find_tensor(const stoker_engine *engine, const char *name);

stoker_context *stoker_create_context(stoker_engine *engine);
void stoker_free_context(stoker_context *context); /* After any CUDA graph of yours that has captured its runs. */

/* Shapes and addresses persist between runs. An input with no free axis needs no call. */
int stoker_set_shape(stoker_context *context, int tensor, const int64_t *shape, int rank);
/* Fills `shape`, and returns the rank. An axis that depends on the data is -1 until there has been a run. */
int stoker_get_shape(stoker_context *context, int tensor, int64_t *shape);
/* The tensor's size at its present shape. */
int64_t stoker_get_bytes(stoker_context *context, int tensor);

/* Gives a tensor memory of your own, of `capacity` bytes. One that is given none lives in the context's.
 * An output's may overlap no other tensor's, but it may start where its `in_place_input` does. */
int stoker_set_address(stoker_context *context, int tensor, void *address, size_t capacity);
/* Copy the whole tensor from or to host memory of `bytes` bytes. Reading waits for the stream's work. */
int stoker_write(stoker_context *context, int tensor, const void *source, size_t bytes, void *stream);
int stoker_read(stoker_context *context, int tensor, void *destination, size_t bytes, void *stream);

/* Starts the context's random operators again, as Python's `engine.seed` does. No run of it may be in flight. */
void stoker_seed(stoker_context *context, uint64_t seed);

/* Runs on the CPU, or queues the run on a CUDA stream, which may be NULL. A run that fails fills its outputs with NaN
 * or the integer furthest from zero. What the GPU finds later is reported by the next call that takes a stream. */
int stoker_enqueue(stoker_context *context, void *stream);
int stoker_synchronize(stoker_context *context, void *stream);

/* For an engine that was built with state. A sequence is a context that keeps the tensors that are `is_state`, from
 * empty caches and zeros on. They may grow to `capacity` positions; 0 takes the engine's. Free it as any context. */
int stoker_has_state(const stoker_engine *engine);
stoker_context *stoker_create_sequence(stoker_engine *engine, int64_t capacity);
/* Runs, and waits. If it fails, the state is as it was. Read its outputs before setting the next step's shapes. */
int stoker_step(stoker_context *sequence, void *stream);
void stoker_reset(stoker_context *sequence);
int64_t stoker_sequence_length(stoker_context *sequence); /* The positions in its KV cache. */

#ifdef __cplusplus
}
#endif
#endif
