// Products with the superblock formats of matrix.h.
//
// Rows are quantized to int8, with a scale for each span of each row. A span's sum of products is an exact integer, and
// the spans are scaled and added up in order. One scale for the batch would let neighbours change an answer.

enum { MAX_SPANS = SUPERBLOCK / UNIT };

// One superblock of a row of A.
typedef struct {
    int8_t values[SUPERBLOCK];
    float scales[MAX_SPANS];
    float sums[MAX_SPANS];           // of each span's quantized values, for the offsets to multiply
    int32_t corrections[MAX_SPANS];  // what each integer sum starts from, which cancels `center_of`
} QuantizedRow;

// Small codes are unsigned, and count from the middle of their range. That keeps a span's sum within 16 bits.
INLINE bool small_codes(int format) { return format == CODES4 || format == CODES5 || format == CODES6; }
INLINE int center_of(int format) { return small_codes(format) ? 1 << (code_bits(format) - 1) : INT8_OFFSET; }
INLINE int spans_in(const Part *part, int inputs) { return inputs >> __builtin_ctz(part->span); }
INLINE int unit_bytes(int format) { return UNIT * code_bits(format) / 8 * COLUMNS; }

#ifndef NARROW_SUMS
INLINE vi dot_codes(vi sum, vi a, vi codes) { return dot_int8(sum, a, codes); }
INLINE vi finish_sum(vi sum) { return sum; }
#endif

// Quantize the `index`-th span of a superblock. A value that is not finite makes its scale NaN.
INLINE void quantize_span(const float *x, const int span, int format, QuantizedRow *to, int index) {
    vf most = magnitude(load(x)), total = {0};
    for (int i = LANES; i < span; i += LANES) most = at_least(magnitude(load(x + i)), most);
    float top = lane_max(most), inverse = top > 1e-30f ? 127 / top : 0;
    for (int i = 0; i < span; i += LANES) {
        vf rounded = load(x + i) * inverse + ROUNDER;
        total += rounded - ROUNDER;
        WRITE(to->values + index * span + i, low_bytes((vi)rounded));
    }
    float sum = lane_sum(total), scale = (span == 64 ? top / 127 : top * (1.0f / 127)) + sum * 0;
    to->scales[index] = scale, to->sums[index] = scale * sum;
    to->corrections[index] = sum == sum ? -center_of(format) * (int)sum : 0;
#ifdef NARROW_SUMS
    // The low half of a lane sums the first two of each four inputs, and the high half the other two.
    if (sum != sum) return;
    vi lane;
    for (int i = 0; i < LANES; i++) lane[i] = i;
    uint32_t high = -center_of(format) * (int)lane_sum(choose((lane & 2) != 0, total, splat(0)));
    to->corrections[index] = high << 16 | (uint16_t)(to->corrections[index] - high);
#endif
}

// A is [superblocks][rows], so that the rows of neighbouring tiles lie together.
static void quantize_row(const Part *part, const float *x, QuantizedRow *to, int rows) {
    for (int k = 0, inputs = ROUND_UP(part->inputs, GROUP); k < inputs; k += SUPERBLOCK, to += rows) {
        int count = MIN(SUPERBLOCK, inputs - k);
        for (int i = 0; part->span == 16 && i < count / 16; i++) quantize_span(x + k + 16 * i, 16, part->format, to, i);
        for (int i = 0; part->span == 32 && i < count / 32; i++) quantize_span(x + k + 32 * i, 32, part->format, to, i);
        for (int i = 0; part->span == 64 && i < count / 64; i++) quantize_span(x + k + 64 * i, 64, part->format, to, i);
    }
}

// A superblock's scales and offsets in float32, for each span.
typedef struct {
    _Alignas(64) float scales[MAX_SPANS][COLUMNS], offsets[MAX_SPANS][COLUMNS];
} Header;

INLINE vf read_floats(const char *from, const int format) {
    if (format == F32) return READ(vf, from);
    return format == F16 ? from_f16(READ(vh, from)) : swapped(from_bf16(READ(vh, from)), BF16);
}

INLINE void read_scales_as(const Scales *scales, const char *from, int spans, float to[][COLUMNS], const int format) {
    const int8_t *fine = (const int8_t *)from + scales->count * COLUMNS * b_size(format);
    int repeats = spans >> __builtin_ctz(scales->count);
    for (int i = 0; i < spans; from += COLUMNS * b_size(format)) {
        vf coarse[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) coarse[v] = read_floats(from + v * LANES * b_size(format), format);
        if (scales->fine)
            for (int end = i + repeats; i < end; i++)
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    vi factors = from_int8(fine + i * COLUMNS + v * LANES);
                    WRITE(to[i] + v * LANES, coarse[v] * __builtin_convertvector(factors, vf));
                }
        else
            for (int end = i + repeats; i < end; i++)
                UNROLLED for (int v = 0; v < VECTORS; v++) WRITE(to[i] + v * LANES, coarse[v]);
    }
}

