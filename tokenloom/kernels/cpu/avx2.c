// AVX2 with FMA: any x86-64 server since 2013. avx2_vnni.c compiles this again for CPUs with an int8 dot product.
#ifdef __x86_64__
#include <immintrin.h>

#ifndef ISA
#define TARGET "avx2,f16c,fma"
#define ISA avx2
#endif
#define ISA_NAME "avx2"
#define LANES 8
#define VECTORS 2
#define INT16_DOT 1
#include "vector.h"

INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf at_least(vf x, vf low) { return _mm256_max_ps(low, x); }
INLINE float lane_sum(vf x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    return (half[0] + half[2]) + (half[1] + half[3]);
}
INLINE float lane_max(vf x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    return MAX(MAX(half[0], half[2]), MAX(half[1], half[3]));
}
INLINE vf in_order(vf x) { return (vf)_mm256_permute4x64_pd((__m256d)x, _MM_SHUFFLE(3, 1, 2, 0)); }
INLINE vf even_lanes(vf a, vf b) { return in_order(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0))); }
INLINE vf odd_lanes(vf a, vf b) { return in_order(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1))); }
INLINE bool any_at_least(vf x, vf low) { return _mm256_movemask_ps((vf)(x >= low)); }
INLINE vf from_f16(vh x) { return _mm256_cvtph_ps((__m128i)x); }
// A broadcast is free with the load, which leaves one instruction to widen with.
INLINE vf from_bf16(vh x) {
    vu bytes = 0x01008080 + 0x02020000 * (vu){0, 1, 2, 3, 4, 5, 6, 7};
    return (vf)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), (__m256i)bytes);
}
INLINE vh to_f16(vf x) { return (vh)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vh to_bf16(vf x) { return round_to_bf16(x); }
#if INT8_OFFSET
INLINE vi dot_int8(vi sum, vi a, vi weights) {
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)a);
}
INLINE vi dot_int16(vi sum, vi a, vi b) { return (vi)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b); }
#else
INLINE vi dot_int16(vi sum, vi a, vi b) { return sum + (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
// Moving the signs to one side makes the other unsigned, and small enough that pairs cannot saturate.
INLINE vi dot_int8(vi sum, vi a, vi weights) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)a), _mm256_sign_epi8((__m256i)weights, (__m256i)a));
    return sum + (vi)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
// Codes of up to six bits are summed in the two halves of each lane.
#define NARROW_SUMS
INLINE vi dot_codes(vi sum, vi a, vi codes) {
    return (vi)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)codes, (__m256i)a));
}
INLINE vi add_halves(vi sum, vi factors) { return (vi)_mm256_madd_epi16((__m256i)sum, (__m256i)factors); }
#endif
INLINE vi level_table(const uint8_t *levels) { return (vi)_mm256_broadcastsi128_si256(READ(__m128i, levels)); }
INLINE vi look_up(vi table, vi codes) { return (vi)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }
INLINE vi from_int8(const int8_t *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)); }
INLINE vh from_int8_to_int16(const int8_t *from) { return (vh)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)from)); }
INLINE vb low_bytes(vi x) {
    vi bytes = (vi)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    return (vb)_mm256_permutevar8x32_epi32((__m256i)bytes, _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0))[0];
}

#include "operations.h"
#endif
