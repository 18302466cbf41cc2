// Packed weights. packing.py and pack.c write these layouts, and native.py mirrors the structures.
//
// Every layout is made of panels of `Isa.columns` output columns. A panel is read once from start to end, and each
// vector in it has one lane for each column.
#pragma once

enum Format {
    // [inputs / depth][columns][depth]
    F32,
    F16,
    BF16,
    // Quantized codes, in superblocks: the scales, then any offsets, then UNITs of codes.
    // A lane holds the codes of four inputs, a byte each. Up to 6 bits, a unit starts with the low four bits, where two
    // neighbouring vectors share each byte, and ends with the bits above those.
    CODES4,
    CODES5,
    CODES6,
    CODES8,
    TABLE4,  // as CODES4, and a code is an index into `levels`
    // Superblocks too, with units of [inputs][columns] bytes.
    FP8_E4M3,
    FP8_E5M2,
};

enum {
    UNIT = 16,         // inputs whose codes are stored together
    SUPERBLOCK = 256,  // inputs whose scales are stored together
    RANK_STEP = 8,     // an adapter's rank is padded to a multiple of this
};

// A superblock's scales, or its offsets: [count][columns] numbers in `format`. If `fine`, each is then multiplied by
// one of the [spans][columns] int8 values that follow.
typedef struct {
    int format, count, fine;
} Scales;

// A LoRA adapter's two matrices, in the part's `adapter_format`.
typedef struct {
    const char *a;  // [rank][inputs]
    const char *b;  // panels, with `rank` inputs
    int rank;       // 0 if the adapter leaves this part alone
} LowRank;

// One projection. Its inputs and outputs are padded to a multiple of GROUP.
typedef struct {
    const char *data;
    const float *bias;
    const int *order;         // if given, the i-th packed input is the row's value order[i]
    const LowRank *adapters;  // by the adapter's number, less one
    int inputs, outputs, format;
    int staged_by;  // the first part of the matrix that takes its inputs in the same form
    int adapter_count, adapter_format, max_rank;
    // The rest is for the formats with superblocks, where a weight is scale * (level - zero) + offset.
    int span;     // 16, 32 or 64 inputs, which never straddle two scales
    int zero;     // counted from the middle code, as levels are
    int widened;  // multiply in float32, where otherwise the rows are quantized to int8
    Scales scales, offsets;
    uint8_t levels[16];  // with INT8_OFFSET added
} Part;

// Projections of one input, with their outputs side by side; or, if gated, the gate and the up projection.
// In a matrix of experts, each expert's `count` parts follow the last one's.
typedef struct {
    const Part *parts;
    int count, gated;
} Matrix;

// As in ops.py.
typedef struct {
    const float *bias, *scales;
    int experts, top_k, sigmoid, normalize, groups, top_groups, weighs_inputs;
} Routing;

static inline int code_bits(int format) {
    return format == CODES4 || format == TABLE4 ? 4 : format == CODES5 ? 5 : format == CODES6 ? 6 : 8;
}

// These three count the bytes of one column.
static inline int scales_bytes(const Scales *scales, int span) {
    return scales->count * (scales->format == F32 ? 4 : 2) + (scales->fine ? SUPERBLOCK / span : 0);
}
static inline int header_bytes(const Part *part) {
    return scales_bytes(&part->scales, part->span) + scales_bytes(&part->offsets, part->span);
}
static inline size_t coded_bytes(const Part *part) {
    int inputs = ROUND_UP(part->inputs, GROUP);
    return CEIL_DIV(inputs, SUPERBLOCK) * header_bytes(part) + inputs / 8 * code_bits(part->format);
}
