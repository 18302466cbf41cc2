// Rotation, cache write and paged attention.
//
// The query heads that share a key head are a tile's rows. This is split-KV attention with the splits ("spans") at
// fixed positions: each gives a softmax of its own, and those are merged in order.
// Positions that a query cannot see add exact zeros. With no query heads, keys and values are only written.

enum { SPAN = 512, TASK_QUERIES = 48, WRITE_ROWS = 16 };

// A softmax so far: the largest score, the sum of the weights relative to it, and the weighted values.
typedef struct {
    _Alignas(64) float top;
    float total;
    _Alignas(64) float mixed[];
} Partial;

// Some queries of one chunk and key head, over some spans. Query i is head i % group of the chunk's row i / group.
typedef struct {
    const Chunk *chunk;
    int kv_head, first, count, span, spans;
    char *partials;  // where its results wait, if other works have the same queries' other spans
} Work;

typedef struct Attending {
    const Context *context;
    const Attention *a;
    float *qkv, *target;
    int size, group;  // the padded head size; query heads to a key head
    size_t qkv_stride, target_stride, query_bytes, block_bytes, partial_bytes;
    char *queries;  // [key heads][rows][group], scaled and in the form of A
    int write_parts;  // the tasks that share a run of rows, each for some of the key heads
    Work *works;
    struct Merge *merges;
    char *partials;
    void (*attend_span)(const struct Attending *, const Work *, int span, char *partials);
} Attending;

// Where a key head's part of a block lies, counted in such parts.
INLINE int place(const Attention *a, int kv_head, unsigned block) {
    return block / SHELF * a->shelf_stride + kv_head * SHELF + block % SHELF;
}

INLINE const int *block_table(const Attending *j, const Chunk *chunk) {
    return j->context->step->blocks + (j->a->window ? chunk->window_blocks : chunk->blocks);
}

INLINE void rotate(float *head, int half, const float *angles) {
    for (int i = 0; i < half; i++) {
        float x = head[i], y = head[half + i], cos = angles[i], sin = angles[half + i];
        head[i] = x * cos - y * sin;
        head[half + i] = y * cos + x * sin;
    }
}

// Normalize and rotate one of a row's query, key or value heads. `wide` has the moments of a norm over all of them.
INLINE void read_head(const Attending *j, const float *heads, int head, Norm norm, const Moments *wide,
                      const float *angles, float *to) {
    int head_size = j->a->head_size, half = angles ? j->a->rotated / 2 : 0;
    const float *from = heads + head * head_size;
    if (wide) norm.weight += head * head_size;
    Moments m = wide ? *wide : moments(from, head_size, &norm);
    for (int i = 0; i < j->size; i += LANES) WRITE(to + i, normalized(from, i, head_size, &norm, m));
    rotate(to, half, angles);
}

INLINE void narrow(const float *from, int size, int format, char *to) {
    for (int i = 0; i < size; i += LANES) {
        if (format == F32) WRITE(to + 4 * i, load(from + i));
        else WRITE(to + 2 * i, format == F16 ? to_f16(load(from + i)) : to_bf16(load(from + i)));
    }
}

// Write one position of the blocks at `at`. Latent attention has no value.
INLINE void write_as(const Attention *a, size_t at, size_t slot, const float *key, const float *value, int size,
                     const int format) {
    const int depth = depth_of(format), bytes = b_size(format);
    char narrowed[size * 4], *keys = a->keys + at;
    narrow(key, size, format, narrowed);
    for (int i = 0; i < size; i += depth)
        memcpy(keys + (i * BLOCK + slot * depth) * bytes, narrowed + i * bytes, depth * bytes);
    if (!value) return;
    narrow(value, size, format, narrowed);
    char *values = a->values + at + (slot / depth * size * depth + slot % depth) * bytes;
    for (int i = 0; i < size; i++) memcpy(values + i * depth * bytes, narrowed + i * bytes, bytes);
}

