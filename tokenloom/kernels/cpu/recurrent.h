// Short convolutions, the simplest of the mixers that keep a state of fixed size.
//
// All of those go one position at a time with a float32 state, so a sequence gives the same bits however it is cut.

enum { TASK_CHANNELS = 256 };

typedef struct {
    const Step *step;
    const Op *op;
    int tasks;  // for each chunk
} Recurrence;

#define EACH_VECTOR(v) PRAGMA(GCC unroll 16) for (int v = 0; v < GROUP / LANES; v++)

static void convolve_channels(void *job, int index, int thread) {
    const Recurrence *r = job;
    const Step *step = r->step;
    const Op *op = r->op;
    const Convolution *c = &op->convolution;
    const Chunk *chunk = step->chunks + index / r->tasks;
    int channels = op->width, first = index % r->tasks * TASK_CHANNELS, count = MIN(TASK_CHANNELS, channels - first);
    int past = c->taps - 1;
    size_t state_size = (size_t)past * channels;

    // A copy, since the chunk may save to the slot that it reads.
    float before[c->taps][TASK_CHANNELS];
    memset(before, 0, sizeof before);
    for (int t = 0; chunk->state >= 0 && t < past; t++)
        memcpy(before[t], c->states + chunk->state * state_size + t * channels + first, count * sizeof(float));
    _Alignas(64) float weights[c->taps + 1][TASK_CHANNELS];  // and then the bias, all padded with zeros
    memset(weights, 0, sizeof weights);
    for (int t = 0; t < c->taps; t++) memcpy(weights[t], c->weight + t * channels + first, count * sizeof(float));
    if (c->bias) memcpy(weights[c->taps], c->bias + first, count * sizeof(float));

    for (int n = 0; n < chunk->count; n++) {
        int row = chunk->row + n;
        const float *inputs[c->taps];
        for (int t = 0; t < c->taps; t++)
            inputs[t] = n + t < past ? before[n + t] : row_of(step, op->source, channels, row + t - past) + first;
        float *to = row_of(step, op->target, channels, row) + first;
        // Rows lie too far apart for the processor to guess the next.
        size_t ahead = 2 * ROUND_UP(channels, GROUP);
        for (int i = 0; n + 2 < chunk->count && i < count; i += 16)
            __builtin_prefetch(inputs[past] + ahead + i), __builtin_prefetch(to + ahead + i, 1);
        // Meanwhile it asks for what it will save to, and at first for what the next task will read.
        const float *saved = step->saves[row] >= 0 ? c->states + step->saves[row] * state_size + first : NULL;
        const float *next = !n && chunk->state >= 0 ? c->states + chunk->state * state_size + first + count : NULL;
        for (int t = 0; saved && t < past; t++) prefetch_bytes((const char *)(saved + t * channels), 4 * count);
        for (int t = 0; next && t < past; t++) prefetch_bytes((const char *)(next + t * channels), 4 * count);
        for (int i = 0; i < count; i += GROUP) {
            vf sums[GROUP / LANES];
            EACH_VECTOR(v) sums[v] = load(weights[c->taps] + i + v * LANES);
            for (int t = 0; t < c->taps; t++)
                EACH_VECTOR(v) sums[v] = fused(load(inputs[t] + i + v * LANES), load(weights[t] + i + v * LANES), sums[v]);
            EACH_VECTOR(v) WRITE(to + i + v * LANES, sums[v]);
        }
        activate_all(to, NULL, count, op->activation);
        for (int t = 0; step->saves[row] >= 0 && t < past; t++)
            memcpy(c->states + step->saves[row] * state_size + t * channels + first, inputs[t + 1], 4 * count);
    }
}

#undef EACH_VECTOR

static bool convolve(Context *context, const Op *op) {
    Recurrence r = {context->step, op, CEIL_DIV(op->width, TASK_CHANNELS)};
    parallel(context->pool, r.step->chunk_count * r.tasks, convolve_channels, &r);
    return true;
}
