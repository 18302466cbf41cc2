// NEON: any 64-bit Arm. neon_dot.c and neon_i8mm.c compile this again for those with int8 products.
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
INLINE vf even_lanes(vf a, vf b) { return vuzp1q_f32(a, b); }
INLINE vf odd_lanes(vf a, vf b) { return vuzp2q_f32(a, b); }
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
#if PAIRED_ROWS
// Two rows of eight bytes times two columns of eight, added to [2 rows][2 columns] sums.
INLINE vi dot_pairs(vi sum, vi rows, vi columns) {
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(columns));
    return sum;
}
INLINE vi eight_of_each(const int8_t *a, const int8_t *b) { return (vi)vcombine_s8(vld1_s8(a), vld1_s8(b)); }
// From two steps of four columns to two pairs of columns with both steps.
INLINE void pair_columns(vi *a, vi *b) {
    vi low = vzip1q_s32(*a, *b);
    *b = vzip2q_s32(*a, *b), *a = low;
}
// Between two rows of four sums and two [2 rows][2 columns], either way.
INLINE void trade_halves(vi *a, vi *b) {
    vi low = (vi)vzip1q_s64((int64x2_t)*a, (int64x2_t)*b);
    *b = (vi)vzip2q_s64((int64x2_t)*a, (int64x2_t)*b), *a = low;
}
#endif
INLINE vi level_table(const uint8_t *levels) { return (vi)vld1q_u8(levels); }
INLINE vi look_up(vi table, vi codes) { return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
INLINE vh from_int8_to_int16(const int8_t *from) {
    return (vh)vget_low_s16(vmovl_s8(vcreate_s8(READ(uint32_t, from))));
}
INLINE vi from_int8(const int8_t *from) { return vmovl_s16((int16x4_t)from_int8_to_int16(from)); }
INLINE vb low_bytes(vi x) { return __builtin_convertvector(x, vb); }

#include "operations.h"
#endif