// The offset of the block that a row writes to.
INLINE size_t written_block(const Attending *j, int row, int kv_head) {
    int block = block_table(j, j->context->row_chunks[row])[row_position(j->context, row) / BLOCK];
    return place(j->a, kv_head, block) * j->block_bytes;
}

static void write_head(const Attending *j, int row, int kv_head, const float *key, const float *value, int size) {
    const Attention *a = j->a;
    size_t at = written_block(j, row, kv_head), slot = row_position(j->context, row) % BLOCK;
    if (a->format == CODES8) {
        block_scales(a->keys + at, size, 0)[slot] = encode(key, size, a->keys + at + slot, BLOCK);
        block_scales(a->values + at, size, 0)[slot] = encode(value, size, a->values + at + slot * size, 1);
    } else if (a->format == F32) write_as(a, at, slot, key, value, size, F32);
    else if (a->format == F16) write_as(a, at, slot, key, value, size, F16);
    else write_as(a, at, slot, key, value, size, BF16);
}

// Unseen values are multiplied by zero, so the cache must never hold one that is not finite.
// The key carries such a fault instead, to the queries that do see it.
INLINE bool is_faulty(const float *value, int size, int format) {
    vf faults = {0}, limit = splat(format == F16 ? 65520 : 3.39e38f);
    for (int i = 0; i < size; i += LANES) faults += choose(magnitude(load(value + i)) < limit, splat(0), splat(1));
    return lane_sum(faults);
}

INLINE const float *rotary_row(const Attention *a, int index) {
    return a->rotary + (size_t)(a->chunked ? index % a->window : index) * a->rotated;
}

// A row's cosines and then its sines. They are gathered into `room` if its position has several axes.
INLINE const float *angles_of(const Attention *a, const Step *step, int row, float *room) {
    if (!a->rotary_axes) return rotary_row(a, step->rotary_rows[row]);
    for (int i = 0, half = a->rotated / 2; i < half; i++) {
        const float *from = rotary_row(a, step->rotary_rows[a->rotary_axes[i] * step->rows + row]);
        room[i] = from[i], room[half + i] = from[half + i];
    }
    return room;
}

static void write_rows(void *job, int index, int thread) {
    const Attending *j = job;
    const Attention *a = j->a;
    const Step *step = j->context->step;
    float query[j->size], key[j->size], value[j->size], gathered[j->size];
    int first = index / j->write_parts * WRITE_ROWS, part = index % j->write_parts;
    for (int row = first; row < MIN(step->rows, first + WRITE_ROWS); row++) {
        const float *angles = a->rotary ? angles_of(a, step, row, gathered) : NULL;
        const float *queries = j->qkv + row * j->qkv_stride, *keys = queries + a->heads * a->head_size;
        float scale = a->scale * LOG2_E * (a->query_scales ? a->query_scales[row_position(j->context, row)] : 1);
        Moments of_queries = {0}, of_keys = {0};
        if (a->wide_norms) of_queries = moments(queries, a->heads * a->head_size, &a->query_norm);
        if (a->wide_norms && !a->shares_cache) of_keys = moments(keys, a->kv_heads * a->head_size, &a->key_norm);
        for (int h = part * a->kv_heads / j->write_parts; h < (part + 1) * a->kv_heads / j->write_parts; h++) {
            for (int g = 0; g < j->group; g++) {
                read_head(j, queries, h * j->group + g, a->query_norm, a->wide_norms ? &of_queries : NULL, angles, query);
                if (a->format == CODES8) spread(query, a->head_size);
                char *to = j->queries + (((size_t)h * step->rows + row) * j->group + g) * j->query_bytes;
                for (int i = 0; i < j->size; i += LANES) write_a(to, i, load(query + i) * scale, a->format);
            }
            if (a->shares_cache) continue;
            read_head(j, keys, h, a->key_norm, a->wide_norms ? &of_keys : NULL, angles, key);
            read_head(j, keys + a->kv_heads * a->head_size, h, a->value_norm, NULL, NULL, value);
            if (a->format == CODES8) spread(key, a->head_size);
            if (is_faulty(value, j->size, a->format)) key[0] = NAN, memset(value, 0, sizeof value);
            write_head(j, row, h, key, value, j->size);
        }
    }
}

