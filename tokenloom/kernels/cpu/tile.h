// The one inner loop: up to ROWS rows of A times COLUMNS columns of B, with all sums in registers.
// Projections, attention scores and the mixing of values differ only in where it finds B.

enum { ROWS = 6, COLUMNS = VECTORS * LANES };

// How a format of B is stored, and the form that A takes beside it.
INLINE int depth_of(int format) { return format == BF16 ? BF16_DEPTH : format == CODES16 ? 2 : 1; }
INLINE int b_size(int format) { return format == F32 ? 4 : format == CODES8 ? 1 : 2; }
INLINE int a_size(int format) { return 4 / depth_of(format); }

// Between the true order of lanes and the one that from_bf16 gives, either way.
#ifndef BF16_SWAP
#define BF16_SWAP(x) x
#endif
INLINE vf swapped(vf x, int format) { return format == BF16 ? BF16_SWAP(x) : x; }

INLINE void write_a(char *row, int i, vf x, int format) {
    if (depth_of(format) == 2) WRITE(row + 2 * i, to_bf16(x));
    else WRITE(row + 4 * i, x);
}

INLINE vf read_b(const char *from, const int format) {
    if (depth_of(format) * b_size(format) == 4) return READ(vf, from);
    if (format == CODES8) return __builtin_convertvector(from_int8((const int8_t *)from), vf);  // of a KV cache
    return format == F16 ? from_f16(READ(vh, from)) : from_bf16(READ(vh, from));
}

INLINE vf multiply_add(vf sum, vf a, vf b, const int format) {
#if BF16_DEPTH == 2
    if (format == BF16) return dot_bf16(sum, a, b);
#endif
    return fused(a, b, sum);
}

typedef struct {
    const char *a, *b[VECTORS];
    size_t a_stride, b_step;
    int steps;  // each takes depth_of(format) inputs
    // B comes in `segments` pieces of that many steps, the i-th at an offset of blocks[i] * block_bytes.
    const int *blocks;
    int segments;
    size_t block_bytes;
    // Memory to ask for meanwhile, and how fast to move through it.
    Streams ahead;
    size_t ahead_step;
    float *c;
    size_t c_stride;
    bool resume;  // go on from the sums in C
} Tile;

static const int ONE_SEGMENT[] = {0};

INLINE void prefetch(const char *ahead, const int format) {
    UNROLLED for (int line = 0; line < COLUMNS * depth_of(format) * b_size(format); line += 64)
        __builtin_prefetch(ahead + line, 0, 2);
}

INLINE void float_tile(const Tile *t, const int rows, const int format) {
    vf sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = t->resume ? swapped(load(t->c + r * t->c_stride + v * LANES), format) : splat(0);
    const char *a = t->a, *ahead = t->ahead.first, *other = ahead + t->ahead.stride;
    for (int segment = 0; segment < t->segments; segment++) {
        size_t at = t->blocks[segment] * t->block_bytes;
        // The count of instructions bounds this loop before the multipliers do, so no line is asked for needlessly.
        PRAGMA(GCC unroll 2)
        for (const char *end = a + 4 * t->steps; a < end; a += 4, at += t->b_step) {
            if (t->ahead_step > 64) prefetch(ahead, format);
            else __builtin_prefetch(ahead, 0, 2);
            const char *next = ahead + t->ahead_step;
            ahead = STREAMS > 1 ? other : next, other = next;
            vf b[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) b[v] = read_b(t->b[v] + at, format);
            UNROLLED for (int r = 0; r < rows; r++) {
                vf x = (vf)(READ(int32_t, a + r * t->a_stride) + (vi){0});
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = multiply_add(sums[r][v], x, b[v], format);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) WRITE(t->c + r * t->c_stride + v * LANES, swapped(sums[r][v], format));
}

// The same for a KV cache of CODES16, which never resumes. Its products take two instructions each, and leave no room
// for counting steps. So it goes through squares of BLOCK by STRIP codes, which lie together in keys and values alike.
INLINE void int16_tile(const Tile *t, const int rows) {
#if INT16_DOT
    enum { STEPS = BLOCK / 2, STEP_BYTES = 4 * STRIP };
    vi sums[ROWS][VECTORS] = {0};
    size_t stride = t->a_stride, ahead_step = t->ahead_step;
    const char *a = t->a, *later = a + 3 * stride;  // two pointers reach all rows without arithmetic
    Streams ahead = t->ahead;
    for (int segment = 0; segment < t->segments; segment++) {
        size_t at = t->blocks[segment] * t->block_bytes;
        for (int left = t->steps; left; left -= STEPS, a += 4 * STEPS, later += 4 * STEPS, at += STEPS * STEP_BYTES) {
            const char *b[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) b[v] = t->b[v] + at;
            UNROLLED for (int step = 0; step < STEPS; step++) {
                prefetch(ahead.first + step % STREAMS * ahead.stride, CODES16);
                if (step % STREAMS == STREAMS - 1) ahead.first += ahead_step, OPAQUE(ahead.first);
                OPAQUE(stride);  // or the compiler keeps the offset of each row and step on the stack
                vi codes[VECTORS];
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    codes[v] = READ(vi, b[v] + step * STEP_BYTES);
                    KEEP_IN_REGISTER(codes[v]);
                }
                UNROLLED for (int r = 0; r < rows; r++) {
                    vi x = READ(int32_t, (r < 3 ? a : later) + r % 3 * stride + 4 * step) + (vi){0};
                    UNROLLED for (int v = 0; v < VECTORS; v++) {
                        sums[r][v] = dot_int16(sums[r][v], x, codes[v]);
                        KEEP_IN_REGISTER(sums[r][v]);
                    }
                }
            }
        }
    }
    float *c = t->c;
    UNROLLED for (size_t r = 0, c_stride = t->c_stride; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) WRITE(c + r * c_stride + v * LANES, __builtin_convertvector(sums[r][v], vf));
#endif
}

// Each count of rows and each format gets its own loop, with both as constants.
#define WITH_ROWS(n)                                                            \
    static __attribute__((noinline)) void tile_##n(const Tile *t, int format) { \
        if (format == F32) float_tile(t, n, F32);                               \
        else if (format == F16) float_tile(t, n, F16);                          \
        else if (format == CODES8) float_tile(t, n, CODES8);                    \
        else if (format == CODES16) int16_tile(t, n);                           \
        else float_tile(t, n, BF16);                                            \
    }
WITH_ROWS(1) WITH_ROWS(2) WITH_ROWS(3) WITH_ROWS(4) WITH_ROWS(5) WITH_ROWS(6)

INLINE void multiply(const Tile *t, int rows, int format) {
    static void (*const tiles[])(const Tile *, int) = {tile_1, tile_2, tile_3, tile_4, tile_5, tile_6};
    tiles[rows - 1](t, format);
}
