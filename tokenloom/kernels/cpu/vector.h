// Vectors of LANES values. An instruction set's file includes this, defines its primitives, and includes operations.h.
#include "kernels.h"

// Only the functions between here and the end of operations.h use the set, so the library loads on any CPU.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define USE_TARGET(name) PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#else
#define USE_TARGET(name) PRAGMA(GCC target(name))
#endif
#ifdef TARGET
USE_TARGET(TARGET)
#endif

#ifndef BF16_DEPTH
#define BF16_DEPTH 1  // how many inputs one lane multiplies at once
#endif
#ifndef INT16_DOT
#define INT16_DOT 0  // a lane multiplies two int16 inputs at once, which is faster than two in float32
#endif
#ifndef PREFETCH_LOCALITY
#define PREFETCH_LOCALITY 2  // quantized weights are fetched ahead into the second cache; with 3, into the first
#endif
#ifndef SPARE_PORTS
#define SPARE_PORTS 0  // shifts and masks run beside the multipliers, and take no turns from them
#endif
#ifndef PAIRED_ROWS
#define PAIRED_ROWS 0  // one instruction multiplies two int8 rows by two columns
#endif
#ifndef INT8_OFFSET
#define INT8_OFFSET 0  // added to every int8 weight
#endif

#define QUOTED(text) #text
#define NAME_OF(symbol) QUOTED(symbol)
#define BUILD_NAME NAME_OF(ISA)

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED PRAGMA(GCC unroll 8)

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));
typedef int8_t vb __attribute__((vector_size(LANES)));

// Read or write a value of any type at any alignment.
#define READ(type, from) ({ type value_; memcpy(&value_, from, sizeof value_); value_; })
#define WRITE(to, value) ({ __auto_type value_ = (value); memcpy(to, &value_, sizeof value_); })

// Stops the compiler from regrouping a chain of integer sums into more values than there are registers.
#ifdef __x86_64__
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#else
#define KEEP_IN_REGISTER(x) __asm__("" : "+w"(x))
#endif
// Makes the compiler forget what it knows about a pointer.
#define OPAQUE(pointer) ({ __asm__("" : "+r"(pointer)); })

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf load(const float *from) { return READ(vf, from); }
INLINE vf choose(vi where, vf yes, vf no) { return (vf)(((vi)yes & where) | ((vi)no & ~where)); }
INLINE vf magnitude(vf x) { return (vf)((vi)x & 0x7fffffff); }

// The first `count` values, then `fill`.
INLINE vf load_some(const float *from, int count, float fill) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    vf x = splat(fill);
    for (int i = 0; i < count; i++) x[i] = from[i];
    return x;
}

INLINE vh round_to_bf16(vf x) {
    vu bits = (vu)x;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, vh);
}
