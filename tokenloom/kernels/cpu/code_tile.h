// The inner loop for quantized weights: up to ROWS quantized rows times one superblock of a panel, added to C.
//
// A span's sum of products is an exact integer, and the spans are scaled and added up in order. So the loop may be chosen
// by the number of rows, or by the CPU, and the bits stay the same.

typedef struct {
    const QuantizedRow *a;
    const char *codes;
    const Header *header;
    int inputs;
    bool offsets;
    const uint8_t *levels;
    Streams ahead;  // memory to ask for meanwhile
    int ahead_bytes;
    float (*c)[GROUP];
} CodeTile;

// From this many tiles on, it pays to unpack a superblock once for them all.
INLINE int tiles_to_unpack(int format) {
    if (PAIRED_ROWS) return 2;
    if (format == CODES8) return INT32_MAX;
    return SPARE_PORTS ? 8 : format == CODES4 ? 3 : 2;
}
enum { PREFETCHING_TILES = 3 };  // it takes this many tiles of unpacked codes to ask for a whole superblock

// Storing each span's result takes as long as two steps of products. With 32 registers of 16 lanes, a tall tile takes
// half of a panel at a time, which leaves registers for the results.
INLINE int vectors_at_once(int rows) { return LANES == 16 && rows > 3 ? VECTORS / 2 : VECTORS; }
INLINE bool totals_fit(int rows) { return 2 * rows * vectors_at_once(rows) <= (VECTORS == 2 ? 8 : 24); }

#define EACH(r, v) UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < width; v++)

INLINE vi add_products(vi sum, vi x, vi codes, const int format) {
    if (narrow_sums(format)) return dot_codes(sum, x, codes);
    // Without an offset either side may come first, and only the first may hold -128.
    return INT8_OFFSET ? dot_int8(sum, x, codes) : dot_int8(sum, codes, x);
}

// Where a loop is in its superblock.
typedef struct {
    const int8_t *values;
    const int32_t *start;  // the span's, in the first row
    const char *unit;
    Streams ahead;
    const float *scales;
    vi levels;
} Cursor;

// The same span's value in another field and a later row. From one pointer, so that a tile needs no register for each row.
INLINE const void *beside(const int32_t *start, int rows, size_t field) {
    return (const char *)start + rows * sizeof(QuantizedRow) + field - offsetof(QuantizedRow, starts);
}

// What a loop is compiled for. If `stored` is not the `format`, it reads what `unpack` made of the codes.
#define KIND const int format, const int stored, const int span, const bool powers
#define SAME_KIND format, stored, span, powers

// Add the products of four inputs to the sums. Meanwhile it asks for a step's share of `reach` bytes of memory.
INLINE void add_step(Cursor *at, vi sums[][VECTORS], const int rows, const int step, const int reach, KIND) {
    const int width = vectors_at_once(rows), first = CEIL_DIV(step * reach, 64), end = CEIL_DIV((step + 1) * reach, 64);
    // Requests that come in a burst wait for one another, and the compiler would gather them at the top of the loop.
    if (rows <= 3) __asm__ volatile("");
    prefetch_pieces(at->ahead, first, end, 64);
    vi codes[VECTORS];
    UNROLLED for (int v = 0; v < width; v++) codes[v] = read_codes(at->unit + v * sizeof(vi), at->levels, step, stored);
    EACH(r, v) {
        vi x = READ(int32_t, at->values + r * sizeof(QuantizedRow) + 4 * step) + (vi){0};
        sums[r][v] = add_products(sums[r][v], x, codes[v], format);
        KEEP_IN_REGISTER(sums[r][v]);
    }
    if (!totals_fit(rows)) OPAQUE(at->unit);  // or the compiler holds the codes of later steps in registers
}

#if PAIRED_ROWS
// The same for two steps at once, with each vector of sums holding two columns of two rows. A lone last row pairs itself.
INLINE void add_paired_steps(Cursor *at, vi sums[][VECTORS], const int rows, const int step) {
    if (step % 4 == 0) prefetch_pieces(at->ahead, step / 4, step / 4 + 1, 64);
    vi x[ROWS / 2];
    UNROLLED for (int r = 0; r < rows; r += 2) {
        const int8_t *values = at->values + r * sizeof(QuantizedRow) + 4 * step;
        x[r / 2] = eight_of_each(values, values + (r + 1 < rows) * sizeof(QuantizedRow));
    }
    UNROLLED for (int i = 0; i < 2 * VECTORS; i++) {
        vi codes = READ(vi, at->unit + (step * VECTORS + i) * sizeof(vi));
        UNROLLED for (int r = 0; r < rows; r += 2) {
            vi *sum = &sums[r + i / VECTORS][i % VECTORS];
            *sum = dot_pairs(*sum, x[r / 2], codes);
        }
    }
}

