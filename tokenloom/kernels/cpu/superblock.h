// Reading the superblocks of matrix.h: their scales, their codes, and the weights that those stand for.

enum { MAX_SPANS = SUPERBLOCK / 16, UNIT_STEPS = UNIT / 4 };

INLINE int unit_bytes(int format) { return UNIT * code_bits(format) / 8 * COLUMNS; }
INLINE bool small_codes(int format) { return format >= CODES2 && format <= CODES6; }
// What a byte of read_codes has more than its level.
INLINE int center_of(const Part *part) { return small_codes(part->format) ? part->center : INT8_OFFSET; }
INLINE bool has_offsets(const Part *part) { return part->offsets.count || part->zero; }

// An FP8 number is the start of a float16. E4M3 has a bit less of exponent, which leaves it 256 times too small.
INLINE vf from_fp8(const char *from, const int format) {
    vh wide = from_int8_to_int16((const int8_t *)from);
    return from_f16(format == FP8_E5M2 ? wide << 8 : wide << 7 & 0xbf80);
}

INLINE vf read_floats(const char *from, const int format) {
    if (format == F32) return READ(vf, from);
    if (format == FP8_E4M3) return from_fp8(from, format) * 256;
    if (format == E8M0) return at_least((vf)(((vu)from_int8((const int8_t *)from) & 0xff) << 23), splat(0x1p-127f));
    return format == F16 ? from_f16(READ(vh, from)) : swapped(from_bf16(READ(vh, from)), BF16);
}

// A superblock's scales and offsets in float32, for each span.
typedef struct {
    _Alignas(64) float scales[MAX_SPANS][COLUMNS], offsets[MAX_SPANS][COLUMNS];
} Header;

// Memory would stand idle while a header is read, so each span of it asks for this much of what lies `ahead`.
// It is at least the span's own share of the header, which leaves the tiles no more than their codes to ask for.
INLINE int span_prefetch(int format) { return (format == F32 ? 4 : 2) * COLUMNS; }

INLINE void read_coarse(const Scales *scales, const char *from, int spans, float to[][COLUMNS], Streams ahead,
                        const int format) {
    int repeats = spans >> __builtin_ctz(scales->count);
    vf unit = splat(scales->unit), coarse[VECTORS];
    for (int i = 0; i < spans;) {
        UNROLLED for (int v = 0; v < VECTORS; v++, from += LANES * number_bytes(format))
            coarse[v] = read_floats(from, format) * unit;
        for (int end = i + repeats; i < end; i++) {
            prefetch_pieces(ahead, i, i + 1, span_prefetch(format));
            UNROLLED for (int v = 0; v < VECTORS; v++) WRITE(to[i] + v * LANES, coarse[v]);
        }
    }
}

typedef uint32_t PairWords __attribute__((vector_size(2 * COLUMNS)));  // a byte for each column, in two spans
typedef uint8_t PairBytes __attribute__((vector_size(2 * COLUMNS)));

INLINE void read_fine(const Scales *scales, const char *from, const int spans, float to[][COLUMNS], Streams ahead,
                      const int format, const int bits, const uint8_t zero) {
    const char *fine = from + COLUMNS * number_bytes(format), *high = fine + spans / 2 * COLUMNS;
    _Alignas(64) char bytes[MAX_SPANS][COLUMNS];
    if (bits < 8) {
        uint32_t high_mask = bits == 6 ? 0x30303030 : 0;
        for (int eight = 0; eight < spans; eight += 8, fine += 4 * COLUMNS, high += 2 * COLUMNS)
            UNROLLED for (int i = 0; i < 4; i++) {
                PairWords above = READ(PairWords, high), low = READ(PairWords, fine + i / 2 * 2 * COLUMNS);
                above = i < 3 ? above << (4 - 2 * i) % 8 : above >> 2;
                WRITE(bytes[eight + 2 * i], (PairBytes)((low >> i % 2 * 4 & 0x0f0f0f0f) | (above & high_mask)) - zero);
            }
        fine = bytes[0];
        OPAQUE(fine);  // widening is cheapest as part of a load
    }
    vf coarse[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++)
        coarse[v] = read_floats(from + v * LANES * number_bytes(format), format) * scales->unit;
    UNROLLED for (int i = 0; i < spans; i++) {
        prefetch_pieces(ahead, i * span_prefetch(F16) / 64, (i + 1) * span_prefetch(F16) / 64, 64);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            vi factors = from_int8((const int8_t *)fine + i * COLUMNS + v * LANES);
            WRITE(to[i] + v * LANES, coarse[v] * __builtin_convertvector(factors, vf));
        }
    }
}

