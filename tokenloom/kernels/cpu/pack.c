// Repack quantized blocks into the superblocks of matrix.h. It is in C because every first start waits for it.
//
// It knows no kind of block. A recipe from superblocks.py says where each bit goes. The blocks of GROUP outputs are first
// transposed, so that one move serves them all.
#include "kernels.h"

enum { TASK_SUPERBLOCKS = 8 };

// Bits of one byte that go to another: target ^= source >> right << left & mask.
typedef struct {
    int source, target, right, left, mask;
} Move;

// How `size` bytes are made. They start as the constants.
typedef struct {
    const Move *moves;
    const uint8_t *constants;
    int count, size;
} Moves;

// For one superblock of one output, which has `size` bytes of blocks. Each pair of bytes from `indexes` is looked up, and
// the entries count as further bytes of the blocks.
typedef struct {
    Moves indexes, packed;
    const uint16_t *tables;
    const int *table_starts;
    int size;
} Recipe;

typedef struct {
    const Part *part;
    const Recipe *recipe;
    const uint8_t *blocks;
    size_t row_size, stride;
    int first_task;
    int damaged;  // set if a scale or an offset is not finite
} Repacking;

typedef struct {
    Repacking *each;
    int count, columns;
} Job;

typedef uint8_t Line[GROUP];  // one byte of each output
typedef uint32_t Words __attribute__((vector_size(16), may_alias));

static void interleave(uint8_t *restrict to, const uint8_t *restrict from, size_t half) {
    for (size_t i = 0; i < half; i++) to[2 * i] = from[i], to[2 * i + 1] = from[half + i];
}

// From [GROUP][size] to [size][GROUP] in place: interleaving the halves moves byte i to 2 * i, modulo the last byte's place.
static void transpose(uint8_t *bytes, uint8_t *spare, int size) {
    for (int times = 1; times < GROUP; times *= 4)
        interleave(spare, bytes, GROUP / 2 * size), interleave(bytes, spare, GROUP / 2 * size);
}

static void move_bits(const Moves *moves, const Line *from, Line *to) {
    for (int i = 0; i < moves->size; i++) memset(to[i], moves->constants[i], GROUP);
    for (const Move *move = moves->moves; move < moves->moves + moves->count; move++) {
        const Words *restrict source = (const Words *)from[move->source];
        Words *restrict target = (Words *)to[move->target];
        uint32_t mask = 0x01010101u * move->mask, right = move->right, left = move->left;
        for (int i = 0; i < GROUP / 16; i++) target[i] ^= source[i] >> right << left & mask;
    }
}

static void look_up(const Recipe *recipe, Line *pairs) {
    for (int i = 0; i < recipe->indexes.size / 2; i++, pairs += 2) {
        const uint16_t *table = recipe->tables + recipe->table_starts[i];
        uint16_t entries[GROUP];
        for (int output = 0; output < GROUP; output++) entries[output] = table[pairs[0][output] | pairs[1][output] << 8];
        for (int output = 0; output < GROUP; output++)
            pairs[0][output] = entries[output], pairs[1][output] = entries[output] >> 8;
    }
}

// Whether a number whose last byte is in this line is infinite or NaN.
static bool any_not_finite(const Line *last, int format) {
    uint8_t top = format == F16 ? 0x7c : format == E8M0 ? 0xff : 0x7f, found = 0;
    uint8_t next = format == F32 || format == BF16 ? 0x80 : 0;
    const uint8_t *before = next ? last[-1] : last[0];
    for (int i = 0; i < GROUP; i++) found |= ((last[0][i] & top) == top) & ((before[i] & next) == next);
    return found;
}

// Where a superblock of GROUP outputs is written: the same place in each of their panels.
typedef struct {
    uint8_t *to;
    const Line *from;
    size_t panel_size;
    int columns;
} Writer;

