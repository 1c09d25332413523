/* as UID COMMAND...: becomes the command, under that user. */
#include "net.h"

int main(int argc, char **argv)
{
    if (argc < 3)
        errx(2, "usage: as UID COMMAND...");
    MUST(setgid(atoi(argv[1])));
    MUST(setuid(atoi(argv[1])));
    return MUST(execvp(argv[2], argv + 2));
}
