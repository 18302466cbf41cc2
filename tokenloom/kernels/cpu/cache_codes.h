// A KV cache of integer codes. A block has them where a block of floats has its values, and then BLOCK scales for each
// of a position's parts.
//
// CODES8 is the cache in eight bits, whose arithmetic is described at KeysAndValues in cache.py.
// CODES16 stands in for bfloat16 where integers multiply faster than floats. Queries and weights then become codes too,
// on scales that keep every sum within 32 bits, so that a product of a row and a span is exact.

enum {
    LONGEST_CODES = 46000,  // the Euclidean length of a key or a query: two of those multiply to less than 2^31
    LARGEST_VALUE = 8191,
    ALL_WEIGHTS = (1 << 18) - 1024,  // of a query in a span, with room for their rounding; times a value, less than 2^31
};

INLINE bool has_scales(int format) { return format == CODES8 || format == CODES16; }

INLINE size_t block_size(int size, int parts, int format) {
    return BLOCK * (size * b_size(format) + has_scales(format) * parts * sizeof(float));
}

INLINE float *block_scales(const char *block, int size, int part, int format) {
    return (float *)(block + BLOCK * size * b_size(format)) + part * BLOCK;
}

// The Hadamard transform of groups of dimensions, the largest power of two that divides `size`.
static void spread(float *x, int size) {
    int group = size & -size, stride = 1;
    if (group >= 8) {  // the stages within a vector, written so that compilers see their shuffles
        for (float *at = x; at < x + size; at += 8) {
            float y[8];
            UNROLLED for (int i = 0; i < 8; i++) y[i] = i & 1 ? at[i ^ 1] - at[i] : at[i] + at[i ^ 1];
            UNROLLED for (int i = 0; i < 8; i++) at[i] = i & 2 ? y[i ^ 2] - y[i] : y[i] + y[i ^ 2];
            UNROLLED for (int i = 0; i < 8; i++) y[i] = i & 4 ? at[i ^ 4] - at[i] : at[i] + at[i ^ 4];
            memcpy(at, y, sizeof y);
        }
        stride = 8;
    }
    for (; stride < group; stride *= 2)
        for (float *low = x; low < x + size; low += 2 * stride)
            for (int i = 0; i < stride; i++) {
                float a = low[i], b = low[stride + i];
                low[i] = a + b, low[stride + i] = a - b;
            }
    float gain = 1 / sqrtf(group);
    for (int i = 0; i < size; i++) x[i] *= gain;
}

// The largest magnitude, or NaN if a value is not finite.
INLINE float largest(const float *x, int size) {
    vf tops = {0}, faults = {0};
    for (int i = 0; i < size; i += LANES) {
        vf some = load_some(x + i, size - i, 0);
        tops = at_least(magnitude(some), tops), faults += some * 0;
    }
    return lane_max(tops) + lane_sum(faults);
}

// Write codes `stride` bytes apart, and return their scale. What is not finite becomes zeros, with a scale of NaN.
static float encode(const float *x, int size, char *codes, int stride) {
    float top = largest(x, size), inverse = 127 / top;
    for (int i = 0; i < size; i++) codes[i * stride] = top > 1e-30f ? (int8_t)(x[i] * inverse + ROUNDER - ROUNDER) : 0;
    return top / 127;
}

// Write whole vectors as multiples of `scale`, and return that. `codes` may be `x`.
INLINE float write_int16(const float *x, int size, float scale, char *codes) {
    float inverse = 1 / scale;
    if (!(scale > 1e-35f)) return memset(codes, 0, 2 * size), scale;
    for (int i = 0; i < size; i += LANES)
        WRITE(codes + 2 * i, __builtin_convertvector((vu)(load(x + i) * inverse + ROUNDER), vh));
    return scale;
}

static float encode_key(const float *x, int size, char *codes) {
    float top = largest(x, size), inverse = top > 1e-35f ? 1 / top : 0;
    vf squares = {0};
    for (int i = 0; i < size; i += LANES) squares = fused(load(x + i) * inverse, load(x + i) * inverse, squares);
    return write_int16(x, size, top * MAX(1.0f / INT16_MAX, sqrtf(lane_sum(squares)) / LONGEST_CODES), codes);
}

static float encode_value(const float *x, int size, char *codes) {
    return write_int16(x, size, largest(x, size) / LARGEST_VALUE, codes);
}

// A query's weights times their values' scales, in place.
INLINE float encode_weights(float *weights, const float *scales, int count) {
    vf tops = {0}, sum = {0};
    for (int i = 0; i < count; i += LANES) {
        vf weight = load(weights + i) * load(scales + i);
        WRITE(weights + i, weight), tops = at_least(weight, tops), sum += weight;
    }
    float least = lane_max(tops) * (1.0f / INT16_MAX), bound = lane_sum(sum) * (1.0f / ALL_WEIGHTS);
    return write_int16(weights, count, least > bound ? least : bound, (char *)weights);  // which keeps a NaN
}

// Multiply a query's scores or weights by their positions' scales, and by its own.
INLINE void scale_by(float *row, const float *scales, float own, int count) {
    for (int i = 0; i < count; i += LANES) WRITE(row + i, load(row + i) * (load(scales + i) * own));
}
