// The two things that bound inference, each done as fast as this machine can. Built with -march=native.
#include <stddef.h>
#include <stdint.h>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define WIDTH 64
#elif defined(__AVX__)
#define WIDTH 32
#else
#define WIDTH 16
#endif
typedef float floats __attribute__((vector_size(WIDTH)));
typedef int32_t integers __attribute__((vector_size(WIDTH)));

volatile float sink;

// Reads the memory as `streams` runs side by side, since some CPUs fetch faster that way. Returns the bytes read.
double read_memory(const integers *memory, size_t bytes, int streams) {
    size_t length = bytes / WIDTH / streams / 4 * 4;
    integers sum = {0};
    for (size_t i = 0; i < length; i += 4)
        for (const integers *at = memory + i; at < memory + streams * length; at += length) {
            for (int line = 0; line < 4 * WIDTH; line += 64) __builtin_prefetch((char *)at + 4096 + line, 0, 2);
            sum ^= at[0] ^ at[1] ^ at[2] ^ at[3];
        }
    for (int lane = 0; lane < WIDTH / 4; lane++) sink += sum[lane];
    return (double)length * streams * WIDTH;
}

// Multiplies and adds in registers, in bfloat16 where the CPU can. Returns the operations done.
double multiply(long rounds) {
    floats sums[14], x = sink * 0 + 1 + (floats){0};
    for (int i = 0; i < 14; i++) sums[i] = x * (float)i;
    for (long round = 0; round < rounds; round++)
#pragma GCC unroll 14
        for (int i = 0; i < 14; i++)
#ifdef __AVX512BF16__
            sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)x, (__m512bh)x);
    double operations = WIDTH;
#else
            sums[i] = sums[i] * x + x;
    double operations = WIDTH / 2;
#endif
    for (int i = 0; i < 14; i++) sink += sums[i][0];
    return operations * 14 * rounds;
}