INLINE void add_paired_span(Cursor *at, vi sums[][VECTORS], const int rows, const int first, const int steps) {
    UNROLLED for (int v = 0; v < VECTORS * (rows % 2); v++) sums[rows][v] = sums[rows - 1][v];
    UNROLLED for (int r = 0; r < rows; r += 2)
        UNROLLED for (int v = 0; v < VECTORS; v++) trade_halves(&sums[r][v], &sums[r + 1][v]);
    UNROLLED for (int step = first; step < first + steps; step += 2) add_paired_steps(at, sums, rows, step);
    UNROLLED for (int r = 0; r < rows; r += 2)
        UNROLLED for (int v = 0; v < VECTORS; v++) trade_halves(&sums[r][v], &sums[r + 1][v]);
}
#endif

// Add a span that starts at the `first` step of a unit to the totals.
INLINE void add_span(Cursor *at, vf totals[][VECTORS], size_t ahead_step, const int rows, const int first, KIND) {
    const int width = vectors_at_once(rows), steps = MIN(span, UNIT) / 4;
    const int fetched_bits = stored == format ? code_bits(format) : 2;
    const int reach = ROUND_UP(fetched_bits * width * LANES / 2, 64 * STREAMS / UNIT_STEPS);
    const bool narrow = narrow_sums(format), from_zero = narrow && format == CODES4 && span == 32 && powers;
    vi sums[ROWS][VECTORS];
    EACH(r, v) sums[r][v] = from_zero ? (vi){0} : *(const int32_t *)beside(at->start, r, offsetof(QuantizedRow, starts)) + (vi){0};
    PRAGMA(GCC unroll 1) for (int left = CEIL_DIV(span, UNIT); left; left--) {
#if PAIRED_ROWS
        if (stored != format) add_paired_span(at, sums, rows, first, steps);
#endif
        // Few rows wait for memory. With wide panels, a loop over single words reads it faster than an unrolled one.
        const int bits = code_bits(format), word_steps = 8 / bits;
        const bool rolled = LANES == 16 && rows <= 3 && stored == format && span > 16 && (bits == 8 || bits == 4);
        const bool unrolled = !rolled && !(PAIRED_ROWS && stored != format);
        Cursor moving = *at;
        for (int word = 0; word < rolled * bits; word++) {
            UNROLLED for (int step = 0; step < word_steps; step++) add_step(&moving, sums, rows, step, reach, SAME_KIND);
            moving.unit += 4 * COLUMNS, moving.ahead.first += ahead_step / bits, moving.values += 4 * word_steps;
            OPAQUE(word);
        }
#define STEP(i) if (unrolled && i < steps) add_step(at, sums, rows, first + i, reach, SAME_KIND);
        STEP(0) STEP(1) STEP(2) STEP(3) STEP(4) STEP(5) STEP(6) STEP(7)
#undef STEP
        if (first + steps < UNIT_STEPS) break;
        at->unit += unit_bytes(stored), at->ahead.first += ahead_step, at->values += UNIT;
        OPAQUE(at->unit), OPAQUE(at->ahead.first), OPAQUE(at->values);  // or it works out their last values apart from the loop
        if (span == 64) OPAQUE(left);
    }
    vf scale[VECTORS];
    UNROLLED for (int v = 0; v < width; v++) scale[v] = load(at->scales + v * LANES);
    EACH(r, v) {
        const float *factor = beside(at->start, r, offsetof(QuantizedRow, factors));
        vf sum = powers ? scaled_sum(sums[r][v], factor, narrow) : plain_sum(sums[r][v], narrow);
        totals[r][v] = fused(sum, powers ? scale[v] : scale[v] * *factor, totals[r][v]);
    }
    at->start++, at->scales += COLUMNS;
    OPAQUE(at->start);
}

INLINE void code_tile(const CodeTile *t, const int rows, KIND) {
    const int width = vectors_at_once(rows);
    const size_t spans = t->inputs / span, ahead_step = CEIL_DIV(t->ahead_bytes, SUPERBLOCK / UNIT * (VECTORS / width) * STREAMS);
    const QuantizedRow *a = t->a;
    Cursor at = {.ahead = t->ahead, .levels = level_table(t->levels)};
    PRAGMA(GCC unroll 1) for (int column = 0; column < COLUMNS; column += width * LANES) {
        at.values = a->values, at.start = a->starts;
        at.unit = t->codes + 4 * column, at.scales = t->header->scales[0] + column;
        float *c = t->c[0] + column;
        vf room[ROWS][VECTORS], (*totals)[VECTORS] = room;
        if (!totals_fit(rows)) OPAQUE(totals);  // or the compiler puts the integer sums on the stack in their place
        EACH(r, v) totals[r][v] = powers ? splat(0) : load(c + r * GROUP + v * LANES);
        do {
            add_span(&at, totals, ahead_step, rows, 0, SAME_KIND);
            if (!totals_fit(rows)) OPAQUE(totals);
            if (span == 16) add_span(&at, totals, ahead_step, rows, UNIT_STEPS / 2, SAME_KIND);
        } while (at.start < a->starts + spans);
        vf results[ROWS][VECTORS];
        EACH(r, v) results[r][v] = totals[r][v];
        const float *offsets = t->header->offsets[0] + column;
        for (const int32_t *start = a->starts; t->offsets && start < at.start; start++, offsets += COLUMNS) {
            OPAQUE(start);
            EACH(r, v) {
                const float *sum = beside(start, r, offsetof(QuantizedRow, sums));
                results[r][v] = fused(splat(*sum), load(offsets + v * LANES), results[r][v]);
            }
        }
        EACH(r, v) {
            float *to = c + r * GROUP + v * LANES;
            WRITE(to, powers ? fused(results[r][v], splat(a[r].scale), load(to)) : results[r][v]);
        }
        OPAQUE(column);
    }
}

