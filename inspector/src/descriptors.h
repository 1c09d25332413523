/* SPDX-License-Identifier: MIT */
/* Descriptor tables, and who holds a file. */
#ifndef XF_DESCRIPTORS_H
#define XF_DESCRIPTORS_H

#include "process.h"

/* Calls `visit` for each socket descriptor of a process, in any of its threads. */
void xf_each_socket_of(struct xf_walk *w, uint64_t process,
                       void (*visit)(struct xf_walk *w, uint64_t process, uint64_t file,
                                     uint64_t sock, void *context),
                       void *context);

/* The oldest process with a descriptor for `file`, but pid 1 only if there is no other; or 0. */
uint64_t xf_holder_of(struct xf_walk *w, uint64_t file);

/* Visits every process but `holder` that has the file too, and has run lately. */
void xf_each_other_holder(struct xf_walk *w, uint64_t file, uint64_t holder,
                          void (*visit)(struct xf_walk *w, uint64_t process, void *context),
                          void *context);

/* None, or fewer, once the file is being closed. */
int64_t xf_references(struct xf_walk *w, uint64_t file);

#endif
