// A mixture of experts. Each row makes `top_k` choices, and the choices of all rows are sorted by expert. The two
// projections then take each chosen expert's rows together, so that its weights are read once and the others' never.

enum { COMBINE_COLUMNS = 512 };  // in a task that adds up a row's results

typedef struct {
    const Step *step;
    const Op *op;
    int rows;
    // For each choice, [rows][top_k]:
    int *experts;
    float *weights;
    int *places;  // its row in `results`
    const float *results;
} Mixture;

// The first of the highest scores that are still open, which is then closed. There is one even among NaNs.
INLINE int take_best(const float *scores, bool *open, int count) {
    int best = 0;
    while (!open[best]) best++;
    for (int i = best + 1; i < count; i += LANES) {
        if (!any_at_least(load_some(scores + i, count - i, -INFINITY), splat(scores[best]))) continue;
        for (int k = i; k < MIN(count, i + LANES); k++)
            if (open[k] && scores[k] > scores[best]) best = k;
    }
    open[best] = false;
    return best;
}

static void open_best_groups(const Routing *routing, const float *scores, bool *open) {
    int size = routing->experts / routing->groups;
    float group_scores[routing->groups];
    bool open_groups[routing->groups];
    for (int g = 0; g < routing->groups; g++) {
        const float *members = scores + g * size;
        group_scores[g] = 0, open_groups[g] = true;
        for (int i = 0; i < MIN(2, size); i++) group_scores[g] += members[take_best(members, open + g * size, size)];
    }
    memset(open, false, routing->experts);
    for (int i = 0; i < routing->top_groups; i++)
        memset(open + take_best(group_scores, open_groups, routing->groups) * size, true, size);
}

static void route(const Routing *routing, const float *logits, int *experts, float *weights) {
    int count = routing->experts;
    float scores[ROUND_UP(count, LANES)], biased[count], top = logits[0], total = 0;
    for (int i = 1; i < count; i++) top = MAX(top, logits[i]);
    vf sum = {0};
    for (int i = 0; i < count; i += LANES) {
        vf x = load_some(logits + i, count - i, -INFINITY);
        x = routing->sigmoid ? activate(x, SIGMOID) : exponential(x - top);
        WRITE(scores + i, x), sum += x;
    }
    float divisor = routing->sigmoid ? 1 : lane_sum(sum);
    for (int i = 0; i < count; i++) scores[i] /= divisor, biased[i] = scores[i] + (routing->bias ? routing->bias[i] : 0);

    bool open[count];
    memset(open, true, count);
    if (routing->top_groups < routing->groups) open_best_groups(routing, biased, open);
    for (int k = 0; k < routing->top_k; k++) experts[k] = take_best(biased, open, count), total += scores[experts[k]];
    for (int k = 0; k < routing->top_k; k++) {
        weights[k] = routing->normalize ? scores[experts[k]] / (total + 1e-20f) : scores[experts[k]];
        if (routing->scales) weights[k] *= routing->scales[experts[k]];
    }
}

static void route_task(void *job, int row, int thread) {
    const Mixture *m = job;
    const Routing *routing = &m->op->routing;
    const float *logits = row_of(m->step, m->op->other, m->op->other_width, row);
    route(routing, logits, m->experts + row * routing->top_k, m->weights + row * routing->top_k);
}

static void combine_task(void *job, int index, int thread) {
    const Mixture *m = job;
    const Op *op = m->op;
    size_t stride = ROUND_UP(op->width, GROUP);
    int strips = CEIL_DIV(op->width, COMBINE_COLUMNS), row = index / strips, first = index % strips * COMBINE_COLUMNS;
    float *to = row_of(m->step, op->target, op->width, row);
    for (int i = first; i < MIN(op->width, first + COMBINE_COLUMNS); i += LANES) {
        vf sum = {0};
        for (int choice = row * op->routing.top_k; choice < (row + 1) * op->routing.top_k; choice++) {
            vf result = load_some(m->results + m->places[choice] * stride + i, op->width - i, 0);
            sum = fused(splat(m->weights[choice]), result, sum);
        }
        WRITE(to + i, op->residual ? load(to + i) + sum * op->scale : sum * op->scale);
    }
}

// One share for each expert that has rows. Returns how many there are.
static int share_rows(Matrix all, int experts, const int *starts, Share *shares) {
    int count = 0;
    for (int e = 0; e < experts; e++) {
        Matrix matrix = {all.parts + e * all.count, all.count, all.gated};
        if (starts[e + 1] > starts[e]) shares[count++] = (Share){matrix, starts[e], starts[e + 1] - starts[e]};
    }
    return count;
}

static bool experts(Context *context, const Op *op) {
    const Step *step = context->step;
    Mixture m = {step, op, op->outputs_only ? step->output_count : step->rows};
    int count = op->routing.experts, choices = m.rows * op->routing.top_k, inner = op->down.parts->inputs;
    size_t hidden_size = (size_t)choices * ROUND_UP(inner, GROUP), results_size = (size_t)choices * ROUND_UP(op->width, GROUP);
    float *hidden = scratch(context, PARTIALS, (hidden_size + results_size + 2 * choices) * sizeof(float));
    m.experts = scratch(context, WORK, 4 * choices * sizeof(int));
    if (!hidden || !m.experts) return false;
    float *results = hidden + hidden_size, *gains = op->routing.weighs_inputs ? results + results_size + choices : NULL;
    m.results = results, m.weights = results + results_size, m.places = m.experts + choices;
    int *sorted = m.places + choices, *adapters = sorted + choices, starts[count + 1];

    parallel(context->pool, m.rows, route_task, &m);
    sort_by_key(m.experts, choices, count, starts, sorted);
    for (int i = 0; i < choices; i++) {
        m.places[sorted[i]] = i;
        if (gains) gains[i] = m.weights[sorted[i]], m.weights[sorted[i]] = 1;
        adapters[i] = row_adapters(context, op)[sorted[i] / op->routing.top_k];
    }

    Share shares[count];
    Projection up = {.source = step->slots[op->source], .places = m.places, .uses = op->routing.top_k, .adapters = adapters,
                     .gains = gains, .norm = &op->norm, .activation = op->activation, .scale = 1, .target = hidden,
                     .width = inner, .shares = shares, .share_count = share_rows(op->matrix, count, starts, shares),
                     .rows = choices};
    if (!run_projections(context, &up, 1)) return false;
    Projection down = {.source = hidden, .adapters = adapters, .norm = &(Norm){0}, .scale = 1, .target = results,
                       .width = op->width, .shares = shares, .share_count = share_rows(op->down, count, starts, shares),
                       .rows = choices};
    if (!run_projections(context, &down, 1)) return false;
    parallel(context->pool, m.rows * CEIL_DIV(op->width, COMBINE_COLUMNS), combine_task, &m);
    return true;
}
