// Paged attention.
//
// The query heads that share a key head are a tile's rows. This is split-KV attention with the splits ("spans") at
// fixed positions: each gives a softmax of its own, and those are merged in order.
// Positions that a query cannot see add exact zeros. With no query heads, keys and values are only written.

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

// Turn scores into weights in place, in the form of A but for CODES16. Returns their total.
INLINE float weigh(float *scores, int count, float *top, const int format) {
    vf tops[2] = {splat(-INFINITY), splat(-INFINITY)}, sum = {0};
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        tops[0] = at_least(load(scores + i), tops[0]), tops[1] = at_least(load(scores + i + LANES), tops[1]);
    if (i < count) tops[0] = at_least(load(scores + i), tops[0]);
    float most = *top = lane_max(at_least(tops[0], tops[1]));
    for (i = 0; i < count; i += LANES) {
        vf weight = power_of_two(load(scores + i) - most, depth_of(format) == 2 ? 4 : 6);
        write_a((char *)scores, i, weight, format == CODES16 ? F32 : format);
        sum += weight;
    }
    return lane_sum(sum);
}

// The same for a query's scores at `count` positions from `low` on, some of which it may not see.
INLINE float weigh_visible(const Attending *j, const Chunk *chunk, int query, int low, int count, float *scores, float *top) {
    int from = MAX(0, visible_low(j, chunk, query) - low), to = MIN(count, visible_high(j, chunk, query) - low);
    if (from >= to) {
        memset(scores, 0, count * sizeof(float));
        return 0;
    }
    float cap = j->a->soft_cap * LOG2_E;  // scores are in units of log 2
    for (int i = 0; cap && i < count; i += LANES) WRITE(scores + i, cap * hyperbolic_tangent(load(scores + i) / cap));
    for (int i = 0; i < from; i++) scores[i] = -INFINITY;
    for (int i = to; i < count; i++) scores[i] = -INFINITY;
    if (j->a->format == CODES16) return weigh(scores, count, top, CODES16);
    return depth_of(j->a->format) == 2 ? weigh(scores, count, top, BF16) : weigh(scores, count, top, F32);
}

// A work's queries in one span. They pass over each panel of keys or values, a tile at a time, while it is in the cache.
typedef struct {
    const Attending *j;
    const Work *w;
    const char *queries;
    int low, count, tiles;  // `count` positions from `low` on, in whole blocks
    struct {
        int first, rows, from, to;  // its queries, and the whole blocks of those positions that any of them sees
    } tile[TASK_QUERIES / ROWS];
    int blocks[SPAN / BLOCK];
    _Alignas(64) float scores[TASK_QUERIES][SPAN + BLOCK];  // and later their weights, each from its tile's `from` on
    float tops[TASK_QUERIES], totals[TASK_QUERIES], gains[TASK_QUERIES];  // a gain is what a weight of one stands for
} SpanPass;

static void begin_span(SpanPass *p, const Attending *j, const Work *w, int span) {
    const Chunk *chunk = w->chunk;
    p->j = j, p->w = w, p->tiles = CEIL_DIV(w->count, ROWS), p->count = 0;
    size_t row = (size_t)w->kv_head * j->context->step->rows + chunk->row;
    p->queries = j->queries + (row * j->group + w->first) * j->query_bytes;
    p->low = MAX(span * SPAN, visible_low(j, chunk, w->first)) / BLOCK * BLOCK;
    for (int i = 0; i < p->tiles; i++) {
        int first = i * w->count / p->tiles, end = (i + 1) * w->count / p->tiles;
        int high = ROUND_UP(MIN((span + 1) * SPAN, visible_high(j, chunk, w->first + end - 1)), BLOCK);
        p->count = MAX(0, high - p->low);
        p->tile[i].first = first, p->tile[i].rows = end - first, p->tile[i].to = p->count;
        p->tile[i].from = MIN(p->count, MAX(0, visible_low(j, chunk, w->first + first) / BLOCK * BLOCK - p->low));
    }
    for (int i = 0; i < p->count / BLOCK; i++)
        p->blocks[i] = place(j->a, w->kv_head, block_table(j, chunk)[p->low / BLOCK + i]);
}

INLINE const char *block_at(const SpanPass *p, const char *cache, int position) {
    return cache + p->blocks[MIN(position, p->count - 1) / BLOCK] * p->j->block_bytes;
}

INLINE const char *query_at(const SpanPass *p, int query) { return p->queries + query * p->j->query_bytes; }

// The keys that this thread is likely to read next: those of the next span, or else of the next key head.
static Streams next_keys(const SpanPass *p) {
    const Attending *j = p->j;
    const Chunk *chunk = p->w->chunk;
    int kv_head = p->w->kv_head, low = p->low + p->count, end = p->w->first + p->w->count;
    if (low >= visible_high(j, chunk, end - 1)) kv_head += end == chunk->count * j->group, low = visible_low(j, chunk, 0);
    int middle = MIN(low + p->count / 2, visible_high(j, chunk, end - 1) - 1);
    ptrdiff_t first = place(j->a, kv_head, block_table(j, chunk)[low / BLOCK]) * j->block_bytes;
    return (Streams){j->a->keys + first, place(j->a, kv_head, block_table(j, chunk)[middle / BLOCK]) * j->block_bytes - first};
}

