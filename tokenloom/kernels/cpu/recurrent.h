// The mixers that keep a state of fixed size: short convolutions and the gated delta rule.
//
// Both go one position at a time with a float32 state, so a sequence gives the same bits however it is cut.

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
        for (int i = 0; i < count; i += LANES) {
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

// `to` has room for whole vectors.
INLINE void unit_length(const float *x, int size, float gain, float *to) {
    vf squares = {0};
    for (int i = 0; i < size; i += LANES) {
        vf some = load_some(x + i, size - i, 0);
        squares = fused(some, some, squares);
    }
    gain /= sqrtf(lane_sum(squares) + 1e-6f);
    for (int i = 0; i < size; i += LANES) WRITE(to + i, load_some(x + i, size - i, 0) * gain);
}

// One position, for COLUMNS columns of a head's state. Columns do not depend on each other.
INLINE void delta_step(float (*state)[COLUMNS], int key_size, const float *query, const float *key, const float *value,
                       int values_left, float decay, float beta, float *result) {
    vf recalled[VECTORS] = {0}, delta[VECTORS], read[VECTORS] = {0};
    for (int k = 0; k < key_size; k++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            recalled[v] = fused(splat(key[k]), load(state[k] + v * LANES), recalled[v]);
    UNROLLED for (int v = 0; v < VECTORS; v++)
        delta[v] = (load_some(value + v * LANES, values_left - v * LANES, 0) - recalled[v] * decay) * beta;
    for (int k = 0; k < key_size; k++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            vf updated = fused(splat(key[k]), delta[v], load(state[k] + v * LANES) * decay);
            WRITE(state[k] + v * LANES, updated);
            read[v] = fused(splat(query[k]), updated, read[v]);
        }
    UNROLLED for (int v = 0; v < VECTORS; v++) WRITE(result + v * LANES, read[v]);
}

INLINE void copy_floats(float *to, const float *from, int count) {
    if (count >= COLUMNS) memcpy(to, from, COLUMNS * sizeof(float));  // a constant size is copied inline
    else memcpy(to, from, count * sizeof(float));
}

static void delta_head(void *job, int index, int thread) {
    const Recurrence *r = job;
    const Step *step = r->step;
    const Op *op = r->op;
    const DeltaRule *d = &op->delta_rule;
    const Chunk *chunk = step->chunks + index / r->tasks;
    int head = index % r->tasks, key_head = head / (d->value_heads / d->key_heads);
    int key_size = d->key_size, value_size = d->value_size, panels = CEIL_DIV(value_size, COLUMNS);
    size_t head_size = (size_t)key_size * value_size, state_size = d->value_heads * head_size;

    _Alignas(64) float state[panels][key_size][COLUMNS];
    if (chunk->state < 0 || value_size % COLUMNS) memset(state, 0, sizeof state);
    for (int k = 0; chunk->state >= 0 && k < key_size; k++) {
        const float *from = d->states + chunk->state * state_size + head * head_size + k * value_size;
        for (int p = 0; p < panels; p++) copy_floats(state[p][k], from + p * COLUMNS, value_size - p * COLUMNS);
    }

    float query[key_size + LANES], key[key_size + LANES], result[panels * COLUMNS];
    for (int row = chunk->row; row < chunk->row + chunk->count; row++) {
        const float *qkv = row_of(step, op->source, op->source_width, row);
        const float *gates = row_of(step, op->other, op->other_width, row);
        unit_length(qkv + key_head * key_size, key_size, 1 / sqrtf(key_size), query);
        unit_length(qkv + (d->key_heads + key_head) * key_size, key_size, 1, key);
        const float *value = qkv + 2 * d->key_heads * key_size + head * value_size;
        float decay = expf(-d->decay_rate[head] * softplus(gates[d->value_heads + head] + d->decay_bias[head]));
        float beta = 1 / (1 + expf(-gates[head]));
        for (int p = 0; p < panels; p++)
            delta_step(state[p], key_size, query, key, value + p * COLUMNS, value_size - p * COLUMNS, decay, beta,
                       result + p * COLUMNS);

        Moments m = moments(result, value_size, &op->norm);
        for (int i = 0; i < value_size; i += LANES) WRITE(result + i, normalized(result, i, value_size, &op->norm, m));
        memcpy(row_of(step, op->target, op->width, row) + head * value_size, result, value_size * sizeof(float));

        for (int k = 0; step->saves[row] >= 0 && k < key_size; k++) {
            float *to = d->states + step->saves[row] * state_size + head * head_size + k * value_size;
            for (int p = 0; p < panels; p++) copy_floats(to + p * COLUMNS, state[p][k], value_size - p * COLUMNS);
        }
    }
}

static bool delta_rule(Context *context, const Op *op) {
    Recurrence r = {context->step, op, op->delta_rule.value_heads};
    parallel(context->pool, r.step->chunk_count * r.tasks, delta_head, &r);
    return true;
}