INLINE void read_scales(const Scales *scales, const char *from, int spans, float to[][COLUMNS]) {
    if (scales->format == F32) read_scales_as(scales, from, spans, to, F32);
    else if (scales->format == F16) read_scales_as(scales, from, spans, to, F16);
    else read_scales_as(scales, from, spans, to, BF16);
}

INLINE bool has_offsets(const Part *part) { return part->offsets.count || part->zero; }

// Afterwards a weight is scale * (level, counted from the center) + offset.
static void read_header(const Part *part, const char *from, Header *to) {
    int spans = spans_in(part, SUPERBLOCK);
    read_scales(&part->scales, from, spans, to->scales);
    if (part->offsets.count)
        read_scales(&part->offsets, from + scales_bytes(&part->scales, part->span) * COLUMNS, spans, to->offsets);
    else if (part->zero) memset(to->offsets, 0, sizeof to->offsets);
    vf shift = splat(-part->zero);
    for (int i = 0; part->zero && i < spans; i++)
        UNROLLED for (int v = 0; v < COLUMNS; v += LANES)
            WRITE(to->offsets[i] + v, fused(load(to->scales[i] + v), shift, load(to->offsets[i] + v)));
}

// The bytes that multiply the `step`-th four inputs of a unit, for the columns of vector v.
INLINE vi read_codes(const char *unit, vi levels, const int step, const int v, const int format) {
    if (format == CODES8) return READ(vi, unit + (step * VECTORS + v) * sizeof(vi));
    vu codes = READ(vu, unit + (step * VECTORS + v) / 2 * sizeof(vu)) >> 4 * (v % 2) & 0x0f0f0f0f;
    if (format == TABLE4) return look_up(levels, (vi)codes);
    if (format == CODES4) return (vi)codes;
    vu high = READ(vu, unit + (2 * VECTORS + (format == CODES5 ? v / 2 : v)) * sizeof(vu));
    int shift = 2 * step + (format == CODES5 ? v % 2 : 0) - 4;
    high = shift < 0 ? high << (-shift & 7) : high >> (shift & 7);
    return (vi)(codes | (high & (format == CODES5 ? 0x10101010 : 0x30303030)));
}

// Up to ROWS rows times one superblock of a panel, added to C.
typedef struct {
    const QuantizedRow *a;
    const char *codes;
    const Header *header;
    int spans, span;
    const uint8_t *levels;
    const char *ahead;  // memory to ask for meanwhile, and how far to move on with each unit
    size_t ahead_step;
    float (*c)[GROUP];
} CodeTile;

INLINE void prefetch_bytes(const char *ahead, int count) {
    PRAGMA(GCC unroll 16) for (int line = 0; line < count; line += 64) __builtin_prefetch(ahead + line, 0, 2);
}

INLINE void code_tile(const CodeTile *t, const int rows, const int format) {
    const QuantizedRow *a = t->a;
    const int8_t *values = a->values;
    const char *unit = t->codes, *ahead = t->ahead;
    const size_t ahead_step = t->ahead_step;
    const int reach = unit_bytes(format) + 2 * COLUMNS;  // with the unit's share of a header
    const float(*scales)[COLUMNS] = t->header->scales;
    float(*c)[GROUP] = t->c;
    vi levels = format == TABLE4 ? level_table(t->levels) : (vi){0};
    for (int s = 0, spans = t->spans, span = t->span; s < spans; s++) {
        vi sums[ROWS][VECTORS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = a[r].corrections[s] + (vi){0};
        PRAGMA(GCC unroll 1) for (int left = span; left; left -= UNIT) {
            UNROLLED for (int step = 0; step < UNIT / 4; step++) {
                // Requests that come in a burst wait for one another.
                UNROLLED for (int line = ROUND_UP(step * reach / 4, 64); line < (step + 1) * reach / 4; line += 64)
                    __builtin_prefetch(ahead + line, 0, 2);
                vi codes[VECTORS];
                UNROLLED for (int v = 0; v < VECTORS; v++) codes[v] = read_codes(unit, levels, step, v, format);
                UNROLLED for (int r = 0; r < rows; r++) {
                    vi x = READ(int32_t, values + r * sizeof *a + 4 * step) + (vi){0};
                    UNROLLED for (int v = 0; v < VECTORS; v++) {
                        // Without an offset either side may come first, and only the first may hold -128.
                        if (small_codes(format)) sums[r][v] = dot_codes(sums[r][v], x, codes[v]);
                        else if (INT8_OFFSET) sums[r][v] = dot_int8(sums[r][v], x, codes[v]);
                        else sums[r][v] = dot_int8(sums[r][v], codes[v], x);
                        KEEP_IN_REGISTER(sums[r][v]);
                    }
                }
            }
            unit += unit_bytes(format), ahead += ahead_step, values += UNIT;
            OPAQUE(unit), OPAQUE(ahead), OPAQUE(values);  // or it works out their last values apart from the loop
        }
        if (rows > 1) OPAQUE(c);  // or the compiler keeps a second copy of C on the stack
        vf scale[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) scale[v] = load(scales[s] + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            vf row_scale = splat(a[r].scales[s]);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                vf sum = __builtin_convertvector(small_codes(format) ? finish_sum(sums[r][v]) : sums[r][v], vf);
                WRITE(c[r] + v * LANES, fused(sum, scale[v] * row_scale, load(c[r] + v * LANES)));
            }
        }
    }
}

