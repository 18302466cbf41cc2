// One draw from each row of logits. Nothing is sorted: each filter is a threshold, found by bisection.

enum { RUN = 256 };  // values summed in float32 before the sum moves to a double

typedef struct {
    const Sampling *sampling;
    float *scratch;  // [threads][3][padded size]
} SamplingJob;

// The largest value, or NaN if any is NaN or +inf.
static float row_max(const float *x, int size) {
    vf most[2] = {splat(-INFINITY), splat(-INFINITY)};
    vi faults = {0};
    for (int i = 0; i < size; i += 2 * LANES)
        UNROLLED for (int k = 0; k < 2; k++) {
            vf v = load_some(x + i + k * LANES, size - i - k * LANES, -INFINITY);
            most[k] = at_least(v, most[k]);
            faults |= ~(v < INFINITY);
        }
    return any_at_least(choose(faults, splat(1), splat(0)), splat(1)) ? NAN : lane_max(at_least(most[0], most[1]));
}

// The first index from `i` on whose value reaches `low`, or `size`.
INLINE int next_at_least(const float *x, int i, int size, float low) {
    while (i + LANES <= size && !any_at_least(load(x + i), splat(low))) i += LANES;
    while (i < size && !(x[i] >= low)) i++;
    return i;
}

// The weight of the values that reach `low`; without weights, their number.
INLINE double mass(const float *x, const float *weights, int size, float low) {
    double total = 0;
    for (int start = 0; start < size; start += RUN) {
        vf sum = {0};
        for (int i = start; i < MIN(size, start + RUN); i += LANES)
            sum += choose(load_some(x + i, size - i, NAN) >= low, weights ? load(weights + i) : splat(1), splat(0));
        total += lane_sum(sum);
    }
    return total;
}

// Floats map to integers of the same order, and back, by this one function.
INLINE int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// The highest threshold, up to `top`, that keeps at least `wanted` mass.
static float threshold(const float *x, const float *weights, int size, float top, double wanted) {
    int64_t low = ordered(READ(int32_t, &(float){-INFINITY})), high = ordered(READ(int32_t, &top));
    while (low < high) {
        int64_t middle = (low + high + 1) >> 1;
        if (mass(x, weights, size, READ(float, &(int32_t){ordered(middle)})) >= wanted) low = middle;
        else high = middle - 1;
    }
    return READ(float, &(int32_t){ordered(low)});
}

// A cheap threshold that keeps the best k and few others: the k-th largest of the maxima of several times k bins.
static float rough_threshold(const float *x, int size, float top, int k, float *maxima) {
    int bins = ROUND_UP(MIN(4 * (int64_t)k, size), LANES);
    for (int i = 0; i < bins; i++) maxima[i] = -INFINITY;
    for (int i = 0, bin = 0; i < size; i += LANES, bin = bin + LANES == bins ? 0 : bin + LANES)
        WRITE(maxima + bin, at_least(load_some(x + i, size - i, -INFINITY), load(maxima + bin)));
    return threshold(maxima, NULL, bins, top, k);
}

static int draw_token(const Draw *d, const float *x, int size, float top, float *kept, float *weights, int *ids) {
    float low = -INFINITY, temperature = d->temperature, min_p = d->min_p;
    if (d->top_k) {
        low = fmaxf(rough_threshold(x, size, top, (int)d->top_k, weights), -3.4e38f);
        int count = 0;
        for (int i = 0; (i = next_at_least(x, i, size, low)) < size; i++) ids[count] = i, kept[count++] = x[i];
        x = kept, size = count;
        low = threshold(x, NULL, size, top, d->top_k);
    }
    for (int i = 0; i < size; i += LANES)
        WRITE(weights + i, exponential((load_some(x + i, size - i, -INFINITY) - top) / temperature));
    if (d->top_p < 1) {
        float nucleus = threshold(x, weights, size, top, d->top_p * mass(x, weights, size, low));
        low = MAX(low, nucleus);
    }
    for (int i = 0; min_p && i < size; i += LANES)
        WRITE(weights + i, choose(load(weights + i) >= min_p, load(weights + i), splat(0)));

    double left = d->uniform * mass(x, weights, size, low);
    int chosen = -1;
    for (int start = 0; start < size && left >= 0; start += RUN) {
        int count = MIN(RUN, size - start);
        double run = mass(x + start, weights + start, count, low);
        if (left >= run) left -= run;
        else
            for (int i = start; i < start + count && left >= 0; i++)
                if (x[i] >= low && weights[i] > 0) left -= weights[chosen = i];
    }
    if (chosen < 0) chosen = next_at_least(x, 0, size, top);  // only rounding at the very end can lead here
    return d->top_k ? ids[chosen] : chosen;
}

