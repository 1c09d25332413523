/* SPDX-License-Identifier: MIT */
/* Survives a file that is cut short: the fault's handler maps zeroes in its place. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "ring.h"

#define MAX_GUARDED 256

/* The handler reads these alone, as a ring may be freed at any time. */
static struct {
    _Atomic uintptr_t start;
    _Atomic size_t size;
} guarded[MAX_GUARDED];

static struct sigaction former;

static void on_fault(int signal, siginfo_t *fault, void *context)
{
    for (int at = 0; fault->si_code > 0 && at < MAX_GUARDED; at++) {
        uintptr_t start = guarded[at].start;
        size_t size = guarded[at].size;
        if ((uintptr_t)fault->si_addr - start < size && start == guarded[at].start &&
            mmap((void *)start, size, PROT_READ | PROT_WRITE,
                 MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED)
            return;
    }
    if (former.sa_flags & SA_SIGINFO) {
        former.sa_sigaction(signal, fault, context);
    } else {
        sigaction(signal, &former, NULL);
        raise(signal);
    }
}

static void install(void)
{
    sigaction(SIGBUS,
              &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK},
              &former);
}

int xf_ring_guard(struct xf_ring *ring)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    for (int at = 0; at < MAX_GUARDED; at++) {
        uintptr_t none = 0;
        if (atomic_compare_exchange_strong(&guarded[at].start, &none, (uintptr_t)ring->header)) {
            guarded[at].size = ring->size;
            return 0;
        }
    }
    return -EMFILE;
}

void xf_ring_unguard(struct xf_ring *ring)
{
    for (int at = 0; at < MAX_GUARDED; at++) {
        if (guarded[at].start == (uintptr_t)ring->header) {
            guarded[at].size = 0;
            guarded[at].start = 0;
        }
    }
}
