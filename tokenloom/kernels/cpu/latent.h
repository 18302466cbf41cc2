// Latent attention: attend.h's attention with one wide key head, between two projections with a matrix for each head.
//
// A position's value is the start of its key, and the cache holds only the key. Mixing needs it the other way round,
// so a work transposes a few dimensions of a span at a time, once for all of its queries.

typedef struct {
    Attending attending;
    const Op *op;
    int plain_size, key_size, value_size;  // of a query head's plain part, a padded key, and a head's result
    // [heads][rows], each padded to a multiple of GROUP: the plain parts of the queries, and later the results.
    float *narrow;
    float *wide;  // the queries in the latent's space; later the mixed latents, as [rows][heads]
} Latent;

// Of a block of keys, STRIP dimensions from [STRIP / depth][BLOCK][depth] to [BLOCK / depth][STRIP][depth].
// Compilers turn these loops into shuffles of whole vectors.
#define TRANSPOSE(name, type, size, element)                                                   \
    static __attribute__((noinline)) void name(const type *restrict from, type *restrict to) { \
        PRAGMA(GCC unroll 1) for (int i = 0; i < size; i++)                                    \
            PRAGMA(GCC unroll 16) for (int k = 0; k < size; k++) {                             \
                type x = from[i * size + k];                                                   \
                to[k * size + i] = element;                                                    \
            }                                                                                  \
    }
TRANSPOSE(transpose_floats, uint32_t, 16, x)
TRANSPOSE(transpose_halves, uint16_t, 16, x)
TRANSPOSE(transpose_bytes, uint8_t, 16, x)
// Two positions of two dimensions fill 64 bits, in which the middle values trade places.
TRANSPOSE(transpose_pairs, uint64_t, 8, (x & 0xffff00000000ffff) | (x >> 16 & 0xffff0000) | (x & 0xffff0000) << 16)

INLINE void transpose_strip(const void *from, void *to, int format) {
    if (format == F32) transpose_floats(from, to);
    else if (format == CODES8) transpose_bytes(from, to);
    else if (depth_of(format) == 2) transpose_pairs(from, to);
    else transpose_halves(from, to);
}

// In eight bits, a latent and its rotary key have a scale each. So a tile of scores is the sum of two products.
static void score_codes(const Latent *l, Tile t, int rows, const float *latent_scales, const float *rotary_scales) {
    int size = l->op->attention.head_size;
    _Alignas(64) float rotary[ROWS][COLUMNS];
    Tile rest = t;
    t.steps = size;
    rest.a += size * sizeof(float), rest.steps -= size, rest.ahead = after(t.ahead, size * t.ahead_step);
    rest.c = rotary[0], rest.c_stride = COLUMNS;
    for (int v = 0; v < VECTORS; v++) rest.b[v] += size * BLOCK;
    multiply(&t, rows, CODES8);
    multiply(&rest, rows, CODES8);
    for (int r = 0; r < rows; r++)
        for (int i = 0; i < COLUMNS; i += LANES) {
            float *to = t.c + r * t.c_stride + i;
            WRITE(to, fused(load(to), load(latent_scales + i), load(rotary[r] + i) * load(rotary_scales + i)));
        }
}

