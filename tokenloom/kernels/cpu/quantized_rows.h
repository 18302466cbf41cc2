// Rows of A as int8, with a scale for each span of each row. One scale for the batch would let neighbours change an answer.
//
// With a part's `powers`, a span's scale is a power of two times that of its superblock. An integer sum takes a power of
// two for free, and so a span costs one multiplication less. A large value still coarsens only its own span.

enum { LARGEST_FACTOR = 1 << 14 };  // of those powers of two, which start from 1 and must fit 16 bits

// One superblock of a row of A.
typedef struct {
    int8_t values[SUPERBLOCK];
    int32_t starts[MAX_SPANS];  // what each integer sum starts from, which cancels `center_of`
    float factors[MAX_SPANS];   // each span's scale; or with `powers`, what `scaled_sum` makes its power of two from
    float sums[MAX_SPANS];      // of each span's quantized values, for the offsets to multiply
    float scale, unused[3];     // with `powers`, it multiplies all of the above
} QuantizedRow;

// Without a dot product, small codes are summed in the two 16-bit halves of each lane.
#ifdef NARROW_SUMS
INLINE bool narrow_sums(int format) { return small_codes(format); }
#else
INLINE bool narrow_sums(int format) { return false; }
INLINE vi dot_codes(vi sum, vi a, vi codes) { __builtin_unreachable(); }
INLINE vi add_halves(vi sum, vi factors) { __builtin_unreachable(); }
#endif

INLINE vf plain_sum(vi sum, const bool narrow) {
    return __builtin_convertvector(narrow ? add_halves(sum, 0x10001 + (vi){0}) : sum, vf);
}

// A span's finished sum times the power of two in its `factor`, exactly. A 32-bit sum began as the bits of a float whose
// last place is worth that power, so the integer additions have added to that float.
INLINE vf scaled_sum(vi sum, const float *factor, const bool narrow) {
    if (narrow) return __builtin_convertvector(add_halves(sum, READ(int32_t, factor) + (vi){0}), vf);
    return (vf)sum - *factor;
}

// Lane i of the result combines all lanes of each[i]. It overwrites `each`.
INLINE vf reduce_each(vf each[LANES], const bool maximum) {
    UNROLLED for (int count = LANES / 2; count; count /= 2)
        UNROLLED for (int i = 0; i < count; i++) {
            vf even = even_lanes(each[2 * i], each[2 * i + 1]), odd = odd_lanes(each[2 * i], each[2 * i + 1]);
            each[i] = maximum ? at_least(even, odd) : even + odd;
        }
    return each[0];
}

// A value that is not finite makes a scale NaN.
INLINE void quantize_superblock(const Part *part, const float *x, QuantizedRow *to, const int span) {
    const int spans = SUPERBLOCK / span, center = center_of(part);
    vf tops[MAX_SPANS / LANES], each[LANES], highest = {0}, poison = {0};
    for (int first = 0; first < spans; first += LANES) {
        PRAGMA(GCC unroll 16) for (int s = 0; s < LANES; s++) {
            each[s] = splat(0);
            UNROLLED for (int i = 0; i < (s < spans) * span; i += LANES)
                each[s] = at_least(magnitude(load(x + (first + s) * span + i)), each[s]);
        }
        highest = at_least(tops[first / LANES] = reduce_each(each, true), highest);
    }
    const float top = lane_max(highest), least = part->powers ? 1e-25f : 1e-30f;
    for (int first = 0; first < spans; first += LANES) {
        vf range = tops[first / LANES], factor = span == 64 ? range / 127 : range * (1.0f / 127);
        if (part->powers) {
            vf share = at_least(range / MAX(top, least), splat(1.0f / LARGEST_FACTOR));
            share = (vf)(((vu)share + 0x7fffff) & 0x7f800000);  // up to a power of two
            range = share * top, factor = share * (float)LARGEST_FACTOR;
        }
        _Alignas(64) float inverses[LANES];
        WRITE(inverses, choose(range > least, 127 / range, splat(0)));
        vf totals[LANES];
        PRAGMA(GCC unroll 16) for (int s = 0; s < LANES; s++) {
            totals[s] = splat(0);
            UNROLLED for (int i = 0; i < (s < spans) * span; i += LANES) {
                vf rounded = load(x + (first + s) * span + i) * inverses[s] + ROUNDER;
                totals[s] += rounded - ROUNDER;
                WRITE(to->values + (first + s) * span + i, low_bytes((vi)rounded));
            }
            each[s] = totals[s];
        }
        vf sum = reduce_each(each, false);
        poison += sum * 0;
        if (!part->powers) factor += sum * 0;
        WRITE(to->sums + first, factor * sum);
        vu start = (vu)(sum + ROUNDER) * -center + (vu)splat(ROUNDER) * center;
        if (narrow_sums(part->format)) {
            // The low half of a lane sums the first two of each four inputs, and the high half the other two.
            vi lane;
            for (int i = 0; i < LANES; i++) lane[i] = i;
            for (int s = 0; center && s < LANES; s++) totals[s] = choose((lane & 2) != 0, totals[s], splat(0));
            vu high = center ? (vu)(reduce_each(totals, false) + ROUNDER) * -center : (vu){0};
            start = high << 16 | ((start - high) & 0xffff);
            if (part->powers) factor = (vf)(((vu)(factor + ROUNDER) & 0xffff) * 0x10001);
        } else if (part->powers) {
            factor *= ROUNDER, start += (vu)factor;
        }
        WRITE(to->starts + first, start), WRITE(to->factors + first, factor);
    }
    to->scale = top * (1.0f / 127 / LARGEST_FACTOR) + lane_sum(poison);
}

// A is [superblocks][rows], so that the rows of neighbouring tiles lie together.
static void quantize_row(const Part *part, const float *x, QuantizedRow *to, int rows) {
    float padded[SUPERBLOCK];
    for (int left = ROUND_UP(part->inputs, GROUP); left > 0; left -= SUPERBLOCK, x += SUPERBLOCK, to += rows) {
        if (left < SUPERBLOCK) x = memcpy(memset(padded, 0, sizeof padded), x, left * sizeof(float));
        if (part->span == 16) quantize_superblock(part, x, to, 16);
        else if (part->span == 32) quantize_superblock(part, x, to, 32);
        else quantize_superblock(part, x, to, 64);
    }
}
