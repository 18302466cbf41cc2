// Threads that share out numbered tasks.
//
// Each thread starts on its own run of tasks, so that it reads memory in order, and then takes what others have left.
// A job ends when its tasks are done, not when all threads have arrived: a thread that has lost its core to the web
// server holds up nothing but the task it is in.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "kernels.h"

enum { LINGER_NS = 200000, PATIENCE_NS = 200000, SPINS_A_YIELD = 256 };

typedef struct {
    _Alignas(128) _Atomic uint64_t run;  // the next task in the low half, the end in the high half
    pthread_t thread;
    Pool *pool;
} Lane;

struct Pool {
    _Alignas(128) atomic_uint generation;
    Task *task;
    void *job;
    int threads;
    atomic_bool held, stopping;
    _Alignas(128) atomic_int unfinished;
    atomic_bool waiting;
    _Alignas(128) pthread_mutex_t lock;
    pthread_cond_t wake, finished;
    Lane lanes[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// A job cannot end while a claimed task is unfinished, so after a claim the pool's task and job are the right ones.
static void work(Pool *pool, int thread) {
    int done = 0;
    for (int i = 0; i < pool->threads; i++) {
        _Atomic uint64_t *run = &pool->lanes[(thread + i) % pool->threads].run;
        for (uint64_t seen = *run; (uint32_t)seen < seen >> 32;) {
            // A thief takes from the end, which leaves the owner's stream whole.
            if (!atomic_compare_exchange_weak(run, &seen, i ? seen - (1ULL << 32) : seen + 1)) continue;
            pool->task(pool->job, i ? (seen >> 32) - 1 : (uint32_t)seen, thread);
            done++;
            seen = *run;
        }
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done && pool->waiting) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_signal(&pool->finished);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *help(void *argument) {
    Lane *lane = argument;
    Pool *pool = lane->pool;
    unsigned seen = 0;
    int64_t last_held = now();
    for (unsigned spins = 1; !pool->stopping; spins++) {
        if (pool->generation != seen) {
            seen = pool->generation;
            work(pool, lane - pool->lanes);
            spins = 0;
        } else if (spins % SPINS_A_YIELD) {
            relax();
        } else if (pool->held || now() - last_held < LINGER_NS) {
            if (pool->held) last_held = now();
            sched_yield();  // between tasks is the cheapest time to lose the core
        } else {
            pthread_mutex_lock(&pool->lock);
            while (!pool->held && !pool->stopping) pthread_cond_wait(&pool->wake, &pool->lock);
            pthread_mutex_unlock(&pool->lock);
        }
    }
    return NULL;
}

void parallel(Pool *pool, int count, Task *task, void *job) {
    if (count <= 1 || pool->threads == 1) {
        for (int index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (uint64_t i = 0, n = pool->threads; i < n; i++) {
        uint64_t run = CEIL_DIV(count * i, n) | CEIL_DIV(count * (i + 1), n) << 32;
        atomic_store_explicit(&pool->lanes[i].run, run, memory_order_release);
    }
    pool->generation++;
    work(pool, 0);
    for (int64_t deadline = now() + PATIENCE_NS; pool->unfinished && now() < deadline;) relax();
    if (!pool->unfinished) return;
    // The thread with the last task has probably lost its core. Sleeping offers it this one.
    pthread_mutex_lock(&pool->lock);
    for (pool->waiting = true; pool->unfinished;) pthread_cond_wait(&pool->finished, &pool->lock);
    pool->waiting = false;
    pthread_mutex_unlock(&pool->lock);
}

void pool_hold(Pool *pool, bool held) {
    pthread_mutex_lock(&pool->lock);
    pool->held = held;
    pthread_mutex_unlock(&pool->lock);
    if (held) pthread_cond_broadcast(&pool->wake);
}

Pool *pool_start(int threads) {
    size_t size = sizeof(Pool) + threads * sizeof(Lane);
    Pool *pool = aligned_alloc(_Alignof(Pool), size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_cond_init(&pool->finished, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 4 << 20);
    // If the system allows fewer threads, fewer do the work; the results are the same.
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Lane *lane = &pool->lanes[pool->threads];
        lane->pool = pool;
        if (pthread_create(&lane->thread, &attributes, help, lane)) break;
    }
    pthread_attr_destroy(&attributes);
    return pool;
}

void pool_stop(Pool *pool) {
    pool->stopping = true;
    pool_hold(pool, true);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->lanes[i].thread, NULL);
    free(pool);
}
