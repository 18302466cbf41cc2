// LoRA. A row is shrunk to its adapter's rank while it is staged, and expanded into each task's sums.

INLINE const LowRank *low_rank(const Part *part, int adapter) {
    bool adapted = adapter > 0 && adapter <= part->adapter_count && part->adapters[adapter - 1].rank;
    return adapted ? &part->adapters[adapter - 1] : NULL;
}

INLINE size_t shrunk_bytes(const Part *part) { return ROUND_UP(part->max_rank, 16) * sizeof(float); }

INLINE void shrink_as(const LowRank *adapter, const float *x, int inputs, char *to, const int format) {
    const int width = LANES * depth_of(format), size = b_size(format);
    _Alignas(64) char row[inputs * a_size(format)];
    for (int i = 0; i < inputs; i += LANES)
        write_a(row, i, depth_of(format) == 2 ? load(x + i) : swapped(load(x + i), format), format);
    float shrunk[ROUND_UP(adapter->rank, 16)];
    memset(shrunk, 0, sizeof shrunk);
    for (int first = 0; first < adapter->rank; first += RANK_STEP) {
        const char *a = adapter->a + (size_t)first * inputs * size, *ahead = a + MAX(LEAD, RANK_STEP * inputs * size);
        vf sums[RANK_STEP] = {0};
        for (int i = 0; i < inputs; i += width, ahead += RANK_STEP * width * size) {
            prefetch_bytes(ahead, RANK_STEP * width * size);
            vf values = READ(vf, row + i * a_size(format));
            UNROLLED for (int r = 0; r < RANK_STEP; r++)
                sums[r] = multiply_add(sums[r], values, read_b(a + ((size_t)r * inputs + i) * size, format), format);
        }
        UNROLLED for (int r = 0; r < RANK_STEP; r++) shrunk[first + r] = lane_sum(sums[r]);
    }
    for (int i = 0; i < adapter->rank; i += LANES) write_a(to, i, load(shrunk + i), format);
}

// The adapter's `a` times one row, as a row of A for its `b`.
static void shrink(const Part *part, const LowRank *adapter, const float *x, char *to) {
    int inputs = ROUND_UP(part->inputs, GROUP);
    if (part->adapter_format == F32) shrink_as(adapter, x, inputs, to, F32);
    else if (part->adapter_format == F16) shrink_as(adapter, x, inputs, to, F16);
    else shrink_as(adapter, x, inputs, to, BF16);
}

// Add the adapter's `b` times each of `count` shrunk rows to its sums. Neighbours with one adapter share a tile.
static void expand(const Part *part, const char *shrunk, const int *adapters, int count, Columns columns,
                   float sums[][GROUP]) {
    int format = part->adapter_format, lane_bytes = depth_of(format) * b_size(format);
    Tile t = {.a_stride = shrunk_bytes(part), .b_step = COLUMNS * lane_bytes, .ahead_step = COLUMNS * lane_bytes,
              .blocks = ONE_SEGMENT, .segments = 1, .c_stride = GROUP, .resume = true};
    for (int row = 0, rows; row < count; row += rows) {
        for (rows = 1; rows < MIN(ROWS, count - row) && adapters[row + rows] == adapters[row];) rows++;
        const LowRank *adapter = low_rank(part, adapters[row]);
        if (!adapter) continue;
        t.a = shrunk + row * t.a_stride, t.steps = adapter->rank / depth_of(format);
        const char *b = adapter->b + (size_t)columns.first * t.steps * lane_bytes;
        for (int column = 0; column < columns.count; column += COLUMNS, b += t.steps * t.b_step) {
            for (int v = 0; v < VECTORS; v++) t.b[v] = b + v * LANES * lane_bytes;
            t.ahead = streams_of(b + GROUP * t.steps * lane_bytes, t.steps * t.b_step);
            t.c = &sums[row][column];
            multiply(&t, rows, format);
        }
    }
}
