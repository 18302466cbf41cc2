// Operations on each row by itself: norms, sums, gates, bounds, and taking or joining columns.

enum { ROWS_PER_TASK = 4 };

typedef struct {
    const Step *step;
    const Op *op;
    int rows;
} RowJob;

static void row_task(void *job, int index, int thread) {
    const RowJob *j = job;
    const Op *op = j->op;
    int width = op->width;
    for (int row = index * ROWS_PER_TASK; row < MIN(j->rows, (index + 1) * ROWS_PER_TASK); row++) {
        const float *x = row_of(j->step, op->source, op->source_width, row);
        const float *other = row_of(j->step, op->other, op->other_width, row);
        float *to = row_of(j->step, op->target, width, row);
        if (op->kind == TAKE_COLUMNS) {
            memcpy(to, x + op->column, width * sizeof(float));
        } else if (op->kind == JOIN) {
            memcpy(to, x, op->source_width * sizeof(float));
            memcpy(to + op->source_width, other, op->other_width * sizeof(float));
        } else if (op->kind == CLAMP) {
            for (int i = 0; i < width; i += LANES) {
                vf y = load(x + i), low = splat(op->low), high = splat(op->high);
                WRITE(to + i, activate(choose(y < low, low, choose(y > high, high, y)), op->activation));
            }
        } else if (op->kind == MULTIPLY) {
            for (int i = 0; i < width; i += LANES)
                WRITE(to + i, load(x + i) * (op->other_width == 1 ? splat(*other) : load(other + i)));
        } else {
            Moments m = moments(x, width, &op->norm);
            for (int i = 0; i < width; i += LANES) {
                vf y = normalized(x, i, width, &op->norm, m);
                WRITE(to + i, (op->residual ? load(to + i) + y : y) * op->scale);
            }
        }
    }
}

static bool row_operation(Context *context, const Op *op) {
    const Step *step = context->step;
    RowJob job = {step, op, op->outputs_only ? step->output_count : step->rows};
    parallel(context->pool, CEIL_DIV(job.rows, ROWS_PER_TASK), row_task, &job);
    return true;
}
