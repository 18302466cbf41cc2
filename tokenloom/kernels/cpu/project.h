// Norm, product, adapter, bias, activation and residual as one operation.
//
// It takes two parallel passes. The first stages each row: it is normalized, and written in the form that each part
// multiplies. In the second, a task takes a block of rows and up to GROUP output columns. Projections that do not
// depend on each other share both passes, so that a narrow one leaves no threads idle.

enum { TASKS_A_THREAD = 12, FEWEST_TASK_ROWS = 2 * ROWS };

// The rows that meet one matrix: all of them, or those that chose one expert.
typedef struct {
    Matrix matrix;
    int first, rows;
    int first_task, blocks;  // its rows are cut into that many
    char *staged;
} Share;

typedef struct {
    const float *source;
    const int *source_rows;  // where each row is in the source; NULL if they are in order
    const int *adapters;     // each row's; NULL if none has one
    const Norm *norm;
    const float *gains;  // if given, each row's multiplies its normalized values
    int activation, residual;
    float scale;
    float *target;
    int width;  // of the target
    int spared;  // as in Op
    const bool *is_output;
    Share *shares;
    int share_count, rows;
    const int *by_adapter;  // the rows, sorted so that one thread reads an adapter's weights for all its rows
    int task_columns, end_task;
} Projection;

// Each part has its shrunk rows and then, unless it uses an earlier part's, its A. This counts the bytes of one row.
static size_t staged_before(const Matrix *matrix, int index) {
    size_t bytes = 0;
    for (int i = 0; i < index; i++) {
        const Part *part = &matrix->parts[i];
        bytes += shrunk_bytes(part);
        if (part->staged_by == i) bytes += a_bytes(ROUND_UP(part->inputs, GROUP), a_format(part));
    }
    return bytes;
}
INLINE char *shrunk_rows(const Share *share, int index) {
    return share->staged + share->rows * staged_before(&share->matrix, index);
}
INLINE char *staged_rows(const Share *share, int index) {
    int owner = share->matrix.parts[index].staged_by;
    return shrunk_rows(share, owner) + share->rows * shrunk_bytes(&share->matrix.parts[owner]);
}

static void stage_row(const Projection *p, int row) {
    const Share *share = p->shares;
    while (row >= share->first + share->rows) share++;
    int size = share->matrix.parts->inputs, padded = ROUND_UP(size, GROUP), within = row - share->first;
    const float *source = p->source + (size_t)(p->source_rows ? p->source_rows[row] : row) * padded;
    _Alignas(64) float x[padded];
    Moments m = moments(source, size, p->norm);
    for (int i = 0; i < padded; i += LANES) WRITE(x + i, normalized(source, i, size, p->norm, m));
    for (int i = 0; p->gains && i < padded; i += LANES) WRITE(x + i, load(x + i) * p->gains[row]);
    for (int i = 0; i < share->matrix.count; i++) {
        const Part *part = &share->matrix.parts[i];
        const LowRank *adapter = p->adapters ? low_rank(part, p->adapters[row]) : NULL;
        if (part->staged_by == i) stage(part, x, staged_rows(share, i), within, share->rows);
        if (adapter) shrink(part, adapter, x, shrunk_rows(share, i) + within * shrunk_bytes(part));
    }
}

static void stage_task(void *job, int row, int thread) {
    const Projection *p = job;
    for (; row >= p->rows; p++) row -= p->rows;
    stage_row(p, p->adapters ? p->by_adapter[row] : row);
}

static void multiply_part(const Projection *p, const Share *share, int index, const RowBlock *block, Columns columns,
                          float sums[][GROUP]) {
    const Part *part = &share->matrix.parts[index];
    int first = block->bounds[0], count = block->bounds[block->tiles] - first;
    (coded(part->format) ? multiply_coded : multiply_plain)(part, staged_rows(share, index), block, columns, sums);
    if (p->adapters && part->max_rank) {
        const char *shrunk = shrunk_rows(share, index) + first * shrunk_bytes(part);
        expand(part, shrunk, p->adapters + share->first + first, count, columns, sums);
    }
    for (int row = 0; part->bias && row < count; row++)
        for (int i = 0; i < columns.count; i += LANES)
            WRITE(sums[row] + i, load(sums[row] + i) + load(part->bias + columns.first + i));
}

// The runs of so many columns that a matrix's outputs make.
static int strips_of(const Matrix *matrix, int columns) {
    int strips = 0;
    for (int i = 0; i < (matrix->gated ? 1 : matrix->count); i++) strips += CEIL_DIV(matrix->parts[i].outputs, columns);
    return strips;
}

