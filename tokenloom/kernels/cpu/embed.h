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

static void read_coded_column(const Part *table, int column, float *to) {
    const char *from = table->data + (size_t)(column / COLUMNS) * COLUMNS * coded_bytes(table);
    Header header;
    _Alignas(64) float wide[GROUP][COLUMNS];
    for (int k = 0; k < table->inputs; k += SUPERBLOCK) {
        read_header(table, from, &header, (Streams){from});
        from += header_bytes(table) * COLUMNS;
        for (int i = k; i < MIN(k + SUPERBLOCK, table->inputs); i++) {
            if (i % GROUP == 0) widen(table, from, &header, i - k, column % COLUMNS / LANES, wide);
            to[table->order ? table->order[i] : i] = wide[i % GROUP][column % COLUMNS];
        }
        from += SUPERBLOCK / UNIT * unit_bytes(table->format);
    }
}

static void add_row(const Matrix *matrix, int token, int adapter_number, float *to) {
    const Part *table = matrix->parts;
    for (; token >= table->outputs && table + 1 < matrix->parts + matrix->count; table++) token -= table->outputs;
    int inputs = ROUND_UP(table->inputs, GROUP), format = table->adapter_format;
    float row[inputs];
    memset(row, 0, sizeof row);
    if (coded(table->format)) read_coded_column(table, token, row);
    else read_column(table->data, table->format, inputs, token, row);
    const LowRank *adapter = low_rank(table, adapter_number);
    if (adapter) {
        float b[ROUND_UP(adapter->rank, LANES)];
        read_column(adapter->b, format, adapter->rank, token, b);
        for (int r = 0; r < adapter->rank; r++)
            for (int i = 0; i < inputs; i += LANES) {
                vf a = read_floats(adapter->a + ((size_t)r * inputs + i) * b_size(format), format);
                WRITE(row + i, fused(splat(b[r]), a, load(row + i)));
            }
    }
    for (int i = 0; i < inputs; i += LANES) WRITE(to + i, load(to + i) + load(row + i));
}

typedef struct {
    const Context *context;
    const Op *op;
} Embedding;

static void embed_row(void *job, int row, int thread) {
    const Embedding *e = job;
    const Op *op = e->op;
    int stride = ROUND_UP(op->width, GROUP), adapter = e->context->row_chunks[row]->adapter;
    float *to = memset(row_of(e->context->step, op->target, op->width, row), 0, stride * sizeof(float));
    add_row(&op->matrix, e->context->step->tokens[row], adapter, to);
    if (op->positions.parts) add_row(&op->positions, row_position(e->context, row), adapter, to);
    for (int i = 0; i < stride; i += LANES) WRITE(to + i, load(to + i) * op->scale);
}

static bool embed(Context *context, const Op *op) {
    parallel(context->pool, context->step->rows, embed_row, &(Embedding){context, op});
    return true;
}
