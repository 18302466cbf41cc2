// What Python calls: choose an instruction set, run a traced forward pass, sample.
#include <stdlib.h>
#include <sys/mman.h>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

enum { HUGE_PAGE = 2 << 20 };

extern const Isa avx512, avx512_vnni, avx512f, avx2_vnni, avx2, neon_i8mm, neon_dot, neon;

// The builds that this CPU runs, fastest first; NULL after the last.
EXPORT const Isa *tl_isa(int index) {
    const Isa *found[5] = {0}, **next = found;
#if defined(__x86_64__)
    unsigned a, b, c, d;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    bool wide = __builtin_cpu_supports("avx512bw"), wide_vnni = wide && __builtin_cpu_supports("avx512vnni");
    bool narrow = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    if (wide_vnni && __builtin_cpu_supports("avx512bf16")) *next++ = &avx512;
    if (wide_vnni) *next++ = &avx512_vnni;
    if (wide) *next++ = &avx512f;
#if __has_include(<avxvnniintrin.h>)
    if (narrow && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI) *next++ = &avx2_vnni;
#endif
    if (narrow) *next++ = &avx2;
#elif defined(__aarch64__) && defined(__linux__)
    bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP, i8mm = getauxval(AT_HWCAP2) & 1 << 13;  // older headers lack its name
    if (dot && i8mm) *next++ = &neon_i8mm;
    if (dot) *next++ = &neon_dot;
    *next++ = &neon;
#elif defined(__aarch64__) && defined(__APPLE__)
    *next++ = &neon_dot;
#endif
    return index < next - found ? found[index] : NULL;
}

EXPORT size_t tl_layout(void) { return sizeof(Op) + sizeof(Part) + sizeof(Step) + sizeof(Sampling); }

EXPORT Context *tl_open(const Isa *isa, int threads) {
    Context *context = malloc(sizeof(Context));
    if (context) *context = (Context){.isa = isa, .pool = pool_start(threads)};
    if (context && context->pool) return context->threads = pool_threads(context->pool), context;
    free(context);
    return NULL;
}

EXPORT void tl_close(Context *context) {
    pool_stop(context->pool);
    for (int i = 0; i < SCRATCH_COUNT; i++) free(context->scratch[i]);
    free(context);
}

EXPORT bool tl_pin(Context *context, int thread, const int *cpus, int count) {
    return pool_pin(context->pool, thread, cpus, count);
}

// Until this is called with NULL, the caller's thread does all tasks and times them.
EXPORT void tl_time_tasks(Context *context, Timeline *timeline) {
    context->threads = timeline ? timeline->threads : pool_threads(context->pool);
    pool_time(context->pool, context->timeline = timeline);
}

void *scratch(Context *context, enum Scratch which, size_t size) {
    if (size >= context->scratch_size[which]) {
        size_t page = size < HUGE_PAGE ? 64 : HUGE_PAGE;
        size = ROUND_UP(size + size / 4 + 1, page);
        free(context->scratch[which]);
        context->scratch[which] = aligned_alloc(page, size);
#ifdef MADV_HUGEPAGE
        if (context->scratch[which] && page == HUGE_PAGE) madvise(context->scratch[which], size, MADV_HUGEPAGE);
#endif
        context->scratch_size[which] = context->scratch[which] ? size : 0;
    }
    return context->scratch[which];
}

static bool keep_outputs(Context *context, const Op *op) {
    const Step *step = context->step;
    size_t stride = ROUND_UP(op->width, GROUP);
    for (int i = 0; i < step->output_count; i++)
        memcpy(step->slots[op->target] + i * stride, step->slots[op->source] + step->outputs[i] * stride, 4 * stride);
    return true;
}

static bool overlay(Context *context, const Op *op) {
    const Step *step = context->step;
    for (int i = 0; i < step->embedded_count; i++) {
        const float *from = step->embeddings + (size_t)i * op->source_width + op->column;
        float *to = row_of(step, op->target, op->width, step->embedded_rows[i]);
        if (!op->column) memcpy(to, from, op->width * sizeof(float));
        else for (int d = 0; d < op->width; d++) to[d] += from[d];
    }
    return true;
}

EXPORT bool tl_run(Context *context, const Op *ops, int count, const Step *step) {
    context->step = step;
    context->row_chunks = scratch(context, ROW_CHUNKS, step->rows * (sizeof(Chunk *) + 2 * sizeof(int) + sizeof(bool)));
    if (!context->row_chunks) return false;
    int *adapters = context->adapters = (int *)(context->row_chunks + step->rows);
    for (const Chunk *chunk = step->chunks; chunk < step->chunks + step->chunk_count; chunk++)
        for (int row = chunk->row; row < chunk->row + chunk->count; row++)
            context->row_chunks[row] = chunk, adapters[row] = chunk->adapter;
    context->is_output = memset(adapters + 2 * step->rows, false, step->rows * sizeof(bool));
    for (int i = 0; i < step->output_count; i++)
        adapters[step->rows + i] = adapters[step->outputs[i]], context->is_output[step->outputs[i]] = true;

    const Isa *isa = context->isa;
    bool (*const operations[])(Context *, const Op *) = {
        [EMBED] = isa->embed,
        [OVERLAY] = overlay,
        [PROJECT] = isa->project,
        [EXPERTS] = isa->experts,
        [ATTEND] = isa->attend,
        [ATTEND_LATENT] = isa->attend_latent,
        [OUTPUTS] = keep_outputs,
        [CONVOLVE] = isa->convolve,
        [DELTA_RULE] = isa->delta_rule,
        [SCAN] = isa->scan,
        [NORMALIZE] = isa->row_operation,
        [MULTIPLY] = isa->row_operation,
        [TAKE_COLUMNS] = isa->row_operation,
        [CLAMP] = isa->row_operation,
        [JOIN] = isa->row_operation,
    };
    bool ok = true;
    pool_hold(context->pool, true);
    for (const Op *op = ops; ok && op < ops + count; op += 1 + op->siblings) {
        if (context->timeline) context->timeline->operation = op - ops;
        ok = operations[op->kind](context, op);
    }
    pool_hold(context->pool, false);
    return ok;
}

EXPORT bool tl_sample(Context *context, const Sampling *sampling) {
    pool_hold(context->pool, sampling->rows > 1);
    bool ok = context->isa->sample(context, sampling);
    pool_hold(context->pool, false);
    return ok;
}
