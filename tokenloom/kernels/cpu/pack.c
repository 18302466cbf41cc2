// Repack a quantized weight into the superblocks of matrix.h. It is in C because every start waits for it.
#include "kernels.h"

// The scales or the offsets, with a row for each output. Rows are padded to whole superblocks.
typedef struct {
    const char *coarse, *fine;
} Factors;

typedef struct {
    const Part *part;
    const Isa *isa;
    const uint8_t *codes;  // [outputs][inputs, padded to GROUP]
    Factors scales, offsets;
} Packing;

typedef uint32_t Unit __attribute__((vector_size(UNIT)));  // one column's codes, as four steps of four inputs

// From one column's `count` values to their places in [count][columns].
static inline char *scatter(char *to, const char *from, int count, const int size, int column, int columns) {
    for (int i = 0; i < count; i++) memcpy(to + (i * columns + column) * size, from + i * size, size);
    return to + count * columns * size;
}

static char *pack_scales(char *to, const Packing *p, const Scales *scales, Factors from, size_t superblock, int column) {
    int columns = p->isa->columns, count = scales->count, spans = SUPERBLOCK / p->part->span;
    if (scales->format == F32) to = scatter(to, from.coarse + superblock * count * 4, count, 4, column, columns);
    else to = scatter(to, from.coarse + superblock * count * 2, count, 2, column, columns);
    return scales->fine ? scatter(to, from.fine + superblock * spans, spans, 1, column, columns) : to;
}

// Add one column's codes to a unit that began as zeros.
static inline void pack_unit(uint32_t *to, Unit codes, int column, int columns, int lanes, const int bits) {
    int vector = column / lanes, odd = vector % 2, paired = vector / 2 * lanes + column % lanes;
    if (bits == 8) {
        for (int step = 0; step < 4; step++) to[step * columns + column] = codes[step];
        return;
    }
    Unit low = (codes & 0x0f0f0f0f) << 4 * odd, high = codes >> 4 & (bits == 5 ? 0x01010101 : 0x03030303);
    for (int step = 0; step < 4; step++) to[step * columns / 2 + paired] |= low[step];
    uint32_t all = high[0] | high[1] << 2 | high[2] << 4 | high[3] << 6;
    if (bits == 5) to[2 * columns + paired] |= all << odd;
    if (bits == 6) to[2 * columns + column] = all;
}

static inline void pack_codes(char *to, const Packing *p, const uint8_t *codes, int count, int column, const int bits) {
    int columns = p->isa->columns, lanes = p->isa->lanes;
    uint32_t to_signed = bits == 8 && !p->isa->int8_offset ? 0x80808080 : 0;
    for (int i = 0; i < count; i += UNIT, to += UNIT * bits / 8 * columns) {
        Unit unit;
        memcpy(&unit, codes + i, UNIT);
        pack_unit((uint32_t *)to, unit ^ to_signed, column, columns, lanes, bits);
    }
}

static void pack_panel(void *job, int panel, int thread) {
    const Packing *p = job;
    const Part *part = p->part;
    int columns = p->isa->columns, inputs = ROUND_UP(part->inputs, GROUP), bits = code_bits(part->format);
    int superblocks = CEIL_DIV(inputs, SUPERBLOCK), superblock_bytes = header_bytes(part) + SUPERBLOCK / 8 * bits;
    for (int s = 0; s < superblocks; s++)
        for (int column = 0; column < MIN(columns, part->outputs - panel * columns); column++) {
            size_t output = (size_t)panel * columns + column;
            char *to = (char *)part->data + (panel * coded_bytes(part) + s * superblock_bytes) * columns;
            to = pack_scales(to, p, &part->scales, p->scales, output * superblocks + s, column);
            to = pack_scales(to, p, &part->offsets, p->offsets, output * superblocks + s, column);
            const uint8_t *codes = p->codes + output * inputs + s * SUPERBLOCK;
            int count = MIN(SUPERBLOCK, inputs - s * SUPERBLOCK);
            if (part->format >= FP8_E4M3) scatter(to, (const char *)codes, count, 1, column, columns);
            else if (bits == 4) pack_codes(to, p, codes, count, column, 4);
            else if (bits == 5) pack_codes(to, p, codes, count, column, 5);
            else if (bits == 6) pack_codes(to, p, codes, count, column, 6);
            else pack_codes(to, p, codes, count, column, 8);
        }
}

// The bytes that `part->data` needs.
EXPORT size_t tl_packed_size(const Part *part) { return ROUND_UP(part->outputs, GROUP) * coded_bytes(part); }

// Fill `part->data`, which must hold zeros.
EXPORT void tl_pack(Context *context, const Part *part, const uint8_t *codes, const char *scales,
                    const char *fine_scales, const char *offsets, const char *fine_offsets) {
    Packing packing = {part, context->isa, codes, {scales, fine_scales}, {offsets, fine_offsets}};
    pool_hold(context->pool, true);
    parallel(context->pool, CEIL_DIV(part->outputs, context->isa->columns), pack_panel, &packing);
    pool_hold(context->pool, false);
}
