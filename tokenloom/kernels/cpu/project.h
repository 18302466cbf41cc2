// Norm, product, bias, activation and residual as one operation; and looking tokens up in a packed matrix.

enum {
    STAGE_ROWS = 16,  // in a task that prepares A
    TASK_ROWS = 48,   // in a task that multiplies, beside GROUP columns
    SLICE = 1024,     // inputs at a time, so that a panel of any height is reused from the cache
    LEAD = 4096,      // bytes by which prefetching leads a lone tile
};

typedef struct {
    const Op *op;
    const float *source;
    float *target;
    char *staged;
    size_t staged_stride;
    int rows, row_blocks;
} Projection;

// Each group of each row has a scale of its own. One for the batch would let neighbours change an answer.
INLINE void quantize(const vf *x, Quantized *to) {
    vf most = {0}, poison = {0}, total = {0};
    for (int v = 0; v < GROUP / LANES; v++) most = at_least(magnitude(x[v]), most), poison += x[v] * 0;
    float top = lane_max(most), inverse = top > 1e-30f ? 127 / top : 0;
    for (int v = 0; v < GROUP / LANES; v++) {
        vf rounded = x[v] * inverse + ROUNDER;
        total += rounded - ROUNDER;
        WRITE(to->values + v * LANES, __builtin_convertvector((vi)rounded, vb));
    }
    to->scale = top / 127 + lane_sum(poison);
    to->correction = to->scale == to->scale ? -INT8_OFFSET * (int)lane_sum(total) : 0;
}

static void stage_rows(void *job, int index, int thread) {
    const Projection *p = job;
    const Norm *norm = &p->op->norm;
    int size = p->op->matrix.inputs, format = p->op->matrix.format;
    for (int row = index * STAGE_ROWS; row < MIN(p->rows, (index + 1) * STAGE_ROWS); row++) {
        const float *x = p->source + (size_t)row * ROUND_UP(size, GROUP);
        char *staged = p->staged + row * p->staged_stride;
        Moments m = moments(x, size, norm);
        for (int i = 0; i < size; i += GROUP) {
            vf y[GROUP / LANES];
            for (int v = 0; v < GROUP / LANES; v++) y[v] = normalized(x, i + v * LANES, size, norm, m);
            if (format == INT8) quantize(y, (Quantized *)staged + i / GROUP);
            else for (int v = 0; v < GROUP / LANES; v++) write_a(staged, i + v * LANES, y[v], format);
        }
    }
}

// The bytes that `inputs`, a multiple of GROUP, take in a row of A; and the steps that they take in a panel.
INLINE size_t a_bytes(int inputs, int format) {
    return format == INT8 ? inputs / GROUP * sizeof(Quantized) : (size_t)inputs * a_size(format);
}
INLINE int b_steps(int inputs, int format) { return inputs / depth_of(format) + (format == INT8 ? inputs / GROUP : 0); }

