// Linux's calls for placing memory, which the C library does not wrap.
#define _GNU_SOURCE
#include <errno.h>

#include "kernels.h"

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

enum { DEFAULT_POLICY = 0, INTERLEAVE = 3, MOST_NODES = 1024, WORD = 8 * sizeof(long) };

// Have untouched pages take turns among these nodes, less any that the cpuset forbids. Returns 0 or an errno.
EXPORT int tl_interleave(void *memory, size_t size, const int *nodes, int count) {
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0L, NULL, 0L)) return errno;
    if (policy != DEFAULT_POLICY) return 0;  // whoever started the process has chosen, as with numactl
    unsigned long mask[MOST_NODES / WORD] = {0};
    for (int i = 0; i < count; i++)
        if (nodes[i] < MOST_NODES) mask[nodes[i] / WORD] |= 1UL << nodes[i] % WORD;
    return syscall(SYS_mbind, memory, size, (long)INTERLEAVE, mask, MOST_NODES + 1L, 0L) ? errno : 0;
}
#else
EXPORT int tl_interleave(void *memory, size_t size, const int *nodes, int count) { return ENOSYS; }
#endif
