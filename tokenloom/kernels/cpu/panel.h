// A block of rows times up to GROUP columns of one part, in any format.

enum {
    TASK_ROWS = 96,  // at most, in a block
    SLICE = 1024,    // inputs at a time, so that a panel of any height is reused from the cache
    SHORT_SLICE = 256,  // the same for a lone tile, so that its panels take turns often
    LEAD = 4096,     // bytes by which prefetching leads a lone tile
    CODE_LEAD = 8192,  // the same for quantized weights, as measured on Zen 5
    CACHED_ROWS = 256 << 10,  // bytes of staged rows that a core's second cache holds beside the weights
};

// Rows that were staged together. Tile i of this block has those from bounds[i] up to bounds[i + 1].
typedef struct {
    int staged_rows, tiles, bounds[TASK_ROWS / ROWS + 1];
} RowBlock;

// The block, cut down to some of its rows.
INLINE RowBlock narrowed(const RowBlock *whole, Rows rows) {
    RowBlock block = {whole->staged_rows, CEIL_DIV(rows.end - rows.first, ROWS)};
    for (int i = 0; i <= block.tiles; i++) block.bounds[i] = rows.first + i * (rows.end - rows.first) / MAX(1, block.tiles);
    return block;
}

// Tiles are as even as they can be, since a short one runs no faster.
INLINE RowBlock row_block(int rows, int blocks, int index) {
    int all_tiles = CEIL_DIV(rows, ROWS), first_tile = index * all_tiles / blocks;
    RowBlock block = {rows, (index + 1) * all_tiles / blocks - first_tile};
    for (int i = 0; i <= block.tiles; i++) block.bounds[i] = (int64_t)(first_tile + i) * rows / all_tiles;
    return block;
}

INLINE bool coded(int format) { return format >= CODES2; }
INLINE int a_format(const Part *part) { return part->widened ? F32 : part->format; }

// The bytes that `inputs`, a multiple of GROUP, take in a row of A.
INLINE size_t a_bytes(int inputs, int format) {
    if (coded(format)) return CEIL_DIV(inputs, SUPERBLOCK) * sizeof(QuantizedRow);
    return (size_t)inputs * a_size(format);
}
INLINE int b_steps(int inputs, int format) { return inputs / depth_of(format); }

// Write `x`, which is padded with zeros, as one of the `rows` rows of the part's A.
static void stage(const Part *part, const float *x, char *a, int row, int rows) {
    int inputs = ROUND_UP(part->inputs, GROUP), format = a_format(part);
    float reordered[part->order ? inputs : 1];
    if (part->order) {
        int i = 0;
        for (; part->order_in_runs && i < part->inputs; i += ORDER_RUN)
            memcpy(reordered + i, x + part->order[i], ORDER_RUN * sizeof(float));
        for (; i < inputs; i++) reordered[i] = i < part->inputs ? x[part->order[i]] : 0;
        x = reordered;
    }
    char *to = a + row * a_bytes(inputs, format);
    if (coded(format)) quantize_row(part, x, (QuantizedRow *)a + row, rows);
    else for (int i = 0; i < inputs; i += LANES) write_a(to, i, load(x + i), format);
}

static void multiply_plain(const Part *part, const char *a, const RowBlock *block, Columns columns, float sums[][GROUP]) {
    int format = part->format, inputs = ROUND_UP(part->inputs, GROUP), lane_bytes = depth_of(format) * b_size(format);
    int tiles = block->tiles;
    const int *bounds = block->bounds;
    Tile t = {.a_stride = a_bytes(inputs, format), .b_step = COLUMNS * lane_bytes, .blocks = ONE_SEGMENT,
              .segments = 1, .c_stride = GROUP};
    // Several tiles share the fetching of the next slice, which keeps memory busy while they compute.
    t.ahead_step = t.b_step / tiles;
    int slices = CEIL_DIV(inputs, tiles == 1 && STREAMS > 1 ? SHORT_SLICE : SLICE);
    int slice = ROUND_UP(CEIL_DIV(inputs, slices), 2), slice_size = b_steps(slice, format) * t.b_step;
    Walk w = walk_of(part, columns, b_steps(inputs, format) * t.b_step, slice_size, tiles == 1 ? LEAD : slice_size);
    do {
        int k = w.piece * slice;
        t.steps = b_steps(MIN(slice, inputs - k), format);
        t.resume = k > 0;
        for (int v = 0; v < VECTORS; v++) t.b[v] = piece_of(&w) + v * LANES * lane_bytes;
        for (int i = 0; i < tiles; i++) {
            t.ahead = after(following(&w), i * t.steps * t.ahead_step);
            t.a = a + bounds[i] * t.a_stride + a_bytes(k, format);
            t.c = &sums[bounds[i] - bounds[0]][w.panel * COLUMNS];
            multiply(&t, bounds[i + 1] - bounds[i], format);
        }
    } while (advance(&w));
}

