// Functions of single values and of single rows. Each passes NaN on, so that a fault shows in the logits.

#define LOG2_E 1.4426950408889634f
#define ROUNDER 12582912.0f  // adding 1.5 * 2^23 leaves the nearest integer in a float's low bits

// 2^x for x up to 127. Exactly 1 at 0, and exactly 0 from -127 down. Degree 6 is good for float32, and 4 for bfloat16.
INLINE vf power_of_two(vf x, const int degree) {
    static const float taylor[] = {1, 0.69314718f, 0.24022651f, 0.055504109f, 9.6181291e-3f, 1.333356e-3f, 1.54035e-4f};
    x = at_least(x, splat(-127));
    vf shifted = x + (ROUNDER + 127), fraction = x - (shifted - (ROUNDER + 127)), sum = splat(taylor[degree]);
    UNROLLED for (int i = degree - 1; i >= 0; i--) sum = fused(sum, fraction, splat(taylor[i]));
    return sum * (vf)((vu)shifted << 23);
}

INLINE vf exponential(vf x) { return power_of_two(x * LOG2_E, 6); }
INLINE vf times_sigmoid(vf x, vf of) { return x / (1 + exponential(-at_least(of, splat(-80)))); }
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// The error function by Abramowitz and Stegun's 7.1.26, good to 1.5e-7.
INLINE vf gelu(vf x) {
    vf z = magnitude(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    vf series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    vf tail = 0.5f * series * exponential(-z * z);
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE vf hyperbolic_tangent(vf x) {
    vf falling = exponential(-2 * magnitude(x)), y = (1 - falling) / (1 + falling);
    return choose(x < 0, -y, y);
}

INLINE vf activate(vf x, int activation) {
    switch (activation) {
    case SILU: return times_sigmoid(x, x);
    case GELU: return gelu(x);
    case GELU_TANH: return times_sigmoid(x, 1.5957691216f * x * (1 + 0.044715f * x * x));
    case RELU: return at_least(x, splat(0));
    case RELU2: return at_least(x, splat(0)) * at_least(x, splat(0));
    case SIGMOID: return times_sigmoid(splat(1), x);
    case TANH: return hyperbolic_tangent(x);
    default: return x;
    }
}

INLINE vf activate_gated(vf gate, vf up, int activation) {
    if (activation != CLAMPED_SWIGLU) return activate(gate, activation) * up;
    const vf limit = splat(7);
    gate = -at_least(-gate, -limit), up = at_least(-at_least(-up, -limit), -limit);
    return times_sigmoid(gate, 1.702f * gate) * (up + 1);
}

// An activation is a long chain of dependent instructions. Only a bare loop lets the processor overlap several of them.
INLINE void activate_all_as(float *x, const float *ups, int count, const int activation) {
    for (int i = 0; !ups && i < count; i += LANES) WRITE(x + i, activate(load(x + i), activation));
    for (int i = 0; ups && i < count; i += LANES) WRITE(x + i, activate_gated(load(x + i), load(ups + i), activation));
}

// In place, over whole vectors. With `ups`, the values are gates.
static void activate_all(float *x, const float *ups, int count, int activation) {
#define CASE(name) if (activation == name) activate_all_as(x, ups, count, name);
    CASE(SILU) CASE(GELU) CASE(GELU_TANH) CASE(RELU) CASE(SIGMOID) CASE(TANH) CASE(CLAMPED_SWIGLU) CASE(RELU2)
#undef CASE
    if (activation == NONE && ups) activate_all_as(x, ups, count, NONE);
}

typedef struct {
    float mean, gain;
} Moments;

INLINE Moments moments(const float *x, int size, const Norm *norm) {
    if (!norm->weight) return (Moments){0, 1};
    vf sum = {0}, squares = {0};
    for (int i = 0; norm->centered && i < size; i += LANES) sum += load_some(x + i, size - i, 0);
    float mean = lane_sum(sum) / size;
    for (int i = 0; i < size; i += LANES) {
        vf offset = load_some(x + i, size - i, mean) - mean;
        squares = fused(offset, offset, squares);
    }
    return (Moments){mean, 1 / sqrtf(lane_sum(squares) / size + norm->eps)};
}

// The normalized values from `i` on, and zeros past the row's end.
INLINE vf normalized(const float *x, int i, int size, const Norm *norm, Moments moments) {
    vf y = load_some(x + i, size - i, 0);
    if (norm->weight) y = (y - moments.mean) * moments.gain * load_some(norm->weight + i, size - i, 0);
    return norm->bias ? y + load_some(norm->bias + i, size - i, 0) : y;
}