// All of a work's queries pass over each panel of keys or values, which is then read from memory only once.
static void attend_latent_span(const Attending *j, const Work *w, int span, char *partials) {
    const Attention *a = j->a;
    const Chunk *chunk = w->chunk;
    int format = a->format, depth = depth_of(format), lane_bytes = depth * b_size(format);
    int key_size = ((const Latent *)j)->key_size, low = span * SPAN, tiles = CEIL_DIV(w->count, ROWS);
    int count = ROUND_UP(MIN(low + SPAN, visible_high(j, chunk, w->first + w->count - 1)), BLOCK) - low;
    const char *blocks[SPAN / BLOCK];
    for (int i = 0; i < count / BLOCK; i++)
        blocks[i] = a->keys + place(a, 0, block_table(j, chunk)[low / BLOCK + i]) * j->block_bytes;

    _Alignas(64) float scales[2][SPAN];
    for (int i = 0; format == CODES8 && i < ROUND_UP(count, COLUMNS); i += BLOCK)
        for (int part = 0; part < 2; part++)
            memcpy(scales[part] + i, block_scales(blocks[MIN(i, count - 1) / BLOCK], key_size, part, CODES8), BLOCK * sizeof(float));

    _Alignas(64) float scores[TASK_QUERIES][SPAN + BLOCK];
    const char *queries = j->queries + ((size_t)chunk->row * j->group + w->first) * j->query_bytes;
    Tile t = {.a_stride = j->query_bytes, .b_step = BLOCK * lane_bytes, .steps = key_size / depth, .blocks = ONE_SEGMENT,
              .segments = 1, .ahead_step = COLUMNS * lane_bytes / tiles, .c_stride = SPAN + BLOCK};
    for (int column = 0; column < count; column += COLUMNS) {
        for (int v = 0; v < VECTORS; v++) {
            int at = MIN(column + v * LANES, count - LANES);
            t.b[v] = blocks[at / BLOCK] + at % BLOCK * lane_bytes;
        }
        const char *next = blocks[MIN(column + COLUMNS, count - 1) / BLOCK];
        for (int i = 0; i < tiles; i++) {
            int from = i * w->count / tiles;
            t.a = queries + from * j->query_bytes, t.c = &scores[from][column];
            t.ahead = after(streams_of(next, j->block_bytes), i * t.steps * t.ahead_step);
            int rows = (i + 1) * w->count / tiles - from;
            if (format == CODES8) score_codes((const Latent *)j, t, rows, scales[0] + column, scales[1] + column);
            else multiply(&t, rows, format);
        }
    }

    float tops[TASK_QUERIES], totals[TASK_QUERIES];
    for (int r = 0; r < w->count; r++) {
        totals[r] = weigh_visible(j, chunk, w->first + r, low, count, scores[r], &tops[r]);
        if (format == CODES8) scale_by(scores[r], scales[0], 1, count);
    }

    size_t strip_bytes = BLOCK * STRIP * b_size(format);
    _Alignas(64) char strips[COLUMNS / STRIP][SPAN / BLOCK * strip_bytes + 64];
    _Alignas(64) float mixed[TASK_QUERIES][j->size];
    t = (Tile){.a_stride = sizeof scores[0], .b_step = STRIP * lane_bytes, .steps = count / depth, .blocks = ONE_SEGMENT,
               .segments = 1, .ahead = {strips[0]}, .c_stride = j->size};
    for (int v = 0; v < VECTORS; v++) t.b[v] = strips[v * LANES / STRIP] + v * LANES % STRIP * lane_bytes;
    for (int column = 0; column < j->size; column += COLUMNS) {
        for (int i = 0; i < count / BLOCK; i++)
            for (int s = 0; s < COLUMNS / STRIP; s++) {
                int strip = MIN(column / STRIP + s, key_size / STRIP - 1);  // nothing reads what is past the latent
                transpose_strip(blocks[i] + strip * strip_bytes, strips[s] + i * strip_bytes, format);
            }
        for (int i = 0; i < tiles; i++) {
            int from = i * w->count / tiles;
            t.a = (const char *)scores[from], t.c = &mixed[from][column];
            multiply(&t, (i + 1) * w->count / tiles - from, format);
        }
    }
    for (int r = 0; r < w->count; r++)
        if (totals[r] != 0) merge((Partial *)(partials + r * j->partial_bytes), tops[r], totals[r], mixed[r], j->size);
}

INLINE float *of_head(float *all, const Step *step, int head, int row, int size) {
    return all + ((size_t)head * step->rows + row) * ROUND_UP(size, GROUP);
}

static void write_latent_codes(const Latent *l, int row, float *x) {
    const Attention *a = &l->op->attention;
    char *block = a->keys + written_block(&l->attending, row, 0);
    int size = a->head_size, slot = row_position(l->attending.context, row) % BLOCK;
    spread(x + size, a->rotated);
    block_scales(block, l->key_size, 0, CODES8)[slot] = encode(x, size, block + slot, BLOCK);
    block_scales(block, l->key_size, 1, CODES8)[slot] = encode(x + size, a->rotated, block + size * BLOCK + slot, BLOCK);
}

// Latents in eight bits are mixed as they are stored, and `spread` is its own inverse.
static void gather_mixed(void *job, int index, int thread) {
    const Latent *l = job;
    const Attending *j = &l->attending;
    for (int row = index * WRITE_ROWS; row < MIN(j->context->step->rows, (index + 1) * WRITE_ROWS); row++)
        for (int h = 0; h < j->a->heads; h++)
            spread(l->wide + row * j->target_stride + h * j->size, l->op->attention.head_size);
}