// `counts` is scratch space. Only the entries of the history's tokens are touched, so its size costs nothing.
static void penalize(const Draw *d, const int *history, float *x, int *counts) {
    int length = d->length;
    float repetition = d->repetition_penalty;
    for (int i = 0; i < length; i++) counts[history[i]] = 0;
    for (int i = d->prompt_length; i < length; i++) counts[history[i]]++;
    for (int i = 0; i < length; i++) {
        int token = history[i], count = counts[token];
        if (count < 0) continue;  // it has had its penalty
        x[token] = x[token] < 0 ? x[token] * repetition : x[token] / repetition;
        if (count) x[token] += (float)(-d->presence_penalty - d->frequency_penalty * count);
        counts[token] = -1;
    }
}

static const float *edited(const Sampling *s, const Draw *d, const float *logits, float *x, int *counts) {
    if (!d->bias_count && !d->length && d->mask < 0) return logits;
    memcpy(x, logits, s->size * sizeof(float));
    for (int i = d->biases, end = i + d->bias_count; i < end; i++) x[s->bias_ids[i]] += s->bias_values[i];
    if (d->length) penalize(d, s->history + (size_t)d->history, x, counts);
    if (d->mask < 0) return x;
    const uint32_t *mask = s->masks + (size_t)d->mask * s->mask_words;
    vu bits = {0};
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1u << lane;
    for (int i = 0; i < s->size; i += LANES)
        WRITE(x + i, choose((bits & mask[i / 32] >> i % 32) != 0, load(x + i), splat(-INFINITY)));
    return x;
}

static void score(const Sampling *s, int row, const float *logits, int count, float *weights) {
    float top = row_max(logits, s->width);
    for (int i = 0; i < s->width; i += LANES)
        WRITE(weights + i, exponential(load_some(logits + i, s->width - i, -INFINITY) - top));
    float log_total = log(mass(logits, weights, s->width, -INFINITY));
    s->logprobs[row] = logits[s->tokens[row]] - top - log_total;
    if (top != top) s->tokens[row] = -1;
    if (!count || s->tokens[row] < 0) return;
    int *ids = s->top_ids[row];
    float low = rough_threshold(logits, s->size, top, count, weights);
    for (int i = 0, found = 0; (i = next_at_least(logits, i, s->size, low)) < s->size; i++) {
        if (found == count && logits[i] <= logits[ids[count - 1]]) continue;
        int at = found < count ? found++ : count - 1;
        for (; at && logits[ids[at - 1]] < logits[i]; at--) ids[at] = ids[at - 1];
        ids[at] = i;
    }
    for (int i = 0; i < count; i++) s->top_logprobs[row][i] = logits[ids[i]] - top - log_total;
}

static void sample_row(void *argument, int row, int thread) {
    const SamplingJob *job = argument;
    const Sampling *s = job->sampling;
    const Draw *d = &s->draws[row];
    size_t padded = ROUND_UP(s->width, GROUP);
    float *values = job->scratch + 3 * padded * thread, *weights = values + padded;
    int *integers = (int *)(weights + padded), *token = &s->tokens[row];
    const float *logits = s->logits + (size_t)row * s->stride, *x = edited(s, d, logits, values, integers);
    float top = row_max(x, s->size);
    if (!isfinite(top) || (x != logits && isnan(row_max(logits, s->size)))) *token = -1;
    else if (d->token >= 0) *token = d->token;
    else if (d->temperature == 0) *token = next_at_least(x, 0, s->size, top);
    else *token = draw_token(d, x, s->size, top, values, weights, integers);
    if (*token >= 0 && d->logprobs >= 0) score(s, row, logits, MIN((int)d->logprobs, s->size), weights);
}

static bool sample(Context *context, const Sampling *sampling) {
    size_t bytes = 3 * sizeof(float) * ROUND_UP(sampling->width, GROUP) * context->threads;
    SamplingJob job = {sampling, scratch(context, PARTIALS, bytes)};
    if (job.scratch) parallel(context->pool, sampling->rows, sample_row, &job);
    return job.scratch;
}
