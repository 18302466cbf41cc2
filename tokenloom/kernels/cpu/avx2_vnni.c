// AVX2 with an int8 dot product: Alder Lake and later.
// Integer sums are exact, so this gives the bits of avx2.c and goes by its name.
#if __has_include(<avxvnniintrin.h>)  // from GCC 11 and clang 12
#define TARGET "avx2,avxvnni,f16c,fma"
#define ISA avx2_vnni
#define INT8_OFFSET 128  // the instruction wants one side unsigned
#include "avx2.c"
#endif
