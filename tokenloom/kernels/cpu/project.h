// Norm, product, adapter, bias, activation and residual as one operation.
//
// It takes two parallel passes. The first is in staging.h. In the second, a task takes a block of rows and up to GROUP
// output columns. Projections of one source share both passes, so that a narrow one leaves no threads idle.

enum { TASKS_A_THREAD = 12, FEWEST_TASK_ROWS = 2 * ROWS };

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
    while (threads > 1 && tasks < TASKS_A_THREAD * threads && columns > COLUMNS) {
        // Few rows wait for memory, which a task with too few panels for its streams reads more slowly.
        if (columns == STREAMS * COLUMNS && all->rows <= ROWS * all->share_count && tasks >= 2 * threads) break;
        tasks = cut_tasks(all, count, columns /= 2, rows);
    }
    while (threads > 1 && tasks < TASKS_A_THREAD / 3 * threads && rows > FEWEST_TASK_ROWS && all->rows > FEWEST_TASK_ROWS)
        tasks = cut_tasks(all, count, columns, rows /= 2);
    return tasks;
}

// Whether any row has an adapter to apply. If so, `room` gets the rows in the order of their adapters.
static bool order_by_adapter(Projection *p, int *room) {
    bool adapted = false;
    int highest = 0;
    for (int row = 0; row < p->rows; row++) highest = MAX(highest, p->adapters[row]);
    for (const Share *share = p->shares; highest && share < p->shares + p->share_count; share++)
        for (int i = 0; i < share->matrix.count; i++) adapted |= share->matrix.parts[i].max_rank > 0;
    int starts[highest + 2];
    if (adapted) sort_by_key(p->adapters, p->rows, highest + 1, starts, room);
    else p->adapters = NULL;
    return adapted;
}

static bool run_projections(Context *context, const Projection *given, int count) {
    Projection all[count];
    memcpy(all, given, sizeof all);
    size_t bytes = 0;
    for (Projection *p = all; p < all + count; p++)
        for (Share *share = p->shares; share < p->shares + p->share_count; share++)
            bytes += share->rows * staged_before(&share->matrix, share->matrix.count);
    char *staged = scratch(context, STAGED, bytes + all->rows * sizeof(int));
    if (!staged) return false;
    int *order = (int *)(staged + bytes);
    Staging staging = {all, count};
    for (Projection *p = all; p < all + count; p++) {
        for (Share *share = p->shares; share < p->shares + p->share_count; share++)
            share->staged = staged, staged += share->rows * staged_before(&share->matrix, share->matrix.count);
        if (order_by_adapter(p, order) && !p->places) staging.order = order;
    }
    int tasks = plan_tasks(all, count, context->threads);
    parallel(context->pool, all->places ? all->rows / all->uses : all->rows, stage_task, &staging);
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
