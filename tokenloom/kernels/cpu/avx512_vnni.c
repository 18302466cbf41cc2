// AVX-512 with an int8 dot product but none for bfloat16: Cascade Lake and Ice Lake.
// Integer sums are exact, so this gives the bits of avx512f.c and goes by its name.
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,f16c,fma"
#define ISA avx512_vnni
#define ISA_NAME "avx512f"
#define INT8_OFFSET 128  // the instruction wants one side unsigned
#include "avx512f.c"