#undef KIND
#undef SAME_KIND
#undef EACH

typedef void CodeLoop(const CodeTile *t, int rows);

// Each count of rows gets its own loop. To bound the time that compiling takes, a rare kind has only the one for one row.
#define WITH_CODE_ROWS(name, most, ...)                           \
    static void name(const CodeTile *t, int rows) {               \
        if (most == 1 || rows == 1) code_tile(t, 1, __VA_ARGS__); \
        else if (rows == 2) code_tile(t, 2, __VA_ARGS__);         \
        else if (rows == 3) code_tile(t, 3, __VA_ARGS__);         \
        else if (rows == 4) code_tile(t, 4, __VA_ARGS__);         \
        else if (rows == 5) code_tile(t, 5, __VA_ARGS__);         \
        else code_tile(t, 6, __VA_ARGS__);                        \
    }

// The most rows, the format, the span and `powers`.
#define PACKED_LOOPS(LOOP)                                                                           \
    LOOP(1, CODES2, 16, 1) LOOP(1, CODES3, 16, 1) LOOP(1, TABLE3, 16, 1) LOOP(1, TABLE4, 16, 1)      \
    LOOP(6, CODES4, 32, 0) LOOP(6, CODES4, 32, 1) LOOP(6, TABLE4, 32, 0) LOOP(6, TABLE4, 32, 1)      \
    LOOP(1, CODES5, 32, 0) LOOP(6, CODES5, 32, 1) LOOP(6, CODES6, 16, 1)                             \
    LOOP(6, CODES8, 32, 0) LOOP(6, CODES8, 64, 0)
#define DEFINE(most, format, span, powers) WITH_CODE_ROWS(packed_##format##_##span##_##powers, most, format, format, span, powers)
PACKED_LOOPS(DEFINE)
#undef DEFINE

// The loop that reads the part's codes where they are, or NULL if they are to be unpacked first.
static CodeLoop *packed_loop(const Part *part, int rows, int tiles) {
    if (tiles >= tiles_to_unpack(part->format)) return NULL;
#define CHOOSE(most, as, its_span, its_powers)                                                                \
    if (part->format == as && part->span == its_span && part->powers == its_powers && (most > 1 || rows == 1)) \
        return packed_##as##_##its_span##_##its_powers;
    PACKED_LOOPS(CHOOSE)
#undef CHOOSE
    return NULL;
}

// Spans of 16 always come with `powers`, and those of 64 only with CODES8.
WITH_CODE_ROWS(levels_16, 6, TABLE4, CODES8, 16, true)
WITH_CODE_ROWS(levels_32_powers, 6, TABLE4, CODES8, 32, true)
WITH_CODE_ROWS(levels_32, 6, TABLE4, CODES8, 32, false)
#if PAIRED_ROWS
WITH_CODE_ROWS(levels_64, 6, TABLE4, CODES8, 64, false)
#endif
#ifdef NARROW_SUMS
WITH_CODE_ROWS(small_16, 6, CODES6, CODES8, 16, true)
WITH_CODE_ROWS(nibbles_32_powers, 6, CODES4, CODES8, 32, true)
WITH_CODE_ROWS(small_32_powers, 6, CODES5, CODES8, 32, true)
WITH_CODE_ROWS(small_32, 6, CODES5, CODES8, 32, false)
#endif

static CodeLoop *unpacked_loop(const Part *part) {
#ifdef NARROW_SUMS
    if (narrow_sums(part->format) && part->span == 16) return small_16;
    if (narrow_sums(part->format) && !part->powers) return small_32;
    if (narrow_sums(part->format)) return part->format == CODES4 ? nibbles_32_powers : small_32_powers;
#elif PAIRED_ROWS
    if (part->span == 64) return levels_64;
#endif
    return part->span == 16 ? levels_16 : part->powers ? levels_32_powers : levels_32;
}
