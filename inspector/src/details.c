/* SPDX-License-Identifier: MIT */
/* What an incident says about a process beyond what a verdict needs. */
#include "process.h"

static void read_command_line(struct xf_walk *w, uint64_t mm, struct xf_details *details)
{
    const struct xf_memory *memory = &w->guest->memory;
    struct xf_paging paging = w->guest->profile->paging;
    uint64_t start = xf_get64(w, mm, XF_MM_ARG_START);
    uint64_t size = xf_get64(w, mm, XF_MM_ARG_END) - start;
    struct xf_mapping root;

    if (!xf_translate(memory, &paging, xf_get64(w, mm, XF_MM_PGD), &root) || w->status != XF_OK)
        return;
    paging.root = root.phys;
    if (size > sizeof(details->command_line))
        size = sizeof(details->command_line);
    for (uint32_t done = 0, part; done < size; done += part) {
        part = xf_part_in_page(start + done, size - done);
        /* A process can point its arguments anywhere, and the kernel's half is not its to show. */
        if ((int64_t)(start + done) < 0 ||
            !xf_read_virtual(memory, &paging, start + done, details->command_line + done, part))
            return;
        details->command_line_size = done + part;
    }
}

enum xf_status xf_process_details(const struct xf_guest *guest, const struct xf_task *wanted,
                                  bool with_command_line, struct xf_details *details)
{
    struct xf_walk w;
    struct xf_list processes;
    uint64_t process, mm;

    xf_walk_begin(&w, guest);
    details->command_line_size = 0;
    processes = xf_processes(&w, XF_BACKWARDS);
    process = xf_next(&w, &processes);
    details->youngest_start_ns = xf_get64(&w, process, XF_TASK_START);
    while (process && (xf_pid(&w, process) != wanted->pid ||
                       xf_get64(&w, process, XF_TASK_START) != wanted->start_ns))
        process = xf_next(&w, &processes);
    if (!process)
        return w.status == XF_OK ? XF_NO_SUCH_PROCESS : w.status;

    mm = xf_get64(&w, xf_youngest_thread(&w, process), XF_TASK_MM);
    if (mm && with_command_line)
        read_command_line(&w, mm, details);
    if (xf_pid(&w, process) != wanted->pid)
        xf_tear(&w);
    return w.status;
}
