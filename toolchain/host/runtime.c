/* Runs the programs of a launch as fibers on one or more threads. Compiled after prelude.h.

   A thread starts another program only when all that it holds are spinning, so programs that wait for each other make
   progress together, and a plain grid of any size needs one stack. A launch that does not wait long makes no system
   call, so fibers are kept for later launches, and switch with longjmp instead of swapcontext. */
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { DONE = 0, PENDING = -1, OUT_OF_MEMORY = -2, CANCELLED = -3 }; /* Positive: a failed assertion. */
enum { MAX_RESIDENT = 1024, MAX_SPARE = 256, MAX_THREADS = 256, STACK_SLACK = 256 << 10 };
enum { SLICE_NS = 20000000, YIELD_AFTER_NS = 20000, SLEEP_AFTER_NS = 3000000, SLEEP_US = 100 };

typedef struct launch launch;
typedef struct worker worker;

typedef struct fiber {
  program program; /* First, so that a kernel's pointer is also the fiber's. */
  jmp_buf context;
  worker *worker;
  struct fiber *next;
  char *mapping;
  size_t mapping_bytes;
  u64 idle_since;
  int finished;
} fiber;

struct worker {
  launch *launch;
  pthread_t thread;
  jmp_buf scheduler;
  fiber *fibers;
  int resident;
};

struct launch {
  kernel_function kernel;
  const u64 *arguments;
  size_t frame_bytes;
  i32 grid[3];
  _Atomic i64 next_program;
  _Atomic i32 outcome;
  int threads;
  worker workers[];
};

static pthread_mutex_t spare_lock = PTHREAD_MUTEX_INITIALIZER;
static fiber *spare;
static int spare_count;

static void lock_spare(void) { pthread_mutex_lock(&spare_lock); }
static void unlock_spare(void) { pthread_mutex_unlock(&spare_lock); }

/* Otherwise a child could inherit the lock from a thread that it does not have. */
static __attribute__((constructor)) void lock_around_forks(void) {
  pthread_atfork(lock_spare, unlock_spare, unlock_spare);
}

static __attribute__((noinline)) void switch_to(jmp_buf target, jmp_buf own) {
  if (!_setjmp(own)) _longjmp(target, 1);
}

static void yield(program *p, u64 polls) {
  fiber *f = (fiber *)p;
  if (polls == 0) f->idle_since = clock_ns();
  switch_to(f->worker->scheduler, f->context);
}

static i64 total_programs(const launch *l) { return (i64)l->grid[0] * l->grid[1] * l->grid[2]; }

static void run_programs(fiber *f, launch *l) {
  __atomic_thread_fence(__ATOMIC_RELEASE); /* As on a GPU, even a relaxed store comes after earlier launches. */
  for (i64 n; l->outcome == DONE && (n = l->next_program++) < total_programs(l);) {
    i32 x = l->grid[0], y = l->grid[1];
    f->program = (program){{n % x, n / x % y, n / x / y}, {x, y, l->grid[2]}, yield};
    i32 failed_assertion = l->kernel(&f->program, l->arguments);
    if (failed_assertion) l->outcome = failed_assertion;
  }
}

/* makecontext passes only ints, so the pointer comes in halves. */
static void serve_launches(u32 high, u32 low) {
  fiber *f = (fiber *)((u64)high << 32 | low);
  for (;;) {
    f->finished = 1;
    switch_to(f->worker->scheduler, f->context);
    run_programs(f, f->worker->launch);
  }
}

/* A fiber lives at the top of its own stack's mapping, above a guard page. */
static fiber *new_fiber(worker *w, size_t page, size_t bytes) {
  char *mapping = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (mapping == MAP_FAILED) return 0;
  mprotect(mapping, page, PROT_NONE);
  fiber *f = (fiber *)(mapping + bytes) - 1;
  *f = (fiber){.worker = w, .mapping = mapping, .mapping_bytes = bytes};
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = (stack_t){.ss_sp = mapping, .ss_size = (char *)f - mapping};
  makecontext(&start, (void (*)(void))serve_launches, 2, (u32)((u64)f >> 32), (u32)(u64)f);
  if (!_setjmp(w->scheduler)) setcontext(&start);
  return f;
}

