// The first pass of a projection: each row is normalized, and written in the form that each part multiplies.
//
// A task takes one row of the source, for all the projections and experts that read it. Most of those want it in the
// same form, and get a copy.

// The rows that meet one matrix: all of them, or those that chose one expert.
typedef struct {
    Matrix matrix;
    int first, rows;
    int first_task, blocks;  // its rows are cut into that many
    char *staged;
} Share;

typedef struct {
    const float *source;
    const int *places;    // [source rows][uses]: the rows that each becomes. NULL if it becomes one, in its own place.
    int uses;
    const int *adapters;  // each row's; NULL if none has one
    const Norm *norm;
    const float *gains;  // if given, each row's multiplies its normalized values
    int activation, residual;
    float scale;
    float *target;
    int width;  // of the target
    int spared;  // as in Op
    const bool *is_output;
    Share *shares;
    int share_count, rows;
    int task_columns, end_task;
} Projection;

// Each part has its shrunk rows and then, unless it uses an earlier part's, its A. This counts the bytes of one row.
static size_t staged_before(const Matrix *matrix, int index) {
    size_t bytes = 0;
    for (int i = 0; i < index; i++) {
        const Part *part = &matrix->parts[i];
        bytes += shrunk_bytes(part);
        if (part->staged_by == i) bytes += a_bytes(ROUND_UP(part->inputs, GROUP), a_format(part));
    }
    return bytes;
}
INLINE char *shrunk_rows(const Share *share, int index) {
    return share->staged + share->rows * staged_before(&share->matrix, index);
}
INLINE char *staged_rows(const Share *share, int index) {
    int owner = share->matrix.parts[index].staged_by;
    return shrunk_rows(share, owner) + share->rows * shrunk_bytes(&share->matrix.parts[owner]);
}

INLINE const Share *share_of_row(const Projection *p, int row) {
    const Share *share = p->shares;
    for (int count = p->share_count; count > 1; count -= count / 2)
        if (row >= share[count / 2].first) share += count / 2;
    return share;
}

// One of the `rows` rows of a part's A.
typedef struct {
    const Part *part;
    QuantizedRow *row;
    int rows;
} StagedRow;

INLINE bool rounds_alike(const Part *a, const Part *b) {
    return a && coded(a_format(a)) && a_format(a) == a_format(b) && a->span == b->span && a->center == b->center &&
           a->powers == b->powers && !a->order && !b->order;
}

// `last` is what was staged last from the same values.
static void stage_row(const Projection *p, int row, const float *x, StagedRow *last) {
    const Share *share = share_of_row(p, row);
    int within = row - share->first;
    for (int i = 0; i < share->matrix.count; i++) {
        const Part *part = &share->matrix.parts[i];
        const LowRank *adapter = p->adapters ? low_rank(part, p->adapters[row]) : NULL;
        if (adapter) shrink(part, adapter, x, shrunk_rows(share, i) + within * shrunk_bytes(part));
        if (part->staged_by != i) continue;
        StagedRow own = {part, (QuantizedRow *)staged_rows(share, i) + within, share->rows};
        if (rounds_alike(last->part, part)) {
            for (size_t k = 0; k < CEIL_DIV(part->inputs, SUPERBLOCK); k++) own.row[k * own.rows] = last->row[k * last->rows];
        } else {
            stage(part, x, staged_rows(share, i), within, share->rows);
            if (coded(a_format(part))) *last = own;
        }
    }
}

// Projections of one source.
typedef struct {
    const Projection *all;
    int count;
    const int *order;  // of the rows, so that one thread reads an adapter's weights for all its rows; or NULL
} Staging;

static void stage_task(void *job, int index, int thread) {
    const Staging *s = job;
    int row = s->order ? s->order[index] : index, size = s->all->shares->matrix.parts->inputs, padded = ROUND_UP(size, GROUP);
    const float *source = s->all->source + (size_t)row * padded;
    _Alignas(64) float x[padded];
    StagedRow last = {0};
    for (const Projection *p = s->all; p < s->all + s->count; p++)
        for (int use = 0; use < (p->places ? p->uses : 1); use++) {
            int place = p->places ? p->places[row * p->uses + use] : row;
            if (p->gains || (!use && (p == s->all || memcmp(p->norm, p[-1].norm, sizeof(Norm))))) {
                Moments m = moments(source, size, p->norm);
                for (int i = 0; i < padded; i += LANES) WRITE(x + i, normalized(source, i, size, p->norm, m));
                for (int i = 0; p->gains && i < padded; i += LANES) WRITE(x + i, load(x + i) * p->gains[place]);
                last.part = NULL;
            }
            stage_row(p, place, x, &last);
        }
}
