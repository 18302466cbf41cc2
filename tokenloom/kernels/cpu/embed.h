// Looking tokens up. A table is packed like any matrix, so that a tied head shares its memory: a token is a column.

// One column of float panels that have `inputs` inputs, padded with zeros to whole vectors.
static void read_column(const char *panels, int format, int inputs, int column, float *to) {
    int depth = depth_of(format), size = b_size(format);
    const char *top = panels + ((size_t)(column / COLUMNS) * inputs * COLUMNS + column % COLUMNS * depth) * size;
    for (int i = 0; i < inputs; i += LANES) {
        vf x = {0};
        vh narrow = {0};
        for (int lane = 0; lane < MIN(LANES, inputs - i); lane++) {
            int within = (i + lane) & (depth - 1);
            const char *at = top + ((size_t)(i + lane - within) * COLUMNS + within) * size;
            if (format == F32) x[lane] = READ(float, at);
            else narrow[lane] = READ(uint16_t, at);
        }
        WRITE(to + i, format == F32 ? x : read_floats((const char *)&narrow, format));
    }
}

// Its inputs from `first`, the start of a superblock, up to `end`.
static void read_coded_column(const Part *table, int column, int first, int end, float *to) {
    const char *from = table->data + (size_t)(column / COLUMNS) * COLUMNS * coded_bytes(table);
    from += first / SUPERBLOCK * (header_bytes(table) * COLUMNS + SUPERBLOCK / UNIT * unit_bytes(table->format));
    Header header;
    _Alignas(64) float wide[GROUP][COLUMNS];
    for (int k = first; k < MIN(end, table->inputs); k += SUPERBLOCK) {
        read_header(table, from, &header, (Streams){from});
        from += header_bytes(table) * COLUMNS;
        for (int i = k; i < MIN(k + SUPERBLOCK, table->inputs); i++) {
            if (i % GROUP == 0) widen(table, from, &header, i - k, column % COLUMNS / LANES, wide);
            to[table->order ? table->order[i] : i] = wide[i % GROUP][column % COLUMNS];
        }
        from += SUPERBLOCK / UNIT * unit_bytes(table->format);
    }
}

// Adds the values from `first` up to `end`.
static void add_row(const Matrix *matrix, int token, int adapter_number, int first, int end, float *to) {
    const Part *table = matrix->parts;
    for (; token >= table->outputs && table + 1 < matrix->parts + matrix->count; table++) token -= table->outputs;
    int inputs = ROUND_UP(table->inputs, GROUP), format = table->adapter_format;
    float row[inputs];
    memset(row, 0, sizeof row);
    if (coded(table->format)) read_coded_column(table, token, table->order ? 0 : first, table->order ? inputs : end, row);
    else read_column(table->data, table->format, inputs, token, row);
    const LowRank *adapter = low_rank(table, adapter_number);
    if (adapter) {
        float b[ROUND_UP(adapter->rank, LANES)];
        read_column(adapter->b, format, adapter->rank, token, b);
        for (int r = 0; r < adapter->rank; r++)
            for (int i = first; i < end; i += LANES) {
                vf a = read_floats(adapter->a + ((size_t)r * inputs + i) * b_size(format), format);
                WRITE(row + i, fused(splat(b[r]), a, load(row + i)));
            }
    }
    for (int i = first; i < end; i += LANES) WRITE(to + i, load(to + i) + load(row + i));
}

typedef struct {
    const Context *context;
    const Op *op;
    int parts, part_size;  // of a row, which has several if its codes are slow to read and threads are idle
} Embedding;

static void embed_row(void *job, int index, int thread) {
    const Embedding *e = job;
    const Op *op = e->op;
    int row = index / e->parts, adapter = e->context->row_chunks[row]->adapter;
    int first = index % e->parts * e->part_size, end = MIN(first + e->part_size, ROUND_UP(op->width, GROUP));
    float *to = row_of(e->context->step, op->target, op->width, row);
    memset(to + first, 0, (end - first) * sizeof(float));
    add_row(&op->matrix, e->context->step->tokens[row], adapter, first, end, to);
    if (op->positions.parts) add_row(&op->positions, row_position(e->context, row), adapter, first, end, to);
    for (int i = first; i < end; i += LANES) WRITE(to + i, load(to + i) * op->scale);
}

static bool embed(Context *context, const Op *op) {
    int rows = context->step->rows, wanted = coded(op->matrix.parts->format) ? CEIL_DIV(context->threads, MAX(1, rows)) : 1;
    int size = ROUND_UP(CEIL_DIV(op->width, wanted), SUPERBLOCK), parts = CEIL_DIV(op->width, size);
    parallel(context->pool, rows * parts, embed_row, &(Embedding){context, op, parts, size});
    return true;
}
