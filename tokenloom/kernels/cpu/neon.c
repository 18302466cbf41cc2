// NEON: any 64-bit Arm. neon_dot.c compiles this again for those with an int8 dot product.
#ifdef __aarch64__
#include <arm_neon.h>

#ifndef ISA
#define ISA neon
#endif
#define ISA_NAME "neon"
#define LANES 4
#define VECTORS 4
#include "vector.h"

INLINE vf fused(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf at_least(vf x, vf low) { return vmaxq_f32(low, x); }
INLINE float lane_sum(vf x) { return vaddvq_f32(x); }
INLINE float lane_max(vf x) { return vmaxvq_f32(x); }
INLINE bool any_at_least(vf x, vf low) { return vmaxvq_u32(vcgeq_f32(x, low)); }
INLINE vf from_f16(vh x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE vf from_bf16(vh x) { return (vf)vshll_n_u16(x, 16); }
INLINE vh to_f16(vf x) { return (vh)vcvt_f16_f32(x); }
INLINE vh to_bf16(vf x) { return round_to_bf16(x); }
INLINE vi dot_int8(vi sum, vi a, vi weights) {
    int8x16_t x = (int8x16_t)a, w = (int8x16_t)weights;
#ifdef DOT_PRODUCT
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));  // older compilers hide the intrinsic
    return sum;
#else
    return sum + vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(w))), vpaddlq_s16(vmull_high_s8(x, w)));
#endif
}

#include "operations.h"
#endif