static void project_group(void *job, int index, int thread) {
    const Projection *p = job;
    const Op *op = p->op;
    const Matrix *matrix = &op->matrix;
    int group = index / p->row_blocks, block = index % p->row_blocks, format = matrix->format;
    int all_tiles = CEIL_DIV(p->rows, ROWS), first_tile = block * all_tiles / p->row_blocks;
    int tiles = (block + 1) * all_tiles / p->row_blocks - first_tile;
    int bounds[TASK_ROWS / ROWS + 1];  // tiles are as even as they can be, since a short one runs no faster
    for (int i = 0; i <= tiles; i++) bounds[i] = (int64_t)(first_tile + i) * p->rows / all_tiles;

    _Alignas(64) float sums[TASK_ROWS][GROUP];
    int inputs = ROUND_UP(matrix->inputs, GROUP), lane_bytes = depth_of(format) * b_size(format);
    Tile t = {.a_stride = p->staged_stride, .b_step = COLUMNS * lane_bytes, .blocks = ONE_SEGMENT,
              .segments = 1, .c_stride = GROUP};
    const char *b = matrix->data + (size_t)group * b_steps(inputs, format) * GROUP * lane_bytes;
    for (int column = 0; column < GROUP; column += COLUMNS)
        for (int k = 0; k < inputs; k += SLICE, b += t.steps * t.b_step) {
            t.steps = b_steps(MIN(SLICE, inputs - k), format);
            t.resume = k > 0;
            for (int v = 0; v < VECTORS; v++) t.b[v] = b + v * LANES * lane_bytes;
            // Several tiles share the fetching of the next slice, which keeps memory busy while they compute.
            t.ahead_step = t.b_step / tiles;
            for (int i = 0; i < tiles; i++) {
                t.ahead = tiles == 1 ? b + LEAD : b + t.steps * (t.b_step + i * t.ahead_step);
                t.a = p->staged + bounds[i] * p->staged_stride + a_bytes(k, format);
                t.c = &sums[bounds[i] - bounds[0]][column];
                multiply(&t, bounds[i + 1] - bounds[i], format);
            }
        }

    int width = matrix->gated ? GROUP / 2 : GROUP;
    for (int row = bounds[0]; row < bounds[tiles]; row++) {
        float *sum = sums[row - bounds[0]], *to = p->target + (size_t)row * ROUND_UP(op->width, GROUP) + group * width;
        for (int i = 0; matrix->bias && i < GROUP; i += LANES)
            WRITE(sum + i, load(sum + i) + load(matrix->bias + group * GROUP + i));
        for (int i = 0; i < width; i += LANES) {
            vf y = matrix->gated ? activate_gated(load(sum + i), load(sum + width + i), op->activation)
                                 : activate(load(sum + i), op->activation);
            y *= op->scale;
            WRITE(to + i, op->residual ? load(to + i) + y : y);
        }
    }
}

static bool project(Context *context, const Op *op) {
    const Step *step = context->step;
    Projection p = {.op = op, .source = step->slots[op->source], .target = step->slots[op->target]};
    p.rows = op->outputs_only ? step->output_count : step->rows;
    p.row_blocks = CEIL_DIV(p.rows, TASK_ROWS);
    p.staged_stride = a_bytes(ROUND_UP(op->matrix.inputs, GROUP), op->matrix.format);
    if (!(p.staged = scratch(context, STAGED, p.rows * p.staged_stride))) return false;
    parallel(context->pool, CEIL_DIV(p.rows, STAGE_ROWS), stage_rows, &p);
    parallel(context->pool, op->matrix.columns / GROUP * p.row_blocks, project_group, &p);
    return true;
}

// A table is packed like any matrix, so that a tied head shares its memory: a token is one of its columns.
static void add_column(const Matrix *table, int column, float *to) {
    int format = table->format, depth = depth_of(format), size = b_size(format);
    int inputs = ROUND_UP(table->inputs, GROUP);
    const char *top = table->data + ((size_t)(column / COLUMNS) * inputs * COLUMNS + column % COLUMNS * depth) * size;
    for (int i = 0; i < inputs; i += LANES) {
        vf x = {0};
        vh narrow = {0};
        for (int lane = 0; lane < LANES; lane++) {
            int within = (i + lane) & (depth - 1);
            const char *at = top + ((size_t)(i + lane - within) * COLUMNS + within) * size;
            if (format == F32) x[lane] = READ(float, at);
            else narrow[lane] = READ(uint16_t, at);
        }
        if (format != F32) x = format == F16 ? from_f16(narrow) : from_bf16(narrow);
        WRITE(to + i, load(to + i) + swapped(x, format));
    }
}

typedef struct {
    const Context *context;
    const Op *op;
} Embedding;

static void embed_row(void *job, int row, int thread) {
    const Embedding *e = job;
    size_t stride = ROUND_UP(e->op->width, GROUP);
    float *to = memset(e->context->step->slots[e->op->target] + row * stride, 0, stride * sizeof(float));
    add_column(&e->op->matrix, e->context->step->tokens[row], to);
    if (e->op->positions.data) add_column(&e->op->positions, row_position(e->context, row), to);
    for (size_t i = 0; i < stride; i += LANES) WRITE(to + i, load(to + i) * e->op->scale);
}

static bool embed(Context *context, const Op *op) {
    parallel(context->pool, context->step->rows, embed_row, &(Embedding){context, op});
    return true;
}