// Add the product of float32 rows, the first of which is the block's first, and `steps` inputs of a float32 panel.
INLINE void add_product(const char *a, size_t a_stride, const float *b, int steps, const RowBlock *block, float *c,
                        Streams ahead, size_t ahead_step) {
    Tile t = {.a_stride = a_stride, .b_step = COLUMNS * sizeof(float), .steps = steps, .blocks = ONE_SEGMENT,
              .segments = 1, .ahead_step = ahead_step, .c_stride = GROUP, .resume = true};
    for (int v = 0; v < VECTORS; v++) t.b[v] = (const char *)(b + v * LANES);
    for (int i = 0; i < block->tiles; i++) {
        int row = block->bounds[i] - block->bounds[0];
        t.a = a + row * a_stride, t.c = c + row * GROUP, t.ahead = after(ahead, i * steps * ahead_step);
        multiply(&t, block->bounds[i + 1] - block->bounds[i], F32);
    }
}

static void multiply_coded(const Part *part, const char *a, const RowBlock *block, Columns columns, float sums[][GROUP]) {
    int inputs = ROUND_UP(part->inputs, GROUP), tiles = block->tiles, first = block->bounds[0];
    int header_size = header_bytes(part) * COLUMNS, unit_size = unit_bytes(part->format);
    int superblock_size = header_size + SUPERBLOCK / UNIT * unit_size, rows = block->bounds[tiles] - first;
    // The passes over a superblock share the prefetching, and the first must find all of it there.
    int passes = tiles * VECTORS / vectors_at_once(rows / tiles);
    Walk w = walk_of(part, columns, coded_bytes(part) * COLUMNS, superblock_size,
                     CODE_LEAD + superblock_size - superblock_size / passes);
    // Rows that outgrow the second cache meet all panels while they are in it.
    if (!part->widened && w.panels > 1 && rows * a_bytes(inputs, part->format) > CACHED_ROWS)
        w.together = w.panels, w.lead = superblock_size;
    int with_header = MIN(header_prefetch(part), superblock_size);
    int left = superblock_size - with_header, share = CEIL_DIV(left, tiles);
    CodeLoop *loop = part->widened ? NULL : packed_loop(part, rows, tiles);
    HeaderReader *read = header_reader(part);
    Header header;
    union {
        _Alignas(64) float wide[GROUP][COLUMNS];
        char bytes[SUPERBLOCK * COLUMNS];
    } room;
    CodeTile t = {.header = &header, .offsets = has_offsets(part), .levels = part->levels};
    bool unpacks = !loop && !part->widened;
    if (unpacks) loop = unpacked_loop(part);
    memset(sums, 0, rows * sizeof sums[0]);
    do {
        int k = w.piece * SUPERBLOCK, count = MIN(SUPERBLOCK, inputs - k), column = w.panel * COLUMNS;
        const char *codes = piece_of(&w) + header_size;
        Streams ahead = after(following(&w), with_header);
        read(part, piece_of(&w), &header, following(&w));
        if (part->widened) {
            for (int i = 0; i < count; i += GROUP) {
                for (int v = 0; v < VECTORS; v++) widen(part, codes, &header, i, v, room.wide);
                add_product(a + ((size_t)first * inputs + k + i) * sizeof(float), inputs * sizeof(float),
                            room.wide[0], GROUP, block, &sums[0][column], after(ahead, i * left / SUPERBLOCK),
                            CEIL_DIV(share, SUPERBLOCK));
            }
        } else {
            // The tiles of unpacked codes ask for little memory each, so with few of them the unpacking does it.
            bool asked = unpacks && tiles < PREFETCHING_TILES;
            if (unpacks) unpack(part, codes, count, room.bytes, ahead, asked ? left : 0);
            const QuantizedRow *staged = (const QuantizedRow *)a + w.piece * block->staged_rows;
            t.codes = unpacks ? room.bytes : codes, t.inputs = count, t.ahead_bytes = asked ? 0 : share;
            for (int i = 0; i < tiles; i++) {
                t.a = staged + block->bounds[i], t.c = (void *)&sums[block->bounds[i] - first][column];
                t.ahead = after(ahead, i * t.ahead_bytes);
                loop(&t, block->bounds[i + 1] - block->bounds[i]);
            }
        }
    } while (advance(&w));
}
