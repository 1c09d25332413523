/* blast FRAMES SIZE PER_SECOND BURST ROUNDS FD...: writes the file's frames, each of SIZE bytes, to
 * taps. In a round every tap gets one burst, in random order. PER_SECOND may be 0, for full speed.
 * Prints, for each tap and burst, the nanoseconds that a write took. The kernel does all its work
 * on a frame within that call. */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define FIRST_TAP 6

struct frames {
    const char *bytes;
    long size, count;
};

static long now_ns(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static double send_burst(int tap, const struct frames *frames, long first, long burst, long gap_ns)
{
    long start = now_ns(), spent = 0;

    for (long sent = 0; sent < burst; sent++) {
        const char *frame = frames->bytes + (first + sent) % frames->count * frames->size;
        long before = 0;

        while (gap_ns && (before = now_ns()) < start + sent * gap_ns)
            ;
        if (write(tap, frame, frames->size) != frames->size)
            err(1, "cannot write a frame");
        if (gap_ns)
            spent += now_ns() - before;
    }
    return (double)(gap_ns ? spent : now_ns() - start) / burst;
}

int main(int argc, char **argv)
{
    if (argc <= FIRST_TAP)
        errx(2, "usage: blast FRAMES SIZE PER_SECOND BURST ROUNDS FD...");
    int file = open(argv[1], O_RDONLY), taps = argc - FIRST_TAP, order[taps];
    long bytes = lseek(file, 0, SEEK_END), size = atol(argv[2]), rate = atol(argv[3]);
    long burst = atol(argv[4]), rounds = atol(argv[5]);
    struct frames frames = {mmap(NULL, bytes, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0), size,
                            bytes / size};
    double times[taps][rounds];

    if (frames.bytes == MAP_FAILED)
        err(1, "%s", argv[1]);
    srandom(now_ns());
    for (long round = 0; round < rounds; round++) {
        for (int tap = 0; tap < taps; tap++) {
            int place = random() % (tap + 1);

            order[tap] = place == tap ? tap : order[place];
            order[place] = tap;
        }
        for (int turn = 0; turn < taps; turn++)
            times[order[turn]][round] = send_burst(atoi(argv[FIRST_TAP + order[turn]]), &frames,
                                                   round * burst, burst, rate ? 1e9 / rate : 0);
    }
    for (int tap = 0; tap < taps; tap++)
        for (long round = 0; round < rounds; round++)
            printf("%s%.1f", round ? ", " : tap ? "], [" : "[[", times[tap][round]);
    puts("]]");
    return 0;
}
