// Short convolutions, the simplest of the mixers that keep a state of fixed size.
//
// All of those go one position at a time with a float32 state, so a sequence gives the same bits however it is cut.

enum { TASK_CHANNELS = 256 };

typedef struct {
    const Step *step;
    const Op *op;
    int tasks;  // for each chunk
} Recurrence;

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
        for (int i = 0; i < count; i += LANES) {
            for (int t = 0; saved && i % 16 == 0 && t < past; t++) __builtin_prefetch(saved + t * channels + i, 1);
            for (int t = 0; next && i % 16 == 0 && t < past; t++) __builtin_prefetch(next + t * channels + i, 0, 2);
            vf sum = c->bias ? load_some(c->bias + first + i, count - i, 0) : splat(0);
            for (int t = 0; t < c->taps; t++)
                sum = fused(load(inputs[t] + i), load_some(c->weight + t * channels + first + i, count - i, 0), sum);
            WRITE(to + i, activate(sum, op->activation));
        }
        for (int t = 0; step->saves[row] >= 0 && t < past; t++)
            memcpy(c->states + step->saves[row] * state_size + t * channels + first, inputs[t + 1], 4 * count);
    }
}

static bool convolve(Context *context, const Op *op) {
    Recurrence r = {context->step, op, CEIL_DIV(op->width, TASK_CHANNELS)};
    parallel(context->pool, r.step->chunk_count * r.tasks, convolve_channels, &r);
    return true;
}
