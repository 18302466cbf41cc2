// Packed weights. packing.py and superblocks.py write these layouts, and native.py mirrors the structures.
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
    // A unit is [bits][columns] words, and byte i of a word serves input i of each step of four inputs. The first words
    // hold the low 2, 4 or 8 bits of the eight steps, from each byte's lowest bits up. The others hold the bits above.
    CODES2,
    CODES3,
    CODES4,
    CODES5,
    CODES6,
    CODES8,
    TABLE3,  // as CODES3, and a code is an index into `levels`
    TABLE4,
    // Superblocks too, with units of [inputs][columns] bytes.
    FP8_E4M3,
    FP8_E5M2,
    E8M0,  // only for scales: a byte is an exponent
    CODES16,  // only for a KV cache
    FORMAT_COUNT,
};

enum {
    UNIT = 32,         // inputs whose codes are stored together
    SUPERBLOCK = 256,  // inputs whose scales are stored together
    RANK_STEP = 8,     // an adapter's rank is padded to a multiple of this
    ORDER_RUN = 16,
};

// A superblock's scales, or its offsets: [count][columns] numbers in `format`, each times `unit`.
// With `fine_bits`, the count is 1, and a whole number for each span follows, which less `fine_zero` multiplies it.
// Those are [bytes][columns]: the low 4 or 8 bits of every span, from each byte's lowest bits up, then any bits above.
// Bytes hold even and odd spans by turns.
typedef struct {
    int format, count, fine_bits, fine_zero;
    float unit;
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
    int order_in_runs;  // `order` moves ORDER_RUN neighbours together
    int staged_by;  // the first part of the matrix that takes its inputs in the same form
    int adapter_count, adapter_format, max_rank;
    // The rest is for the formats with superblocks, where a weight is scale * (level - center - zero) + offset.
    int span;     // 16, 32 or 64 inputs, which never straddle two scales
    int center;   // taken off in integers, which keeps a span's sum of small codes within 16 bits
    int zero;     // taken off in floats, with the offsets
    int powers;   // within a superblock, the scales of a row of A differ only by powers of two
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
    if (format == TABLE3 || format == TABLE4) return format == TABLE3 ? 3 : 4;
    return format >= CODES2 && format <= CODES6 ? 2 + format - CODES2 : 8;
}
static inline int number_bytes(int format) { return format == F32 ? 4 : format == F16 || format == BF16 ? 2 : 1; }
static inline int spans_in(const Part *part, int inputs) { return inputs >> __builtin_ctz(part->span); }

// These three count the bytes of one column.
static inline int scales_bytes(const Part *part, const Scales *scales) {
    return scales->count * number_bytes(scales->format) + spans_in(part, SUPERBLOCK) * scales->fine_bits / 8;
}
static inline int header_bytes(const Part *part) {
    return scales_bytes(part, &part->scales) + scales_bytes(part, &part->offsets);
}
static inline size_t coded_bytes(const Part *part) {
    int inputs = ROUND_UP(part->inputs, GROUP);
    return CEIL_DIV(inputs, SUPERBLOCK) * header_bytes(part) + inputs / 8 * code_bits(part->format);
}
