/* detect ENGINE WIDTH HEIGHT < frames: prints the boxes in each raw RGB or BGR frame. For an engine of 300 boxes. */
#include "stoker.h"
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    stoker_engine *engine = argc == 4 ? stoker_load(argv[1], STOKER_AUTO, 0) : NULL;
    stoker_context *run = engine ? stoker_create_context(engine) : NULL;
    if (!run) return fprintf(stderr, "%s\n", argc == 4 ? stoker_last_error() : "usage: detect ENGINE WIDTH HEIGHT"), 1;
    int64_t shape[] = {1, atoi(argv[3]), atoi(argv[2]), 3};
    size_t bytes = (size_t)(shape[1] * shape[2] * 3);
    int32_t count, classes[300];
    float boxes[300][4], scores[300];
    for (void *frame = malloc(bytes); frame && fread(frame, bytes, 1, stdin);) { /* Tensor 0 is the frame. */
        if (stoker_set_shape(run, 0, shape, 4) || stoker_write(run, 0, frame, bytes, NULL) || stoker_enqueue(run, NULL) ||
            stoker_read(run, 1, &count, sizeof count, NULL) || stoker_read(run, 2, boxes, sizeof boxes, NULL) ||
            stoker_read(run, 3, scores, sizeof scores, NULL) || stoker_read(run, 4, classes, sizeof classes, NULL))
            return fprintf(stderr, "%s\n", stoker_last_error()), 1;
        for (int at = 0; at < count; at++)
            printf("%s %.2f at %.0f %.0f %.0f %.0f\n", stoker_label(engine, classes[at]) ? stoker_label(engine, classes[at]) : "?",
                   scores[at], boxes[at][0], boxes[at][1], boxes[at][2], boxes[at][3]);
    }
}