// A query sees the positions from `low` up to `high`. Neither falls as the query's number rises.
INLINE int visible_low(const Attending *j, const Chunk *chunk, int query) {
    int position = chunk->start + query / j->group, window = j->a->window;
    return !window ? 0 : j->a->chunked ? position - position % window : MAX(0, position + 1 - window);
}
INLINE int visible_high(const Attending *j, const Chunk *chunk, int query) {
    int row = query / j->group;
    return j->a->causal ? chunk->start + row + 1 : j->context->step->ends[chunk->row + row];
}

INLINE void merge(Partial *into, float top, float total, const float *mixed, int size) {
    if (into->total == 0) {
        into->top = top, into->total = total;
        memcpy(into->mixed, mixed, size * sizeof(float));
        return;
    }
    float both = MAX(into->top, top);
    vf old = power_of_two(splat(into->top - both), 6), new = power_of_two(splat(top - both), 6);
    into->top = both, into->total = into->total * old[0] + total * new[0];
    for (int i = 0; i < size; i += LANES)
        WRITE(into->mixed + i, fused(load(into->mixed + i), old, load(mixed + i) * new));
}

// Turn scores into weights, in the form of A.
INLINE void weigh(const float *scores, int count, char *weights, float *top, float *total, const int format) {
    vf tops[2] = {splat(-INFINITY), splat(-INFINITY)}, sum = {0};
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        tops[0] = at_least(load(scores + i), tops[0]), tops[1] = at_least(load(scores + i + LANES), tops[1]);
    if (i < count) tops[0] = at_least(load(scores + i), tops[0]);
    float most = *top = lane_max(at_least(tops[0], tops[1]));
    for (i = 0; i < count; i += LANES) {
        vf weight = power_of_two(load(scores + i) - most, depth_of(format) == 2 ? 4 : 6);
        write_a(weights, i, weight, format);
        sum += weight;
    }
    *total = lane_sum(sum);
}

// The same for a query's scores at `count` positions from `low` on, some of which it may not see. Returns the total.
INLINE float weigh_visible(const Attending *j, const Chunk *chunk, int query, int low, int count, float *scores,
                           float *weights, float *top) {
    int from = MAX(0, visible_low(j, chunk, query) - low), to = MIN(count, visible_high(j, chunk, query) - low);
    if (from >= to) {
        memset(weights, 0, count * sizeof(float));
        return 0;
    }
    float cap = j->a->soft_cap * LOG2_E, total;  // scores are in units of log 2
    for (int i = 0; cap && i < count; i += LANES) WRITE(scores + i, cap * hyperbolic_tangent(load(scores + i) / cap));
    for (int i = 0; i < from; i++) scores[i] = -INFINITY;
    for (int i = to; i < count; i++) scores[i] = -INFINITY;
    if (depth_of(j->a->format) == 2) weigh(scores, count, (char *)weights, top, &total, BF16);
    else weigh(scores, count, (char *)weights, top, &total, F32);
    return total;
}

