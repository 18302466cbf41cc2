// The KV cache in eight bits, whose format is CODES8. KeysAndValues in cache.py has the arithmetic.
//
// A block has its codes where a block of floats has its values, and then BLOCK scales for each of a position's parts.

INLINE size_t block_size(int size, int parts, int format) {
    return BLOCK * (size * b_size(format) + (format == CODES8) * parts * sizeof(float));
}

INLINE float *block_scales(const char *block, int size, int part) {
    return (float *)(block + BLOCK * size) + part * BLOCK;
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

// Write codes `stride` bytes apart, and return their scale. What is not finite becomes zeros, with a scale of NaN.
static float encode(const float *x, int size, char *codes, int stride) {
    vf tops = {0}, faults = {0};
    for (int i = 0; i < size; i += LANES) {
        vf some = load_some(x + i, size - i, 0);
        tops = at_least(magnitude(some), tops), faults += some * 0;
    }
    float top = lane_max(tops), fault = lane_sum(faults);
    bool zeros = fault != 0 || top <= 1e-30f;
    float inverse = zeros ? 0 : 127 / top;
    for (int i = 0; i < size; i++) codes[i * stride] = zeros ? 0 : (int8_t)(x[i] * inverse + ROUNDER - ROUNDER);
    return top / 127 + fault;
}

// Multiply a query's scores or weights by their positions' scales.
INLINE void scale_by(float *row, const float *scales, int count) {
    for (int i = 0; i < count; i += LANES) WRITE(row + i, load(row + i) * load(scales + i));
}
