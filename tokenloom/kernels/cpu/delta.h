// The gated delta rule. As in recurrent.h, it goes one position at a time with a float32 state.
//
// A head's state lies in its slot as panels [key_size][COLUMNS], of which the last may be narrower. A position changes
// it by one update, which is far smaller than the state. So an abridged slot (see step.py) holds the updates since the
// last whole one, and the next step replays them, with the same arithmetic, as it reads that.

enum { DELTA_ROWS = BLOCK, UPDATE_RING = DELTA_ROWS + BLOCK };  // a panel stays in the nearest cache for so many rows

// An update is [delta of each panel | key | decay]: S = S * decay + outer(key, delta).
typedef struct {
    int key_size, value_size, panels, update_size;
    float *ring;  // the latest updates, by position
} DeltaHead;

INLINE float *update_at(const DeltaHead *h, int position) { return h->ring + position % UPDATE_RING * h->update_size; }
INLINE float *key_of(const DeltaHead *h, int position) { return update_at(h, position) + h->panels * COLUMNS; }
// A head too small for so many updates is saved whole.
INLINE bool updates_fit(const DeltaHead *h, int count) {
    return count < BLOCK && count * h->update_size <= h->key_size * h->value_size;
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

// The next panel, where it is read and where it is saved. The passes over this one share the asking for it.
typedef struct {
    const char *read, *saved;
    int step;  // in bytes, for each 64 of a pass
} Ahead;

INLINE void ask_ahead(Ahead *ahead) {
    UNROLLED for (int i = 0; i < CEIL_DIV(COLUMNS, 16); i++, ahead->read += ahead->step, ahead->saved += ahead->step)
        __builtin_prefetch(ahead->read, 0, 2), __builtin_prefetch(ahead->saved, 0, 2);
}

// One update of one panel; `after` may be `before`. While the new state is in registers, it is multiplied by the next
// position's key and, if it `reads`, by this one's query.
INLINE void delta_step(const DeltaHead *h, int position, int column, const float *before, float *after, vf *recalled,
                       const bool reads, const float *query, float *result, Ahead *ahead) {
    const float *key = key_of(h, position), *next_key = key_of(h, position + 1);
    const int key_size = h->key_size;
    vf decay = splat(key[key_size]), delta[VECTORS], read[VECTORS] = {0}, sums[VECTORS] = {0};
    UNROLLED for (int v = 0; v < VECTORS; v++) delta[v] = load(update_at(h, position) + column + v * LANES);
    PRAGMA(GCC unroll 2) for (int k = 0; k < key_size; k++, before += COLUMNS, after += COLUMNS) {
        ask_ahead(ahead);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            vf updated = fused(splat(key[k]), delta[v], load(before + v * LANES) * decay);
            WRITE(after + v * LANES, updated);
            sums[v] = fused(splat(next_key[k]), updated, sums[v]);
            if (reads) read[v] = fused(splat(query[k]), updated, read[v]);
        }
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) recalled[v] = sums[v];
    UNROLLED for (int v = 0; v < VECTORS * reads; v++) WRITE(result + v * LANES, read[v]);
}

INLINE void recall(const float *state, const float *key, int key_size, vf *recalled, Ahead *ahead) {
    vf sums[VECTORS] = {0};
    for (int k = 0; k < key_size; k++, state += COLUMNS) {
        ask_ahead(ahead);
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[v] = fused(splat(key[k]), load(state + v * LANES), sums[v]);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) recalled[v] = sums[v];
}

