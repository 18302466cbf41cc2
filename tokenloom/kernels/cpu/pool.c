// Threads that share out numbered tasks.
//
// Each thread starts on its own run of tasks, so that it reads memory in order, and then takes what others have left.
// A job ends when its tasks are done, not when all threads have arrived: a thread that has lost its core to the web
// server holds up nothing but the task it is in.
//
// A job of a decode lasts microseconds, so nothing on its path may grow with the threads. The caller announces it in one
// word, from which any thread can work out each run. A thread counts its finished tasks in a cache line of its own, and
// only then looks at other runs: the nearest first, slowly, and no longer than the job lasts.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "kernels.h"

enum { LINGER_NS = 200000, PATIENCE_NS = 200000, SPINS_A_YIELD = 256, SPINS_A_LOOK = 8, LONGEST_RUN = UINT16_MAX };

typedef struct {
    uint32_t job, tasks;
} Announcement;

// How many tasks have been taken from each end of a run. If `job` is an earlier one, none has.
typedef struct {
    uint32_t job;
    uint16_t front, back;
} Claims;

typedef struct {
    _Alignas(128) _Atomic Claims claims;
    _Alignas(128) atomic_uint finished;  // by this lane's thread, in all jobs
    pthread_t thread;
    Pool *pool;
} Lane;

struct Pool {
    _Alignas(128) _Atomic Announcement announcement;
    Task *task;
    void *job;
    int first_task, threads;
    atomic_bool held, stopping, waiting;
    _Alignas(128) unsigned announced;  // tasks, in all jobs
    Timeline *timeline;
    pthread_mutex_t lock;
    pthread_cond_t wake, progress;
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

static int run_start(int64_t tasks, int lane, int lanes) { return CEIL_DIV(tasks * lane, lanes); }

static bool is_current(Pool *pool, Announcement announcement) {
    return atomic_load(&pool->announcement).job == announcement.job;
}

static bool all_finished(Pool *pool) {
    unsigned finished = 0;
    for (int i = 0; i < pool->threads; i++) finished += pool->lanes[i].finished;
    return finished == pool->announced;
}

// Do what is left of a lane's run. A thief takes from the end, which leaves the owner's stream whole.
static void drain(Pool *pool, Announcement current, int lane, int thread) {
    int start = run_start(current.tasks, lane, pool->threads), end = run_start(current.tasks, lane + 1, pool->threads);
    _Atomic Claims *shared = &pool->lanes[lane].claims;
    int done = 0;
    while (start < end) {
        Claims seen = *shared, claims = seen.job == current.job ? seen : (Claims){current.job};
        if (start + claims.front + claims.back == end || !is_current(pool, current)) break;
        int index = lane == thread ? start + claims.front++ : end - ++claims.back;
        if (!atomic_compare_exchange_weak(shared, &seen, claims)) continue;
        // A job cannot end while a claimed task is unfinished, so the pool's task and job are the right ones.
        pool->task(pool->job, pool->first_task + index, thread);
        done++;
    }
    if (!done) return;
    pool->lanes[thread].finished += done;
    if (pool->waiting) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_signal(&pool->progress);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void work(Pool *pool, Announcement current, int thread) {
    drain(pool, current, thread, thread);
    for (int i = 1, lanes = pool->threads; i < lanes && (thread ? is_current(pool, current) : !all_finished(pool)); i++) {
        drain(pool, current, (thread + (i % 2 ? (i + 1) / 2 : lanes - i / 2)) % lanes, thread);
        for (int spins = 0; i + 1 < lanes && spins < SPINS_A_LOOK; spins++) relax();
    }
}

static void *help(void *argument) {
    Lane *lane = argument;
    Pool *pool = lane->pool;
    Announcement seen = {0};
    int64_t last_held = now();
    for (unsigned spins = 1; !pool->stopping; spins++) {
        if (!is_current(pool, seen)) {
            work(pool, seen = pool->announcement, lane - pool->lanes);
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

static void share_out(Pool *pool, int tasks) {
    Announcement next = {atomic_load(&pool->announcement).job + 1, tasks};
    pool->announced += tasks;
    pool->announcement = next;
    work(pool, next, 0);
    if (all_finished(pool)) return;
    for (int64_t deadline = now() + PATIENCE_NS; now() < deadline; relax())
        if (all_finished(pool)) return;
    // The thread with the last task has probably lost its core. Sleeping offers it this one.
    pthread_mutex_lock(&pool->lock);
    for (pool->waiting = true; !all_finished(pool);) pthread_cond_wait(&pool->progress, &pool->lock);
    pool->waiting = false;
    pthread_mutex_unlock(&pool->lock);
}

// The last run goes first, so that none finds its memory fetched by the one before it.
static void time_tasks(Timeline *timeline, int count, Task *task, void *job) {
    for (int lanes = timeline->threads, lane = lanes - 1; lane >= 0; lane--)
        for (int index = run_start(count, lane, lanes); index < run_start(count, lane + 1, lanes); index++) {
            int64_t start = now();
            task(job, index, 0);
            if (timeline->count < timeline->capacity)
                timeline->tasks[timeline->count] = (TimedTask){timeline->operation, timeline->jobs, lane, start, now()};
            timeline->count++;
        }
    timeline->jobs++;
}

void parallel(Pool *pool, int count, Task *task, void *job) {
    if (pool->timeline) {
        time_tasks(pool->timeline, count, task, job);
    } else if (count <= 1 || pool->threads == 1) {
        for (int index = 0; index < count; index++) task(job, index, 0);
    } else {
        pool->task = task, pool->job = job;
        for (int first = 0, most = LONGEST_RUN * pool->threads; first < count; first += most)
            pool->first_task = first, share_out(pool, MIN(most, count - first));
    }
}

int pool_threads(const Pool *pool) { return pool->threads; }

void pool_time(Pool *pool, Timeline *timeline) { pool->timeline = timeline; }

void pool_hold(Pool *pool, bool held) {
    pthread_mutex_lock(&pool->lock);
    pool->held = held;
    pthread_mutex_unlock(&pool->lock);
    if (held) pthread_cond_broadcast(&pool->wake);
}

bool pool_pin(Pool *pool, int thread, const int *cpus, int count) {
#ifdef __linux__
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int i = 0; i < count; i++) CPU_SET(cpus[i], &set);
    return thread > 0 && thread < pool->threads && !pthread_setaffinity_np(pool->lanes[thread].thread, sizeof set, &set);
#else
    return false;
#endif
}

Pool *pool_start(int threads) {
    size_t size = sizeof(Pool) + threads * sizeof(Lane);
    Pool *pool = aligned_alloc(_Alignof(Pool), size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_cond_init(&pool->progress, NULL);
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