// `count` times [columns] elements of `size` bytes.
static inline void write_elements(Writer *w, int count, const int size) {
    for (int element = 0; element < count; element++, w->from += size, w->to += w->columns * size)
        for (int first = 0, panel = 0; first < GROUP; first += w->columns, panel++)
            for (int run = 0, columns = w->columns; run < columns; run += 16) {
                uint8_t *restrict to = w->to + panel * w->panel_size + run * size;
                const uint8_t *restrict from = w->from[0] + first + run;
                for (int i = 0; i < 16; i++)
                    for (int byte = 0; byte < size; byte++) to[i * size + byte] = from[byte * GROUP + i];
            }
}

static void write_scales(Writer *w, Repacking *r, const Scales *scales) {
    int size = number_bytes(scales->format);
    for (int i = 1; i <= scales->count; i++)
        if (any_not_finite(w->from + i * size - 1, scales->format)) __atomic_store_n(&r->damaged, 1, __ATOMIC_RELAXED);
    if (size == 4) write_elements(w, scales->count, 4);
    else if (size == 2) write_elements(w, scales->count, 2);
    else write_elements(w, scales->count, 1);
    write_elements(w, scales_bytes(r->part, scales) - scales->count * size, 1);
}

static void pack_superblock(Repacking *r, int group, int superblock, int columns) {
    const Part *part = r->part;
    const Recipe *recipe = r->recipe;
    int size = recipe->size, outputs = MIN(GROUP, part->outputs - group * GROUP);
    _Alignas(64) Line source[size + recipe->indexes.size], packed[MAX(size, recipe->packed.size)];
    size_t start = (size_t)superblock * size, present = MIN(size, r->row_size - start);
    if (present < size || outputs < GROUP) memset(source, 0, size * GROUP);
    for (int i = 0; i < outputs; i++) {
        const uint8_t *from = r->blocks + ((size_t)group * GROUP + i) * r->stride + start;
        memcpy((uint8_t *)source + i * size, from, present);
        for (int line = 0; line < size; line += 64) __builtin_prefetch(from + size + line, 0, 2);
    }
    transpose((uint8_t *)source, (uint8_t *)packed, size);
    move_bits(&recipe->indexes, source, source + size);
    look_up(recipe, source + size);
    move_bits(&recipe->packed, source, packed);

    size_t column_size = coded_bytes(part), before = (size_t)superblock * recipe->packed.size;
    Writer w = {(uint8_t *)part->data + group * GROUP * column_size + before * columns, packed, columns * column_size,
                columns};
    write_scales(&w, r, &part->scales);
    write_scales(&w, r, &part->offsets);
    int code_bytes = MIN(recipe->packed.size, column_size - before) - header_bytes(part);
    if (part->format >= FP8_E4M3) write_elements(&w, code_bytes, 1);
    else write_elements(&w, code_bytes / 4, 4);
}

static int superblocks_of(const Part *part) { return CEIL_DIV(part->inputs, SUPERBLOCK); }

static void pack_task(void *argument, int index, int thread) {
    const Job *job = argument;
    Repacking *r = job->each;
    while (r + 1 < job->each + job->count && index >= r[1].first_task) r++;
    int superblocks = superblocks_of(r->part), runs = CEIL_DIV(superblocks, TASK_SUPERBLOCKS);
    int group = (index - r->first_task) / runs, first = (index - r->first_task) % runs * TASK_SUPERBLOCKS;
    for (int s = first; s < MIN(superblocks, first + TASK_SUPERBLOCKS); s++) pack_superblock(r, group, s, job->columns);
}

// The bytes that `part->data` needs.
EXPORT size_t tl_packed_size(const Part *part) { return ROUND_UP(part->outputs, GROUP) * coded_bytes(part); }

// Fill the data of several parts in one job, as an expert alone is too small for many threads.
EXPORT void tl_pack(Context *context, Repacking *each, int count) {
    int tasks = 0;
    for (Repacking *r = each; r < each + count; r++) {
        r->first_task = tasks;
        tasks += CEIL_DIV(r->part->outputs, GROUP) * CEIL_DIV(superblocks_of(r->part), TASK_SUPERBLOCKS);
    }
    pool_hold(context->pool, true);
    parallel(context->pool, tasks, pack_task, &(Job){each, count, context->isa->columns});
    pool_hold(context->pool, false);
}
