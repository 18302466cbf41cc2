// What the C files share. native.py mirrors the structures that cross into Python.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define EXPORT __attribute__((visibility("default")))

enum {
    BLOCK = 16,  // positions in a cache block
    STRIP = 16,  // dimensions of a block's values that lie together
    GROUP = 64,  // rows and matrices are padded to a multiple of this
    SHELF = 64,  // cache blocks that lie together, for all layers, so that a little use touches few pages
    MAX_TOP = 20,
};
enum Activation { NONE, SILU, GELU, GELU_TANH, RELU, SIGMOID, TANH, CLAMPED_SWIGLU, RELU2 };
enum Kind {
    EMBED, OVERLAY, PROJECT, ATTEND, OUTPUTS, CONVOLVE, DELTA_RULE, NORMALIZE, MULTIPLY, TAKE_COLUMNS, EXPERTS,
    SCAN, ATTEND_LATENT, CLAMP, JOIN,
};

#include "matrix.h"

typedef struct {
    const float *weight, *bias;  // no weight, no norm
    float eps;
    int centered;
} Norm;

typedef struct {
    // On each shelf, [key heads][SHELF] blocks.
    // A block of keys is [size / depth][BLOCK][depth], and one of values [size / STRIP][BLOCK / depth][STRIP][depth].
    // If it holds codes, their scales follow (cache_codes.h).
    char *keys, *values;
    const float *rotary, *query_scales, *sinks;
    const int *rotary_axes;
    Norm query_norm, key_norm, value_norm;
    int shelf_stride;  // in blocks
    int format, heads, kv_heads, head_size, rotated, window;
    int wide_norms;  // the query and key norms run over all heads at once
    int shares_cache, chunked, causal;
    float scale, soft_cap;
} Attention;

typedef struct {
    float *states;
    const float *weight, *bias;
    int taps;
} Convolution;

typedef struct {
    float *states;
    const float *decay_rate, *decay_bias;
    int key_heads, value_heads, key_size, value_size;
} DeltaRule;

typedef struct {
    float *states;
    const float *decay_rate, *step_bias, *skip;
    int heads, head_size, groups, state_size;
    float least_step, most_step;
} StateSpace;

// One traced operation, from the rows in slot `source` to those in slot `target`.
typedef struct {
    int kind, source, target, width;  // width is the target's
    int outputs_only, activation, residual;
    int source_width, other, other_width;  // `other` is the slot of a second operand
    int column;                            // the first that TAKE_COLUMNS or OVERLAY takes
    int siblings;                          // the next so many are projections too, and run with this one
    int spared;                            // so many of the target's first columns are read only in the output rows
    float scale, low, high;
    Matrix matrix, positions, down;
    Routing routing;
    Norm norm;
    Attention attention;  // ATTEND_LATENT has one key head, the latent, with key_up in `matrix` and value_up in `down`
    Convolution convolution;
    DeltaRule delta_rule;
    StateSpace state_space;
} Op;

// A row of Step.layout in step.py.
typedef struct {
    int row, count, start, blocks, window_blocks, state, adapter, abridged_from, base, updates;
} Chunk;

typedef struct {
    const int *tokens, *ends, *rotary_rows, *outputs, *blocks, *saves, *embedded_rows;
    const Chunk *chunks;
    const float *embeddings;
    float **slots;
    int rows, output_count, embedded_count, chunk_count;
} Step;

// A row of draws.py's table, which describes each column.
typedef struct {
    double token, biases, bias_count, history, length, prompt_length;
    double repetition_penalty, presence_penalty, frequency_penalty, mask;
    double temperature, top_k, top_p, min_p, uniform, logprobs;
} Draw;

// The arrays of draws.py's Draws, then those of its Picks.
typedef struct {
    const float *logits;
    const Draw *draws;
    const int *history, *bias_ids;
    const float *bias_values;
    const uint32_t *masks;
    int *tokens;
    float *logprobs;
    int (*top_ids)[MAX_TOP];
    float (*top_logprobs)[MAX_TOP];
    int stride, rows, width, size, mask_words;
} Sampling;

// pool.c

typedef struct Pool Pool;
typedef void Task(void *job, int index, int thread);

typedef struct {
    int64_t operation, job, lane, start, end;  // the last two in nanoseconds
} TimedTask;

// The tasks of a step that is planned for `threads`, and run on one.
typedef struct {
    TimedTask *tasks;
    int capacity, count, threads, jobs, operation;
} Timeline;

Pool *pool_start(int threads);
int pool_threads(const Pool *pool);
void pool_stop(Pool *pool);
void pool_hold(Pool *pool, bool held);  // while held, the helper threads never sleep
bool pool_pin(Pool *pool, int thread, const int *cpus, int count);  // not thread 0, which is whoever calls
void pool_time(Pool *pool, Timeline *timeline);                      // NULL ends it
void parallel(Pool *pool, int count, Task *task, void *job);

// program.c

typedef struct Isa Isa;
enum Scratch { STAGED, WORK, PARTIALS, BY_HEAD, ROW_CHUNKS, SCRATCH_COUNT };

typedef struct {
    const Isa *isa;
    Pool *pool;
    int threads;
    Timeline *timeline;
    void *scratch[SCRATCH_COUNT];
    size_t scratch_size[SCRATCH_COUNT];
    const Step *step;
    const Chunk **row_chunks;
    int *adapters;  // each row's, and then each output row's
    bool *is_output;  // for each row
} Context;

void *scratch(Context *context, enum Scratch which, size_t size);  // NULL if there is no memory

// Each instruction set compiles the same operations. They return false if there is no memory.
struct Isa {
    const char *name, *build;  // builds of one name give the same bits
    int columns, bf16_depth, int8_offset, int16_dot;
    bool (*embed)(Context *, const Op *);
    bool (*project)(Context *, const Op *);
    bool (*experts)(Context *, const Op *);
    bool (*attend)(Context *, const Op *);
    bool (*attend_latent)(Context *, const Op *);
    bool (*convolve)(Context *, const Op *);
    bool (*delta_rule)(Context *, const Op *);
    bool (*scan)(Context *, const Op *);
    bool (*row_operation)(Context *, const Op *);
    bool (*sample)(Context *, const Sampling *);
};

static inline float *row_of(const Step *step, int slot, int width, int row) {
    return step->slots[slot] + (size_t)row * ROUND_UP(width, GROUP);
}

static inline const int *row_adapters(const Context *context, const Op *op) {
    return context->adapters + (op->outputs_only ? context->step->rows : 0);
}

typedef struct {
    int first, end;
} Rows;

// The shortest run that holds all output rows among these.
static inline Rows outputs_among(const bool *is_output, Rows rows) {
    while (rows.first < rows.end && !is_output[rows.first]) rows.first++;
    while (rows.first < rows.end && !is_output[rows.end - 1]) rows.end--;
    return rows;
}

static inline int row_position(const Context *context, int row) {
    return context->row_chunks[row]->start + row - context->row_chunks[row]->row;
}