static void read_scales(const Scales *scales, const char *from, int spans, float to[][COLUMNS], Streams ahead) {
    if (scales->fine_bits) read_fine(scales, from, spans, to, ahead, scales->format, scales->fine_bits, scales->fine_zero);
    else if (scales->format == F16) read_coarse(scales, from, spans, to, ahead, F16);
    else if (scales->format == F32) read_coarse(scales, from, spans, to, ahead, F32);
    else if (scales->format == BF16) read_coarse(scales, from, spans, to, ahead, BF16);
    else if (scales->format == E8M0) read_coarse(scales, from, spans, to, ahead, E8M0);
    else read_coarse(scales, from, spans, to, ahead, FP8_E4M3);
}

// The bytes that `read_scales` asks for.
INLINE int scales_prefetch(const Part *part, const Scales *scales) {
    return scales->count ? spans_in(part, SUPERBLOCK) * span_prefetch(scales->fine_bits ? F16 : scales->format) : 0;
}
INLINE int header_prefetch(const Part *part) {
    return scales_prefetch(part, &part->scales) + scales_prefetch(part, &part->offsets);
}

// Afterwards a weight is scale * (level - center) + offset.
static void read_header(const Part *part, const char *from, Header *to, Streams ahead) {
    int spans = spans_in(part, SUPERBLOCK);
    read_scales(&part->scales, from, spans, to->scales, ahead);
    from += scales_bytes(part, &part->scales) * COLUMNS, ahead = after(ahead, scales_prefetch(part, &part->scales));
    if (part->offsets.count) read_scales(&part->offsets, from, spans, to->offsets, ahead);
    else if (part->zero) memset(to->offsets, 0, spans * sizeof to->offsets[0]);
    vf shift = splat(-part->zero);
    for (int i = 0; part->zero && i < spans; i++)
        UNROLLED for (int v = 0; v < COLUMNS; v += LANES)
            WRITE(to->offsets[i] + v, fused(load(to->scales[i] + v), shift, load(to->offsets[i] + v)));
}

// With few rows a header takes a quarter of the time, so the two commonest kinds have readers without a branch.
typedef void HeaderReader(const Part *part, const char *from, Header *to, Streams ahead);

static void read_six_bit_header(const Part *part, const char *from, Header *to, Streams ahead) {
    read_fine(&part->scales, from, 8, to->scales, ahead, F16, 6, 0);
    read_fine(&part->offsets, from + 8 * COLUMNS, 8, to->offsets, after(ahead, 8 * span_prefetch(F16)), F16, 6, 0);
}

static void read_eight_bit_header(const Part *part, const char *from, Header *to, Streams ahead) {
    read_fine(&part->scales, from, 16, to->scales, ahead, F16, 8, 0);
}

INLINE bool are_fine(const Scales *scales, int bits) {
    return scales->format == F16 && scales->fine_bits == bits && !scales->fine_zero;
}

INLINE HeaderReader *header_reader(const Part *part) {
    if (part->zero) return read_header;
    if (part->span == 32 && are_fine(&part->scales, 6) && are_fine(&part->offsets, 6)) return read_six_bit_header;
    return part->span == 16 && are_fine(&part->scales, 8) && !part->offsets.count ? read_eight_bit_header : read_header;
}

// One step's `bits` from the words that start at `words`, moved to bit `place` of each byte.
INLINE vu read_plane(const char *words, const int step, const int bits, const int place) {
    vu word = READ(vu, words + step * bits / 8 * 4 * COLUMNS);
    int shift = step * bits % 8 - place;
    return (shift < 0 ? word << (-shift & 7) : word >> (shift & 7)) & 0x01010101u * (((1 << bits) - 1) << place);
}