#define WITH_CODE_ROWS(n)                                                             \
    static __attribute__((noinline)) void code_tile_##n(const CodeTile *t, int format) { \
        if (format == CODES4) code_tile(t, n, CODES4);                                \
        else if (format == CODES5) code_tile(t, n, CODES5);                           \
        else if (format == CODES6) code_tile(t, n, CODES6);                           \
        else if (format == CODES8) code_tile(t, n, CODES8);                           \
        else code_tile(t, n, TABLE4);                                                 \
    }
WITH_CODE_ROWS(1) WITH_CODE_ROWS(2) WITH_CODE_ROWS(3) WITH_CODE_ROWS(4) WITH_CODE_ROWS(5) WITH_CODE_ROWS(6)

INLINE void multiply_codes(const CodeTile *t, int rows, int format) {
    static void (*const tiles[])(const CodeTile *, int) = {code_tile_1, code_tile_2, code_tile_3,
                                                           code_tile_4, code_tile_5, code_tile_6};
    tiles[rows - 1](t, format);
}

// An FP8 number is the start of a float16. E4M3 has a bit less of exponent, which leaves it 256 times too small.
INLINE vf from_fp8(const char *from, const int format) {
    vh wide = from_int8_to_int16((const int8_t *)from);
    return from_f16(format == FP8_E5M2 ? wide << 8 : wide << 7 & 0xbf80);
}

INLINE void widen_unit(const char *unit, vi levels, const float *scales, const float *offsets, float to[][COLUMNS],
                       const int format) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        vf scale = load(scales + v * LANES) * (format == FP8_E4M3 ? 256.0f : 1.0f);
        vf offset = offsets ? load(offsets + v * LANES) : splat(0);
        if (format >= FP8_E4M3) {
            for (int i = 0; i < UNIT; i++)
                WRITE(to[i] + v * LANES, fused(from_fp8(unit + i * COLUMNS + v * LANES, format), scale, offset));
            continue;
        }
        for (int step = 0; step < UNIT / 4; step++) {
            vu codes = (vu)read_codes(unit, levels, step, v, format);
            for (int i = 0; i < 4; i++) {
                vu byte = codes << (24 - 8 * i);
                vi level = center_of(format) ? (vi)(byte >> 24) - center_of(format) : (vi)byte >> 24;
                WRITE(to[4 * step + i] + v * LANES, fused(__builtin_convertvector(level, vf), scale, offset));
            }
        }
    }
}

// The weights of the GROUP inputs of a superblock from the `first`, as a panel of float32.
static void widen(const Part *part, const char *codes, const Header *header, int first, float to[GROUP][COLUMNS]) {
    vi levels = level_table(part->levels);
    for (int i = first; i < first + GROUP; i += UNIT, to += UNIT) {
        const char *unit = codes + i / UNIT * unit_bytes(part->format);
        int s = spans_in(part, i);
        const float *scales = header->scales[s], *offsets = has_offsets(part) ? header->offsets[s] : NULL;
        if (part->format == FP8_E4M3) widen_unit(unit, levels, scales, offsets, to, FP8_E4M3);
        else if (part->format == FP8_E5M2) widen_unit(unit, levels, scales, offsets, to, FP8_E5M2);
        else widen_unit(unit, levels, scales, offsets, to, part->format);
    }
}