static void attend_tile(const Attending *j, const Work *w, int first, int rows, int span, char *partials) {
    const Attention *a = j->a;
    const Step *step = j->context->step;
    const Chunk *chunk = w->chunk;
    int low = MAX(span * SPAN, visible_low(j, chunk, first)) / BLOCK * BLOCK;
    int high = ROUND_UP(MIN((span + 1) * SPAN, visible_high(j, chunk, first + rows - 1)), BLOCK), count = high - low;
    if (count <= 0) return;
    int blocks[SPAN / BLOCK];
    for (int i = 0; i < count / BLOCK; i++) blocks[i] = place(a, w->kv_head, block_table(j, chunk)[low / BLOCK + i]);
    const char *keys = a->keys, *values = a->values;
    int format = a->format, depth = depth_of(format), lane_bytes = depth * b_size(format);

    _Alignas(64) float scores[ROWS][SPAN + BLOCK], weights[ROWS][SPAN + BLOCK];
    Tile t = {.a_stride = j->query_bytes, .b_step = BLOCK * lane_bytes, .steps = j->size / depth, .blocks = ONE_SEGMENT,
              .segments = 1, .c_stride = SPAN + BLOCK};
    t.a = j->queries + (((size_t)w->kv_head * step->rows + chunk->row) * j->group + first) * j->query_bytes;
    // The first tile waits for memory: it fetches values while it scores, and later keys while it mixes.
    t.ahead_step = first == w->first ? COLUMNS * lane_bytes : 0;
    for (int column = 0; column < count; column += COLUMNS) {
        for (int v = 0; v < VECTORS; v++) {
            int at = MIN(column + v * LANES, count - LANES);
            t.b[v] = keys + blocks[at / BLOCK] * j->block_bytes + at % BLOCK * lane_bytes;
        }
        t.ahead = values + blocks[column / BLOCK] * j->block_bytes;
        t.c = &scores[0][column];
        multiply(&t, rows, format);
    }

    _Alignas(64) float key_scales[SPAN], value_scales[SPAN];
    for (int i = 0; format == CODES8 && i < count / BLOCK; i++) {
        size_t at = blocks[i] * j->block_bytes;
        memcpy(key_scales + i * BLOCK, block_scales(keys + at, j->size, 0), BLOCK * sizeof(float));
        memcpy(value_scales + i * BLOCK, block_scales(values + at, j->size, 0), BLOCK * sizeof(float));
    }
    float tops[ROWS], totals[ROWS];
    for (int r = 0; r < rows; r++) {
        if (format == CODES8) scale_by(scores[r], key_scales, count);
        totals[r] = weigh_visible(j, chunk, first + r, low, count, scores[r], weights[r], &tops[r]);
        if (format == CODES8) scale_by(weights[r], value_scales, count);
    }

    int padded = ROUND_UP(j->size, COLUMNS);
    _Alignas(64) float mixed[ROWS][padded];
    t = (Tile){.a = (char *)weights, .a_stride = sizeof weights[0], .b_step = j->size * lane_bytes,
               .steps = BLOCK / depth, .blocks = blocks, .segments = count / BLOCK, .block_bytes = j->block_bytes,
               .c_stride = padded, .ahead_step = t.ahead_step};
    for (int column = 0; column < j->size; column += COLUMNS) {
        for (int v = 0; v < VECTORS; v++) t.b[v] = values + MIN(column + v * LANES, j->size - LANES) * lane_bytes;
        t.ahead = keys + (blocks[t.segments - 1] + 1) * j->block_bytes + column * count * b_size(format);
        t.c = &mixed[0][column];
        multiply(&t, rows, format);
    }
    for (int r = 0; r < rows; r++)
        if (totals[r] != 0) merge((Partial *)(partials + r * j->partial_bytes), tops[r], totals[r], mixed[r], j->size);
}

static void attend_span(const Attending *j, const Work *w, int span, char *partials) {
    for (int i = 0, tiles = CEIL_DIV(w->count, ROWS); i < tiles; i++) {
        int from = i * w->count / tiles, to = (i + 1) * w->count / tiles;
        attend_tile(j, w, w->first + from, to - from, span, partials + from * j->partial_bytes);
    }
}

static bool write_and_attend(Context *context, Attending *j, Task *write, void *job);  // attention_plan.h

static bool attend(Context *context, const Op *op) {
    const Step *step = context->step;
    const Attention *a = &op->attention;
    Attending j = {context, a, step->slots[op->source], step->slots[op->target], .attend_span = attend_span};
    j.size = ROUND_UP(a->head_size, 16);
    j.qkv_stride = ROUND_UP(op->source_width, GROUP);
    j.target_stride = ROUND_UP(op->width, GROUP);
    j.query_bytes = j.size * a_size(a->format);
    j.block_bytes = block_size(j.size, 1, a->format);
    return write_and_attend(context, &j, write_rows, &j);
}
