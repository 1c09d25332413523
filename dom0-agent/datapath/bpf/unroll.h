/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
#pragma once

#include <stdbool.h>
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

/* Every loop is unrolled. Older verifiers, such as 6.1's, refuse one that the compiler happens to
 * close with a fall-through, and where that happens changes with the compiler.
 *
 * To add up the stack, the verifier walks every chain of calls. So long loops of calls must not
 * nest, or loading takes seconds. */
#define REPEAT(i, times) _Pragma("clang loop unroll(full)") for (__u32 i = 0; i < (times); i++)

/* For a count that is not constant. The compiler would not unroll a loop if it could tell the sum
 * of its two conditions. */
#define REPEAT_UP_TO(i, count, most)                                                               \
    REPEAT (i, most)                                                                               \
        if (is_past(i, count))                                                                     \
            break;                                                                                 \
        else

static __always_inline bool is_past(__u64 i, __u64 count)
{
    barrier_var(count);
    return i >= count;
}