// Meanwhile it asks for the values.
static void score_span(SpanPass *p) {
    const Attending *j = p->j;
    int format = j->a->format, lane_bytes = depth_of(format) * b_size(format);
    Tile t = {.a_stride = j->query_bytes, .b_step = BLOCK * lane_bytes, .steps = j->size / depth_of(format),
              .blocks = ONE_SEGMENT, .segments = 1, .ahead_step = COLUMNS * lane_bytes / p->tiles, .c_stride = SPAN + BLOCK};
    size_t share = t.steps * t.ahead_step;
    int half = ROUND_UP(p->count, STREAMS * BLOCK) / STREAMS;
    for (int column = 0; column < p->count; column += COLUMNS) {
        for (int v = 0; v < VECTORS; v++) {
            int at = MIN(column + v * LANES, p->count - LANES);
            t.b[v] = block_at(p, j->a->keys, at) + at % BLOCK * lane_bytes;
        }
        const char *values = block_at(p, j->a->values, column / STREAMS);
        Streams ahead = {values, block_at(p, j->a->values, half + column / STREAMS) - values};
        for (int i = 0; i < p->tiles; i++) {
            if (column + COLUMNS <= p->tile[i].from || column >= p->tile[i].to) continue;
            t.a = query_at(p, p->tile[i].first), t.c = &p->scores[p->tile[i].first][column];
            t.ahead = after(ahead, (column / COLUMNS % STREAMS * p->tiles + i) * share);
            multiply(&t, p->tile[i].rows, format);
        }
    }
}

static void weigh_span(SpanPass *p) {
    const Attending *j = p->j;
    int format = j->a->format;
    _Alignas(64) float key_scales[SPAN], value_scales[SPAN];
    for (int i = 0; has_scales(format) && i < p->count; i += BLOCK) {
        memcpy(key_scales + i, block_scales(block_at(p, j->a->keys, i), j->size, 0, format), BLOCK * sizeof(float));
        memcpy(value_scales + i, block_scales(block_at(p, j->a->values, i), j->size, 0, format), BLOCK * sizeof(float));
    }
    for (int i = 0; i < p->tiles; i++)
        for (int r = p->tile[i].first; r < p->tile[i].first + p->tile[i].rows; r++) {
            int from = p->tile[i].from, count = p->tile[i].to - from;
            float *row = p->scores[r] + from;
            float own_scale = format == CODES16 ? *query_scale(j, query_at(p, r)) : 1;
            if (has_scales(format)) scale_by(row, key_scales + from, own_scale, count);
            p->totals[r] = weigh_visible(j, p->w->chunk, p->w->first + r, p->low + from, count, row, &p->tops[r]);
            if (format == CODES8) scale_by(row, value_scales + from, 1, count);
            p->gains[r] = format == CODES16 ? encode_weights(row, value_scales + from, count) : 1;
        }
}

// Meanwhile it asks for the next keys.
static void mix_span(const SpanPass *p, char *partials) {
    const Attending *j = p->j;
    int format = j->a->format, lane_bytes = depth_of(format) * b_size(format), padded = ROUND_UP(j->size, COLUMNS);
    _Alignas(64) float mixed[p->w->count][padded];
    Tile t = {.a_stride = sizeof p->scores[0], .b_step = STRIP * lane_bytes, .steps = BLOCK / depth_of(format),
              .block_bytes = j->block_bytes, .ahead_step = COLUMNS * lane_bytes / p->tiles, .c_stride = padded};
    size_t share = p->count / depth_of(format) * t.ahead_step;
    Streams ahead = next_keys(p);
    for (int column = 0; column < j->size; column += COLUMNS) {
        for (int v = 0; v < VECTORS; v++) {
            int at = MIN(column + v * LANES, j->size - LANES);
            t.b[v] = j->a->values + at / STRIP * STRIP * BLOCK * b_size(format) + at % STRIP * lane_bytes;
        }
        for (int i = 0; i < p->tiles; i++, ahead = after(ahead, share)) {
            int first = p->tile[i].first, from = p->tile[i].from;
            t.a = (const char *)(p->scores[first] + from), t.c = &mixed[first][column], t.ahead = ahead;
            t.blocks = p->blocks + from / BLOCK, t.segments = (p->tile[i].to - from) / BLOCK;
            multiply(&t, p->tile[i].rows, format);
        }
    }
    for (int r = 0; r < p->w->count; r++) {
        if (p->totals[r] == 0) continue;
        for (int i = 0; format == CODES16 && i < j->size; i += LANES) WRITE(mixed[r] + i, load(mixed[r] + i) * p->gains[r]);
        merge((Partial *)(partials + r * j->partial_bytes), p->tops[r], p->totals[r], mixed[r], j->size);
    }
}

static void attend_span(const Attending *j, const Work *w, int span, char *partials) {
    SpanPass pass;
    begin_span(&pass, j, w, span);
    if (!pass.count) return;
    score_span(&pass);
    weigh_span(&pass);
    mix_span(&pass, partials);
}

static bool write_and_attend(Context *context, Attending *j, Task *write, void *job);  // attention_plan.h

static bool attend(Context *context, const Op *op) {
    const Step *step = context->step;
    const Attention *a = &op->attention;
    Attending j = {context, a, step->slots[op->source], step->slots[op->target], .attend_span = attend_span};
    j.size = ROUND_UP(a->head_size, 16), j.spares = op->spared == op->width;
    j.qkv_stride = ROUND_UP(op->source_width, GROUP);
    j.target_stride = ROUND_UP(op->width, GROUP);
    j.query_bytes = j.size * a_size(a->format) + (a->format == CODES16) * sizeof(float);
    j.block_bytes = block_size(j.size, 1, a->format);
    return write_and_attend(context, &j, write_rows, &j);
}