static void multiply_task(void *job, int index, int thread) {
    const Projection *p = job;
    while (index >= p->end_task) p++;
    const Share *share = p->shares;
    for (int count = p->share_count; count > 1; count -= count / 2)
        if (index >= share[count / 2].first_task) share += count / 2;
    const Matrix *matrix = &share->matrix;
    int blocks = share->blocks, first = (index - share->first_task) / blocks * p->task_columns;
    RowBlock block = row_block(share->rows, blocks, (index - share->first_task) % blocks);
    int part = 0, column = 0;
    for (; first >= matrix->parts[part].outputs; part++)
        first -= ROUND_UP(matrix->parts[part].outputs, p->task_columns), column += matrix->parts[part].outputs;
    int width = MIN(p->task_columns, matrix->parts[part].outputs - first);
    if (column + first + width <= p->spared)
        block = narrowed(&block, outputs_among(p->is_output, (Rows){block.bounds[0], block.bounds[block.tiles]}));
    if (!block.tiles) return;

    size_t stride = ROUND_UP(p->width, GROUP), rows = block.bounds[block.tiles] - block.bounds[0];
    float *to = p->target + (share->first + block.bounds[0]) * stride + column + first;
    // Rows lie too far apart for the processor to guess the next.
    for (size_t r = 0; r < rows; r++) prefetch_bytes((const char *)(to + r * stride), width * sizeof(float));

    _Alignas(64) float sums[TASK_ROWS][GROUP], ups[TASK_ROWS][GROUP];
    multiply_part(p, share, part, &block, (Columns){first, width}, sums);
    if (matrix->gated) multiply_part(p, share, 1, &block, (Columns){first, width}, ups);

    const float scale = p->scale;
    const bool residual = p->residual;
    for (size_t r = 0; r < rows; r++, to += stride) {
        if (p->activation || matrix->gated) activate_all(sums[r], matrix->gated ? ups[r] : NULL, width, p->activation);
        int i = 0;
        for (; i + LANES <= width; i += LANES)
            WRITE(to + i, residual ? load(to + i) + load(sums[r] + i) * scale : load(sums[r] + i) * scale);
        for (; i < width; i++) to[i] = residual ? to[i] + sums[r][i] * scale : sums[r][i] * scale;
    }
}

// Give each of `count` items its place in a stable order by key, where keys are below `limit`. Afterwards the items
// of key k start at starts[k], and end at starts[k + 1].
static void sort_by_key(const int *keys, int count, int limit, int *starts, int *sorted) {
    memset(starts, 0, (limit + 1) * sizeof(int));
    for (int i = 0; i < count; i++) starts[keys[i]]++;
    for (int key = 1; key <= limit; key++) starts[key] += starts[key - 1];
    for (int i = count - 1; i >= 0; i--) sorted[--starts[keys[i]]] = i;
}

// Cut the products into tasks of at most so many columns and rows. Returns how many that makes.
static int cut_tasks(Projection *all, int count, int columns, int rows) {
    int tasks = 0;
    for (Projection *p = all; p < all + count; p++) {
        int strips = p->share_count ? strips_of(&p->shares->matrix, columns) : 0;  // all shares have one shape
        for (Share *share = p->shares; share < p->shares + p->share_count; share++) {
            share->blocks = CEIL_DIV(share->rows, rows);
            share->first_task = tasks, tasks += strips * share->blocks;
        }
        p->task_columns = columns, p->end_task = tasks;
    }
    return tasks;
}

// Many threads need small tasks. Narrow ones cost little, so those come first; short ones read the weights again.
static int plan_tasks(Projection *all, int count, int threads) {
    int columns = GROUP, rows = TASK_ROWS, tasks = cut_tasks(all, count, columns, rows);
    while (threads > 1 && tasks < TASKS_A_THREAD * threads && columns > COLUMNS)
        tasks = cut_tasks(all, count, columns /= 2, rows);
    while (threads > 1 && tasks < TASKS_A_THREAD / 3 * threads && rows > FEWEST_TASK_ROWS && all->rows > FEWEST_TASK_ROWS)
        tasks = cut_tasks(all, count, columns, rows /= 2);
    return tasks;
}

// `room` holds a number for each row.
static void order_by_adapter(Projection *p, int *room) {
    bool adapted = false;
    int highest = 0;
    for (int row = 0; row < p->rows; row++) highest = MAX(highest, p->adapters[row]);
    for (const Share *share = p->shares; highest && share < p->shares + p->share_count; share++)
        for (int i = 0; i < share->matrix.count; i++) adapted |= share->matrix.parts[i].max_rank > 0;
    int starts[highest + 2];
    if (adapted) sort_by_key(p->adapters, p->rows, highest + 1, starts, room);
    else p->adapters = NULL;
    p->by_adapter = room;
}

static bool run_projections(Context *context, const Projection *given, int count) {
    Projection all[count];
    memcpy(all, given, sizeof all);
    size_t bytes = 0;
    int rows = 0;
    for (Projection *p = all; p < all + count; rows += p++->rows)
        for (Share *share = p->shares; share < p->shares + p->share_count; share++)
            bytes += share->rows * staged_before(&share->matrix, share->matrix.count);
    char *staged = scratch(context, STAGED, bytes + rows * sizeof(int));
    if (!staged) return false;
    int *order = (int *)(staged + bytes);
    for (Projection *p = all; p < all + count; order += p++->rows) {
        for (Share *share = p->shares; share < p->shares + p->share_count; share++)
            share->staged = staged, staged += share->rows * staged_before(&share->matrix, share->matrix.count);
        order_by_adapter(p, order);
    }
    int tasks = plan_tasks(all, count, context->threads);
    parallel(context->pool, rows, stage_task, all);
    parallel(context->pool, tasks, multiply_task, all);
    return true;
}

static bool project(Context *context, const Op *op) {
    const Step *step = context->step;
    int count = 1 + op->siblings, rows = op->outputs_only ? step->output_count : step->rows;
    Projection all[count];
    Share shares[count];
    for (int i = 0; i < count; i++, op++) {
        shares[i] = (Share){op->matrix, 0, rows};
        all[i] = (Projection){.source = step->slots[op->source], .adapters = row_adapters(context, op), .norm = &op->norm,
                              .activation = op->activation, .residual = op->residual, .scale = op->scale,
                              .target = step->slots[op->target], .width = op->width,
                              .spared = op->spared, .is_output = context->is_output,
                              .shares = &shares[i], .share_count = 1, .rows = rows};
    }
    return run_projections(context, all, count);
}
