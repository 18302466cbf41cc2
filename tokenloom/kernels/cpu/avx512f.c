// AVX-512 as Skylake has it. avx512.c and avx512_vnni.c compile this again for CPUs with dot products.
#ifdef __x86_64__
#include <immintrin.h>

#ifndef ISA
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,f16c,fma"
#define ISA avx512f
#define ISA_NAME "avx512f"
#endif
#define LANES 16
#define VECTORS 4
#ifndef BF16_DEPTH
#define INT16_DOT 1
#endif
#include "vector.h"

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf at_least(vf x, vf low) { return _mm512_max_ps(low, x); }
INLINE float lane_sum(vf x) { return _mm512_reduce_add_ps(x); }
INLINE float lane_max(vf x) { return _mm512_reduce_max_ps(x); }
#define EVEN (2 * (vi){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
INLINE vf even_lanes(vf a, vf b) { return _mm512_permutex2var_ps(a, (__m512i)EVEN, b); }
INLINE vf odd_lanes(vf a, vf b) { return _mm512_permutex2var_ps(a, (__m512i)(EVEN + 1), b); }
INLINE bool any_at_least(vf x, vf low) { return _mm512_cmp_ps_mask(x, low, _CMP_GE_OQ); }
INLINE vf from_f16(vh x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE vh to_f16(vf x) { return (vh)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#if BF16_DEPTH == 2
INLINE vf from_bf16(vh x) { return (vf)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)x), 16); }
INLINE vh to_bf16(vf x) { return (vh)_mm512_cvtneps_pbh(x); }
INLINE vf dot_bf16(vf sum, vf a, vf b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
// Widening takes turns from the multipliers, so it is one shuffle. That leaves the middle quarters swapped.
INLINE vf from_bf16(vh x) {
    vu bytes = 0x01008080 + 0x02020000 * (vu){0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7};
    return (vf)_mm512_shuffle_epi8(_mm512_broadcast_i64x4((__m256i)x), (__m512i)bytes);
}
#define BF16_SWAP(x) (vf)_mm512_shuffle_f32x4(x, x, _MM_SHUFFLE(3, 1, 2, 0))
INLINE vh to_bf16(vf x) { return round_to_bf16(x); }
#endif
#if INT8_OFFSET
INLINE vi dot_int8(vi sum, vi a, vi weights) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)a);
}
INLINE vi dot_int16(vi sum, vi a, vi b) { return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
#else
INLINE vi dot_int16(vi sum, vi a, vi b) { return sum + (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
// As in avx2.c, with a mask in place of the sign instruction.
INLINE vi dot_int8(vi sum, vi a, vi weights) {
    __m512i x = (__m512i)a, w = (__m512i)weights;
    w = _mm512_mask_sub_epi8(w, _mm512_movepi8_mask(x), _mm512_setzero_si512(), w);
    return sum + (vi)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(x), w), _mm512_set1_epi16(1));
}
#define NARROW_SUMS
INLINE vi dot_codes(vi sum, vi a, vi codes) {
    return (vi)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)codes, (__m512i)a));
}
INLINE vi add_halves(vi sum, vi factors) { return (vi)_mm512_madd_epi16((__m512i)sum, (__m512i)factors); }
#endif
INLINE vi level_table(const uint8_t *levels) { return (vi)_mm512_broadcast_i32x4(READ(__m128i, levels)); }
INLINE vi look_up(vi table, vi codes) { return (vi)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes); }
INLINE vi from_int8(const int8_t *from) { return (vi)_mm512_cvtepi8_epi32(READ(__m128i, from)); }
INLINE vh from_int8_to_int16(const int8_t *from) { return (vh)_mm256_cvtepi8_epi16(READ(__m128i, from)); }
INLINE vb low_bytes(vi x) { return (vb)_mm512_cvtepi32_epi8((__m512i)x); }

#include "operations.h"
#endif
