// What the parts of attention share: a step's operation, its works, and where the cache's blocks lie.

enum { SPAN = 512, TASK_QUERIES = 48, WRITE_ROWS = 16 };

// A softmax so far: the largest score, the sum of the weights relative to it, and the weighted values.
typedef struct {
    _Alignas(64) float top;
    float total;
    _Alignas(64) float mixed[];
} Partial;

// Some queries of one chunk and key head, over some spans. Query i is head i % group of the chunk's row i / group.
typedef struct {
    const Chunk *chunk;
    int kv_head, first, count, span, spans;
    char *partials;  // where its results wait, if other works have the same queries' other spans
} Work;

typedef struct Attending {
    const Context *context;
    const Attention *a;
    float *qkv, *target;
    int size, group;  // the padded head size; query heads to a key head
    size_t qkv_stride, target_stride, query_bytes, block_bytes, partial_bytes;
    char *queries;  // [key heads][rows][group], scaled and in the form of A
    bool spares;    // only the output rows' results are read
    int write_parts;  // the tasks that share a run of rows, each for some of the heads
    Work *works;
    struct Merge *merges;
    char *partials;
    void (*attend_span)(const struct Attending *, const Work *, int span, char *partials);
} Attending;

// Where a key head's part of a block lies, counted in such parts.
INLINE int place(const Attention *a, int kv_head, unsigned block) {
    return block / SHELF * a->shelf_stride + kv_head * SHELF + block % SHELF;
}

INLINE const int *block_table(const Attending *j, const Chunk *chunk) {
    return j->context->step->blocks + (j->a->window ? chunk->window_blocks : chunk->blocks);
}

// With CODES16, a query's scale follows its codes.
INLINE float *query_scale(const Attending *j, const char *query) { return (float *)(query + j->query_bytes) - 1; }
