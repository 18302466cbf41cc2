// How attention is shared among threads. The plan changes no bit, since a query's spans are merged in order in any case.
//
// It is made for each chunk. Blocks of queries shrink first, which only has more threads read the same keys. Where that
// is not enough, as for one answer over a long cache, each span becomes a work, and a second job merges their results.

enum {
    FEWEST_QUERIES = 2 * ROWS,  // fewer would wait for memory
    FINE_WORKS = 8,             // for each thread: so many leave little waiting at the end
    COARSE_WORKS = 3,           // and with fewer than so many, splitting by spans pays for its merging
    MERGE_SPANS = 32,           // at least, in a task that merges
};

// The queries of a split work, whose spans' partials lie one after another.
typedef struct Merge {
    const Work *work;
    int first, count, spans;
} Merge;

typedef struct {
    int works, merges;
    size_t partials;
} PlanSize;

INLINE Partial *partial_at(const Attending *j, char *partials, size_t index) {
    return (Partial *)(partials + index * j->partial_bytes);
}

static void write_result(const Attending *j, const Work *w, int query, const Partial *partial) {
    int row = w->chunk->row + (w->first + query) / j->group, head = w->kv_head * j->group + (w->first + query) % j->group;
    float sink = j->a->sinks ? exp2f(j->a->sinks[head] * LOG2_E - partial->top) : 0;
    float *to = j->target + row * j->target_stride + head * j->a->head_size, inverse = 1 / (partial->total + sink);
    for (int d = 0; d < j->a->head_size; d++) to[d] = partial->mixed[d] * inverse;
}

static void attend_work(void *job, int index, int thread) {
    const Attending *j = job;
    const Work *w = &j->works[index];
    _Alignas(64) char own[TASK_QUERIES * j->partial_bytes];
    char *partials = w->partials ? w->partials : own;
    for (int i = 0; i < w->count; i++) partial_at(j, partials, i)->total = 0;
    for (int span = w->span; span < w->span + w->spans; span++) j->attend_span(j, w, span, partials);
    for (int i = 0; !w->partials && i < w->count; i++) write_result(j, w, i, partial_at(j, partials, i));
}

static void merge_spans(void *job, int index, int thread) {
    const Attending *j = job;
    const Merge *m = &j->merges[index];
    const Work *w = m->work;
    for (int query = m->first; query < m->first + m->count; query++) {
        Partial *whole = partial_at(j, w->partials, query);
        for (int span = 1; span < m->spans; span++) {
            const Partial *p = partial_at(j, w->partials, (size_t)span * w->count + query);
            if (p->total != 0) merge(whole, p->top, p->total, p->mixed, j->size);
        }
        write_result(j, w, query, whole);
    }
}

// The most positions that one of a chunk's queries sees, or a few more.
INLINE int reach(const Attending *j, const Chunk *chunk) {
    return visible_high(j, chunk, chunk->count * j->group - 1) - visible_low(j, chunk, 0);
}

// As many whole tiles as make `pairs` of a query and a position.
INLINE int queries_for(int64_t pairs, int positions) {
    return MAX(FEWEST_QUERIES, MIN(TASK_QUERIES, pairs / positions / ROWS * ROWS));
}

// Add a block of queries to the plan. It is only counted, unless there is somewhere to list it.
static void plan_block(const Attending *j, Work block, bool split, PlanSize *size) {
    block.span = visible_low(j, block.chunk, block.first) / SPAN;
    block.spans = CEIL_DIV(visible_high(j, block.chunk, block.first + block.count - 1), SPAN) - block.span;
    if (!split || block.spans == 1) {
        if (j->works) j->works[size->works] = block;
        size->works++;
        return;
    }
    for (int first = 0, step = CEIL_DIV(MERGE_SPANS, block.spans); first < block.count; first += step, size->merges++)
        if (j->works)
            j->merges[size->merges] = (Merge){j->works + size->works, first, MIN(step, block.count - first), block.spans};
    for (int i = 0; i < block.spans; i++, size->works++, size->partials += block.count) {
        if (!j->works) continue;
        Work *w = &j->works[size->works];
        *w = block, w->span += i, w->spans = 1, w->partials = j->partials + size->partials * j->partial_bytes;
    }
}

static PlanSize plan(const Attending *j) {
    const Step *step = j->context->step;
    const Chunk *end = step->chunks + step->chunk_count;
    int threads = j->context->threads;
    int64_t share = 0;  // a thread's, in pairs of a query and a position
    Rows wanted[step->chunk_count + 1];
    for (const Chunk *chunk = step->chunks; chunk < end; chunk++) {
        Rows rows = {chunk->row, chunk->row + chunk->count};
        rows = wanted[chunk - step->chunks] = j->spares ? outputs_among(j->context->is_output, rows) : rows;
        share += (int64_t)(rows.end - rows.first) * j->a->heads * reach(j, chunk) / threads;
    }
    PlanSize size = {0};
    for (int h = 0; h < j->a->kv_heads; h++)
        for (const Chunk *chunk = step->chunks; chunk < end; chunk++) {
            Rows rows = wanted[chunk - step->chunks];
            int skipped = (rows.first - chunk->row) * j->group, queries = (rows.end - rows.first) * j->group;
            int positions = reach(j, chunk);
            bool split = threads > 1 && (int64_t)MIN(queries, FEWEST_QUERIES) * positions * COARSE_WORKS > share;
            int most = threads > 1 ? queries_for(share / FINE_WORKS, split ? MIN(SPAN, positions) : positions) : TASK_QUERIES;
            for (int first = 0; first < queries; first += most)
                plan_block(j, (Work){chunk, h, skipped + first, MIN(most, queries - first)}, split, &size);
        }
    return size;
}

// `write` is given `job` and the number of a part of a run of WRITE_ROWS rows. It stages queries, and fills the cache.
static bool write_and_attend(Context *context, Attending *j, Task *write, void *job) {
    const Step *step = context->step;
    j->group = j->a->heads / j->a->kv_heads;
    j->partial_bytes = sizeof(Partial) + j->size * sizeof(float);
    PlanSize size = j->group ? plan(j) : (PlanSize){0};
    j->queries = scratch(context, STAGED, (size_t)step->rows * j->a->heads * j->query_bytes);
    j->works = scratch(context, WORK, size.works * sizeof(Work) + size.merges * sizeof(Merge));
    j->partials = scratch(context, PARTIALS, size.partials * j->partial_bytes);
    if (!j->queries || !j->works || !j->partials) return false;
    j->merges = (Merge *)(j->works + size.works);
    if (j->group) plan(j);
    int runs = CEIL_DIV(step->rows, WRITE_ROWS);
    j->write_parts = MIN(j->a->heads + j->a->kv_heads, CEIL_DIV(context->threads, MAX(1, runs)));
    parallel(context->pool, runs * j->write_parts, write, job);
    parallel(context->pool, size.works, attend_work, j);
    parallel(context->pool, size.merges, merge_spans, j);
    return true;
}