static fiber *take_fiber(worker *w) {
  size_t page = getpagesize(), bytes = (w->launch->frame_bytes + STACK_SLACK + sizeof(fiber)) / page * page + 2 * page;
  lock_spare();
  fiber *f = spare;
  if (f) spare = f->next, spare_count--;
  unlock_spare();
  if (f && f->mapping_bytes >= bytes) return f;
  if (f) munmap(f->mapping, f->mapping_bytes);
  return new_fiber(w, page, bytes);
}

static void add_fiber(worker *w) {
  fiber *f = take_fiber(w);
  if (!f) {
    w->launch->outcome = OUT_OF_MEMORY;
    return;
  }
  f->worker = w;
  f->finished = 0;
  f->next = w->fibers;
  w->fibers = f;
  w->resident++;
}

static void retire(worker *w, fiber **link) {
  fiber *f = *link;
  *link = f->next;
  w->resident--;
  lock_spare();
  /* An unfinished one would go on with the program that was dropped. */
  int is_kept = f->finished && spare_count < MAX_SPARE;
  if (is_kept) f->next = spare, spare = f, spare_count++;
  unlock_spare();
  if (!is_kept) munmap(f->mapping, f->mapping_bytes);
}

/* Runs a worker's fibers round-robin. Returns 0 if `until` passed before they finished. */
static int schedule(worker *w, u64 until) {
  launch *l = w->launch;
  while (l->outcome == DONE) {
    if (l->next_program < total_programs(l) && w->resident < MAX_RESIDENT) add_fiber(w);
    u64 last_progress = 0;
    for (fiber **link = &w->fibers; *link;) {
      fiber *f = *link;
      switch_to(f->context, w->scheduler);
      if (f->finished) {
        retire(w, link);
        continue;
      }
      if (f->idle_since > last_progress) last_progress = f->idle_since;
      link = &f->next;
    }
    if (!w->fibers) return 1;
    u64 now = clock_ns();
    if (now > until) return 0;
    /* Ranks may outnumber cores, so give way soon, and stop burning a core for a peer that is really late. */
    if (now - last_progress > SLEEP_AFTER_NS) usleep(SLEEP_US);
    else if (now - last_progress > YIELD_AFTER_NS) sched_yield();
  }
  while (w->fibers) retire(w, &w->fibers);
  return 1;
}

static void *help(void *w) {
  schedule(w, UINT64_MAX);
  return 0;
}

/* Continues the launch in `handle`. It returns PENDING now and then, so that Python can take a Ctrl-C.
   Any other outcome ends the launch and clears the handle. */
i32 tr_resume(launch **handle) {
  launch *l = *handle;
  if (!schedule(&l->workers[0], clock_ns() + SLICE_NS)) return PENDING;
  for (; l->threads > 1; l->threads--) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    i64 ns = limit.tv_nsec + SLICE_NS;
    limit = (struct timespec){limit.tv_sec + ns / 1000000000, ns % 1000000000};
    if (pthread_timedjoin_np(l->workers[l->threads - 1].thread, 0, &limit)) return PENDING;
  }
  i32 outcome = l->outcome;
  free(l);
  *handle = 0;
  return outcome;
}

/* `words` holds the kernel, its frame size, the thread count, the grid, and then the kernel's arguments. */
i32 tr_start(launch **handle, const u64 *words) {
  int threads = words[2] < 1 ? 1 : words[2] > MAX_THREADS ? MAX_THREADS : words[2];
  launch *l = calloc(1, sizeof(launch) + threads * sizeof(worker));
  if (!l) return OUT_OF_MEMORY;
  *l = (launch){(kernel_function)words[0], words + 6, words[1], {words[3], words[4], words[5]}};
  for (int t = 0; t < threads; t++) l->workers[t].launch = l;
  /* If the system cannot start a thread, the others take its programs. */
  for (l->threads = 1; l->threads < threads; l->threads++)
    if (pthread_create(&l->workers[l->threads].thread, 0, help, &l->workers[l->threads])) break;
  *handle = l;
  return tr_resume(handle);
}

/* Drops every program at its next yield. */
void tr_cancel(launch **handle) {
  (*handle)->outcome = CANCELLED;
  while (tr_resume(handle) == PENDING) {}
}