// The bytes that multiply the `step`-th four inputs of a unit, for the vector of columns at which `unit` points.
INLINE vi read_codes(const char *unit, vi levels, const int step, const int format) {
    const int bits = code_bits(format), low = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
    vu codes = read_plane(unit, step, low, 0);
    if (bits > low) codes |= read_plane(unit + low * 4 * COLUMNS, step, bits - low, low);
    return format == TABLE3 || format == TABLE4 ? look_up(levels, (vi)codes) : (vi)codes;
}

INLINE void unpack_as(const Part *part, const char *codes, int inputs, char *to, Streams ahead, int ahead_bytes,
                      const int format) {
    vi levels = level_table(part->levels);
    const int ahead_step = CEIL_DIV(ahead_bytes, SUPERBLOCK / UNIT * VECTORS);
    const int lines = ROUND_UP(CEIL_DIV(unit_bytes(format) + 4 * COLUMNS, 64 * VECTORS), STREAMS);
    for (int i = 0; i < inputs; i += UNIT, codes += unit_bytes(format), to += UNIT * COLUMNS)
        PRAGMA(GCC unroll 1) for (size_t v = 0; v < 4 * COLUMNS; v += sizeof(vi), ahead = after(ahead, ahead_step)) {
            vi bytes[UNIT_STEPS];
            if (ahead_step) prefetch_pieces(ahead, 0, lines, 64);
            UNROLLED for (int step = 0; step < UNIT_STEPS; step++)
                bytes[step] = read_codes(codes + v, levels, step, format);
#if PAIRED_ROWS
            UNROLLED for (int step = 0; step < UNIT_STEPS; step += 2) pair_columns(&bytes[step], &bytes[step + 1]);
#endif
            UNROLLED for (int step = 0; step < UNIT_STEPS; step++) WRITE(to + step * 4 * COLUMNS + v, bytes[step]);
        }
}

// A superblock's codes as a byte each, laid out like CODES8. Meanwhile it asks for `ahead_bytes` of memory.
static void unpack(const Part *part, const char *codes, int inputs, char *to, Streams ahead, int ahead_bytes) {
#define UNPACK(as) if (part->format == as) unpack_as(part, codes, inputs, to, ahead, ahead_bytes, as);
    UNPACK(CODES2) UNPACK(CODES3) UNPACK(CODES4) UNPACK(CODES5) UNPACK(CODES6) UNPACK(CODES8)
    UNPACK(TABLE3) UNPACK(TABLE4)
#undef UNPACK
}

// The weights of the GROUP inputs of a superblock from the `first`, as vector `v` of a panel of float32.
static void widen(const Part *part, const char *codes, const Header *header, int first, int v, float to[GROUP][COLUMNS]) {
    const int format = part->format, center = center_of(part), column = v * LANES;
    vi levels = level_table(part->levels);
    for (int i = first; i < first + GROUP; i += 4, to += 4) {
        int s = spans_in(part, i);
        vf scale = load(header->scales[s] + column), values[4];
        vf offset = has_offsets(part) ? load(header->offsets[s] + column) : splat(0);
        if (format == FP8_E4M3) {
            UNROLLED for (int j = 0; j < 4; j++) values[j] = from_fp8(codes + (i + j) * COLUMNS + column, FP8_E4M3);
            scale *= 256;
        } else if (format == FP8_E5M2) {
            UNROLLED for (int j = 0; j < 4; j++) values[j] = from_fp8(codes + (i + j) * COLUMNS + column, FP8_E5M2);
        } else {
            vu bytes = (vu)read_codes(codes + i / UNIT * unit_bytes(format) + 4 * column, levels, i % UNIT / 4, format);
            UNROLLED for (int j = 0; j < 4; j++) {
                vu top = bytes << (24 - 8 * j);
                values[j] = __builtin_convertvector(center ? (vi)(top >> 24) - center : (vi)top >> 24, vf);
            }
        }
        UNROLLED for (int j = 0; j < 4; j++) WRITE(to[j] + column, fused(values[j], scale, offset));
    }
}