static void delta_head(void *job, int index, int thread) {
    const Recurrence *r = job;
    const Step *step = r->step;
    const Op *op = r->op;
    const DeltaRule *d = &op->delta_rule;
    const Chunk *chunk = step->chunks + index / r->tasks;
    const int head = index % r->tasks, key_head = head / (d->value_heads / d->key_heads);
    const int key_size = d->key_size, value_size = d->value_size, panels = CEIL_DIV(value_size, COLUMNS);
    const int width = panels * COLUMNS, update_size = width + ROUND_UP(key_size + 1, LANES);
    const size_t head_size = (size_t)key_size * value_size, slot_size = d->value_heads * head_size;
    float *slots = d->states + head * head_size;
    _Alignas(64) float ring[UPDATE_RING][update_size], own[panels][key_size][COLUMNS];
    const DeltaHead h = {key_size, value_size, panels, update_size, ring[0]};

    int whole = chunk->start - chunk->updates;  // the position of the latest whole state
    int replayed = updates_fit(&h, chunk->updates) ? chunk->updates : 0, source = replayed ? chunk->base : chunk->state;
    for (int i = 0; i < replayed; i++)
        memcpy(update_at(&h, whole + i), slots + chunk->state * slot_size + i * update_size, sizeof ring[0]);
    const float *states[panels];
    for (int p = 0; p < panels; p++) {
        int count = MIN(COLUMNS, value_size - p * COLUMNS);
        const float *from = source < 0 ? NULL : slots + source * slot_size + p * COLUMNS * key_size;
        states[p] = from && count == COLUMNS ? from : memset(own[p], 0, sizeof own[p]);
        for (int k = 0; from && count < COLUMNS && k < key_size; k++) memcpy(own[p][k], from + k * count, 4 * count);
    }

    for (int done = 0; done < chunk->count; done += DELTA_ROWS, replayed = 0) {
        const int rows = MIN(DELTA_ROWS, chunk->count - done), first_row = chunk->row + done, start = chunk->start + done;
        float queries[DELTA_ROWS][key_size + LANES], results[DELTA_ROWS][width], betas[DELTA_ROWS];
        int updates[DELTA_ROWS];  // that a row's slot holds, or 0 if it holds a state
        int whole_slot = -1;
        for (int n = 0; n < rows; n++) {
            const float *qkv = row_of(step, op->source, op->source_width, first_row + n);
            const float *gates = row_of(step, op->other, op->other_width, first_row + n);
            float *key = key_of(&h, start + n);
            unit_length(qkv + key_head * key_size, key_size, 1 / sqrtf(key_size), queries[n]);
            unit_length(qkv + (d->key_heads + key_head) * key_size, key_size, 1, key);
            key[key_size] = expf(-d->decay_rate[head] * softplus(gates[d->value_heads + head] + d->decay_bias[head]));
            betas[n] = 1 / (1 + expf(-gates[head]));
            const float *value = qkv + 2 * d->key_heads * key_size + head * value_size;
            for (int i = 0; i < width; i += LANES) WRITE(results[n] + i, load_some(value + i, value_size - i, 0));
            int stop = start + n + 1;
            if (step->saves[first_row + n] >= 0 && (stop < chunk->abridged_from || stop % BLOCK == 0))
                whole = stop, whole_slot = step->saves[first_row + n];
            updates[n] = updates_fit(&h, stop - whole) ? stop - whole : 0;
        }
        memset(key_of(&h, start + rows), 0, key_size * sizeof(float));  // what it recalls is not used

        for (int p = 0; p < panels; p++) {
            const int column = p * COLUMNS, count = MIN(COLUMNS, value_size - column);
            const float *state = states[p], *next = state + key_size * COLUMNS;  // after the last, the next head's first
            const float *next_saved = whole_slot < 0 ? next : slots + whole_slot * slot_size + (column + COLUMNS) * key_size;
            Ahead ahead = {(const char *)next, (const char *)next_saved, CEIL_DIV(64, MAX(replayed, 1) + rows)};
            // The panels of a chunk's last rows take turns in one place, which stays in the nearest cache.
            float *spare = own[done + rows < chunk->count ? p : 0][0];
            vf recalled[VECTORS] = {0};
            if (!replayed) recall(state, key_of(&h, start), key_size, recalled, &ahead);
            for (int position = start - replayed; position < start; position++, state = spare)
                delta_step(&h, position, column, state, spare, recalled, false, NULL, NULL, &ahead);
            for (int n = 0; n < rows; n++) {
                float *delta = update_at(&h, start + n) + column, *result = results[n] + column;
                float decay = key_of(&h, start + n)[key_size];
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    WRITE(delta + v * LANES, (load(result + v * LANES) - recalled[v] * decay) * betas[n]);
                int saved = step->saves[first_row + n], share = CEIL_DIV(updates[n] * update_size, panels);
                if (saved >= 0) prefetch_bytes((const char *)(slots + saved * slot_size + p * share), 4 * share);
                float *slot = saved < 0 || updates[n] ? NULL : slots + saved * slot_size + column * key_size;
                float *after = slot && count == COLUMNS ? slot : spare;
                delta_step(&h, start + n, column, state, after, recalled, true, queries[n], result, &ahead);
                state = after;
                for (int k = 0; slot && count < COLUMNS && k < key_size; k++)
                    memcpy(slot + k * count, spare + k * COLUMNS, count * sizeof(float));
            }
            states[p] = state;
        }

        for (int n = 0; n < rows; n++) {
            float *result = results[n];
            Moments m = moments(result, value_size, &op->norm);
            for (int i = 0; i < value_size; i += LANES) WRITE(result + i, normalized(result, i, value_size, &op->norm, m));
            memcpy(row_of(step, op->target, op->width, first_row + n) + head * value_size, result, 4 * value_size);
            int slot = step->saves[first_row + n], oldest = start + n + 1 - updates[n];
            for (int i = 0; slot >= 0 && i < updates[n]; i++)
                memcpy(slots + slot * slot_size + i * update_size, update_at(&h, oldest + i), sizeof ring[0]);
        }
    }
}

static bool delta_rule(Context *context, const Op *op) {
    Recurrence r = {context->step, op, op->delta_rule.value_heads};
    parallel(context->pool, r.step->chunk_count * r.tasks, delta_head, &r);
    return true;
}
