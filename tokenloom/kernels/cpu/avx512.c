// AVX-512 with its bfloat16 and int8 dot products: Zen 4, Sapphire Rapids and later.
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,f16c,fma"
#define ISA avx512
#define ISA_NAME "avx512"
#define LANES 16
#define VECTORS 4
#define BF16_DEPTH 2
#define INT8_OFFSET 128  // the instruction wants one side unsigned
#include "vector.h"

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf at_least(vf x, vf low) { return _mm512_max_ps(low, x); }
INLINE float lane_sum(vf x) { return _mm512_reduce_add_ps(x); }
INLINE float lane_max(vf x) { return _mm512_reduce_max_ps(x); }
INLINE bool any_at_least(vf x, vf low) { return _mm512_cmp_ps_mask(x, low, _CMP_GE_OQ); }
INLINE vf from_f16(vh x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE vf from_bf16(vh x) { return (vf)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)x), 16); }
INLINE vh to_f16(vf x) { return (vh)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vh to_bf16(vf x) { return (vh)_mm512_cvtneps_pbh(x); }
INLINE vf dot_bf16(vf sum, vf a, vf b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE vi dot_int8(vi sum, vi a, vi weights) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)a);
}

#include "operations.h"
#endif