static void write_latents(void *job, int index, int thread) {
    const Latent *l = job;
    const Attending *j = &l->attending;
    const Op *op = l->op;
    const Attention *a = &op->attention;
    const Step *step = j->context->step;
    int size = a->head_size, rotated = a->rotated;
    float x[l->key_size];
    memset(x, 0, sizeof x);
    int first = index / j->write_parts * WRITE_ROWS, part = index % j->write_parts;
    for (int row = first; row < MIN(step->rows, first + WRITE_ROWS); row++) {
        const float *angles = rotary_row(a, step->rotary_rows[row]);
        const float *turning = row_of(step, op->source, op->source_width, row) + a->heads * l->plain_size;
        for (int h = part * a->heads / j->write_parts; h < (part + 1) * a->heads / j->write_parts; h++) {
            memcpy(x, of_head(l->wide, step, h, row, size), size * sizeof(float));
            memcpy(x + size, turning + h * rotated, rotated * sizeof(float));
            rotate(x + size, rotated / 2, angles);
            if (a->format == CODES8) spread(x, size), spread(x + size, rotated);
            char *to = j->queries + ((size_t)row * a->heads + h) * j->query_bytes;
            for (int i = 0; i < l->key_size; i += LANES) write_a(to, i, load(x + i) * (a->scale * LOG2_E), a->format);
        }
        if (part) continue;
        const float *latent = row_of(step, op->other, op->other_width, row);
        Moments m = moments(latent, size, &a->key_norm);
        for (int i = 0; i < l->key_size; i += LANES) WRITE(x + i, normalized(latent, i, size, &a->key_norm, m));
        if (a->format == CODES8) spread(x, size);
        bool faulty = is_faulty(x, l->key_size, a->format);
        memcpy(x + size, latent + size, rotated * sizeof(float));
        rotate(x + size, rotated / 2, angles);
        if (faulty) memset(x, 0, sizeof x), x[size] = NAN;
        if (a->format == CODES8) write_latent_codes(l, row, x);
        else write_head(j, row, 0, x, NULL, l->key_size);
    }
}

static void split_heads(void *job, int index, int thread) {
    const Latent *l = job;
    const Step *step = l->attending.context->step;
    for (int row = index * WRITE_ROWS, size = l->plain_size; row < MIN(step->rows, (index + 1) * WRITE_ROWS); row++)
        for (int h = 0; h < l->op->attention.heads; h++)
            memcpy(of_head(l->narrow, step, h, row, size),
                   row_of(step, l->op->source, l->op->source_width, row) + h * size, size * sizeof(float));
}

static void join_heads(void *job, int index, int thread) {
    const Latent *l = job;
    const Step *step = l->attending.context->step;
    for (int row = index * WRITE_ROWS, size = l->value_size; row < MIN(step->rows, (index + 1) * WRITE_ROWS); row++)
        for (int h = 0; h < l->op->attention.heads; h++)
            memcpy(row_of(step, l->op->target, l->op->width, row) + h * size, of_head(l->narrow, step, h, row, size),
                   size * sizeof(float));
}

static bool attend_latent(Context *context, const Op *op) {
    const Step *step = context->step;
    Attention a = op->attention;
    int heads = a.heads, pairs = heads * step->rows, tasks = CEIL_DIV(step->rows, WRITE_ROWS), size = a.head_size;
    Latent l = {{context, &a, .attend_span = attend_latent_span}, op, op->source_width / heads - a.rotated,
                ROUND_UP(size + a.rotated, STRIP), op->width / heads};
    Attending *j = &l.attending;
    j->size = a.head_size = ROUND_UP(size, GROUP);  // so that each mixed latent is a row that can be projected
    size_t narrow_size = (size_t)pairs * ROUND_UP(MAX(l.plain_size, l.value_size), GROUP);
    l.narrow = scratch(context, BY_HEAD, (narrow_size + (size_t)pairs * (j->size + 2)) * sizeof(float));
    if (!l.narrow) return false;
    j->target = l.wide = l.narrow + narrow_size;
    j->target_stride = (size_t)heads * j->size, j->spares = op->spared == op->width;
    j->query_bytes = l.key_size * a_size(a.format);
    j->block_bytes = block_size(l.key_size, 2, a.format);
    int *places = (int *)(l.wide + (size_t)pairs * j->size), *adapters = places + pairs, starts[heads + 1];
    for (int h = 0; h <= heads; h++) starts[h] = h * step->rows;
    for (int h = 0, i = 0; h < heads; h++)
        for (int row = 0; row < step->rows; row++, i++) places[row * heads + h] = i, adapters[i] = context->adapters[row];

    Share shares[heads];
    Projection p = {.source = l.narrow, .adapters = adapters, .norm = &(Norm){0}, .scale = 1, .target = l.wide,
                    .width = size, .shares = shares, .share_count = share_rows(op->matrix, heads, starts, shares),
                    .rows = pairs};
    parallel(context->pool, tasks, split_heads, &l);
    if (!run_projections(context, &p, 1) || !write_and_attend(context, j, write_latents, &l)) return false;
    if (a.format == CODES8) parallel(context->pool, tasks, gather_mixed, &l);
    p.source = l.wide, p.places = places, p.uses = 1, p.target = l.narrow, p.width = l.value_size;
    share_rows(op->down, heads, starts, shares);
    if (!run_projections(context, &p, 1)) return false;
    parallel(context->pool, tasks, join_heads, &l);
    return true;
}
