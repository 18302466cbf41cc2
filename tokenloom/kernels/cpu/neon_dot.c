// NEON with an int8 dot product: Graviton 2, Apple's M1, the Raspberry Pi 5 and later.
#ifdef __clang__
#define TARGET "dotprod"
#else
#define TARGET "arch=armv8.2-a+dotprod"
#endif
#define ISA neon_dot
#define DOT_PRODUCT
#include "neon.c"
