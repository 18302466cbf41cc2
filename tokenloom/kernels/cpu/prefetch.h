// Asking for memory before it is needed.
//
// A core reads several streams side by side faster than one, by a quarter on Zen 3. So where a task has several panels,
// it takes them in turns, and meanwhile asks for what follows in all of them, a line from each.

enum { STREAMS = GROUP > VECTORS * LANES ? 2 : 1 };

typedef struct {
    const char *first;
    size_t stride;  // from one stream to the next
} Streams;

INLINE void prefetch_bytes(const char *ahead, int count) {
    PRAGMA(GCC unroll 16) for (int line = 0; line < count; line += 64) __builtin_prefetch(ahead + line, 0, PREFETCH_LOCALITY);
}

// Pieces of `size` bytes are dealt out to the streams in turn.
INLINE void prefetch_pieces(Streams ahead, int first, int end, int size) {
    PRAGMA(GCC unroll 32) for (int i = first; i < end; i++)
        prefetch_bytes(ahead.first + i % STREAMS * ahead.stride + i / STREAMS * size, size);
}

// So many bytes that lie together, as streams.
INLINE Streams streams_of(const void *start, size_t bytes) { return (Streams){start, bytes / STREAMS}; }

// Once so many bytes have been asked for, in all streams together.
INLINE Streams after(Streams ahead, size_t bytes) { return (Streams){ahead.first + bytes / STREAMS, ahead.stride}; }
