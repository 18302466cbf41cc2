// AVX-512 with its bfloat16 and int8 dot products: Zen 4, Sapphire Rapids and later.
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,f16c,fma"
#define ISA avx512
#define ISA_NAME "avx512"
#define BF16_DEPTH 2
#define PREFETCH_LOCALITY 3  // this and the next were measured on Zen 5
#define SPARE_PORTS 1
#define INT8_OFFSET 128  // the instruction wants one side unsigned
#include "avx512f.c"
