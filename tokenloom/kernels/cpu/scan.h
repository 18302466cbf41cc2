// Mamba-2's selective scan. As in recurrent.h, it goes one position at a time with a float32 state.
//
// A head's state lies in its slot as panels [state_size][COLUMNS], of which the last may be narrower. A panel stays in
// the nearest cache through all of a chunk's positions, and one that is saved is computed straight into its slot.

enum { NORM_ROWS = 8 };  // in a task

typedef struct {
    float size, decay;
} TimeStep;

typedef struct {
    const Step *step;
    const Op *op;
    TimeStep *time_steps;  // [heads][rows]
} Scan;

INLINE void copy_floats(float *to, const float *from, int count) {
    if (count >= COLUMNS) memcpy(to, from, COLUMNS * sizeof(float));  // a constant size is copied inline
    else memcpy(to, from, count * sizeof(float));
}

// One position of one panel. `after` may be `before`. Adds C @ S to `sums`.
INLINE void scan_step(const float *before, float *after, int state_size, const float *b, const float *c,
                      const vf *written, float decay, vf *sums) {
    PRAGMA(GCC unroll 2) for (int n = 0; n < state_size; n++, before += COLUMNS, after += COLUMNS) {
        vf into = splat(b[n]), out_of = splat(c[n]);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            vf updated = fused(load(before + v * LANES), splat(decay), into * written[v]);
            WRITE(after + v * LANES, updated);
            sums[v] = fused(out_of, updated, sums[v]);
        }
    }
}

static void scan_panel(const Scan *j, const Chunk *chunk, int head, int column) {
    const Step *step = j->step;
    const Op *op = j->op;
    const StateSpace *s = &op->state_space;
    int size = s->state_size, count = MIN(COLUMNS, s->head_size - column), first = head * s->head_size + column;
    int b_column = op->width + head / (s->heads / s->groups) * size, c_column = b_column + s->groups * size;
    float *slots = s->states + (size_t)first * size;
    size_t slot_size = (size_t)op->width * size, row_size = ROUND_UP(op->source_width, GROUP);

    _Alignas(64) float own[size][COLUMNS];
    const float *before = chunk->state >= 0 && count == COLUMNS ? slots + chunk->state * slot_size : own[0];
    if (before == own[0]) memset(own, 0, sizeof own);
    for (int n = 0; chunk->state >= 0 && count < COLUMNS && n < size; n++)
        memcpy(own[n], slots + chunk->state * slot_size + n * count, count * sizeof(float));

    for (int row = chunk->row; row < chunk->row + chunk->count; row++) {
        const float *xbc = row_of(step, op->source, op->source_width, row);
        const float *z = row_of(step, op->other, op->other_width, row) + first;
        float *to = row_of(step, op->target, op->width, row) + first;
        // Rows lie too far apart for the processor to guess the next.
        for (int i = 0; i < size; i += 16)
            __builtin_prefetch(xbc + row_size + b_column + i), __builtin_prefetch(xbc + row_size + c_column + i);
        for (int i = 0; i < COLUMNS; i += 16)
            __builtin_prefetch(xbc + row_size + first + i), __builtin_prefetch(z + i), __builtin_prefetch(to + i, 1);

        TimeStep time = j->time_steps[(size_t)head * step->rows + row];
        vf written[VECTORS], sums[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            vf x = load_some(xbc + first + v * LANES, count - v * LANES, 0);
            written[v] = x * time.size, sums[v] = x * s->skip[head];
        }
        float *slot = step->saves[row] >= 0 ? slots + step->saves[row] * slot_size : NULL;
        float *after = slot && count == COLUMNS ? slot : own[0];
        scan_step(before, after, size, xbc + b_column, xbc + c_column, written, time.decay, sums);
        before = after;
        for (int n = 0; slot && count < COLUMNS && n < size; n++) memcpy(slot + n * count, own[n], count * sizeof(float));

        float result[COLUMNS];
        UNROLLED for (int v = 0; v < VECTORS; v++)
            WRITE(result + v * LANES, sums[v] * activate(load_some(z + v * LANES, count - v * LANES, 0), SILU));
        copy_floats(to, result, count);
    }
}

static void scan_head(void *job, int index, int thread) {
    const Scan *j = job;
    const Op *op = j->op;
    const StateSpace *s = &op->state_space;
    const Chunk *chunk = j->step->chunks + index / s->heads;
    int head = index % s->heads;
    for (int row = chunk->row; row < chunk->row + chunk->count; row++) {
        float size = softplus(row_of(j->step, op->other, op->other_width, row)[op->width + head] + s->step_bias[head]);
        size = size < s->least_step ? s->least_step : size > s->most_step ? s->most_step : size;
        j->time_steps[(size_t)head * j->step->rows + row] = (TimeStep){size, expf(-s->decay_rate[head] * size)};
    }
    for (int column = 0; column < s->head_size; column += COLUMNS) scan_panel(j, chunk, head, column);
}

static void normalize_groups(void *job, int index, int thread) {
    const Scan *j = job;
    const Op *op = j->op;
    int size = op->width / op->state_space.groups;
    for (int row = index * NORM_ROWS; row < MIN(j->step->rows, (index + 1) * NORM_ROWS); row++)
        for (int first = 0; first < op->width; first += size) {
            float *y = row_of(j->step, op->target, op->width, row) + first;
            float gain = moments(y, size, &op->norm).gain;
            for (int i = 0; i < size; i++) y[i] = y[i] * gain * op->norm.weight[first + i];
        }
}

static bool scan(Context *context, const Op *op) {
    const Step *step = context->step;
    int heads = op->state_space.heads;
    Scan j = {step, op, scratch(context, WORK, (size_t)heads * step->rows * sizeof(TimeStep))};
    if (!j.time_steps) return false;
    parallel(context->pool, step->chunk_count * heads, scan_head, &j);
    parallel(context->pool, CEIL_DIV(step->rows, NORM_ROWS), normalize_groups, &j);
    return true;
}
