/* console: the guest's pid 1. Runs each line of its input in a shell, prints "@done STATUS" after
 * it, and reaps orphans. A shell cannot do this, because an orphan's end interrupts its `read`.
 *
 * From the line "#hold" until "#drop" it has a socket that commands inherit, as systemd does. */
#include "net.h"

#include <errno.h>
#include <signal.h>
#include <sys/wait.h>

static volatile pid_t shell;

static void reap(int signal)
{
    int saved = errno, status;
    pid_t pid;

    (void)signal;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0)
        if (pid == shell)
            dprintf(1, "\n@done %d\n", status);
    errno = saved;
}

int main(void)
{
    char *line = NULL;
    size_t size = 0;
    sigset_t children, none;

    sigemptyset(&none);
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = reap, .sa_flags = SA_RESTART}, NULL);
    dprintf(1, "\n@ready\n");
    while (getline(&line, &size, stdin) > 0) {
        if (strcmp(line, "#hold\n") == 0) {
            int fd = MUST(socket(AF_INET, SOCK_STREAM, 0));

            MUST(dup2(fd, INHERITED_FD));
            close(fd);
        } else if (strcmp(line, "#drop\n") == 0) {
            close(INHERITED_FD);
        }
        sigprocmask(SIG_SETMASK, &children, NULL);
        shell = MUST(fork());
        sigprocmask(SIG_SETMASK, &none, NULL);
        if (!shell && freopen("/dev/null", "r", stdin))
            MUST(execlp("sh", "sh", "-c", line, NULL));
    }
    return 1;
}
