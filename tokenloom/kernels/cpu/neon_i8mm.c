// NEON with int8 matrix products: Graviton 3, Neoverse N2 and later. Integer sums are exact, so the bits are neon.c's.
#ifdef __clang__
#define TARGET "dotprod,i8mm"
#else
#define TARGET "arch=armv8.2-a+dotprod+i8mm"
#endif
#define ISA neon_i8mm
#define DOT_PRODUCT
#define PAIRED_ROWS 1
#include "neon.c"
