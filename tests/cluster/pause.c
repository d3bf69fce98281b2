// The first process of a pod. It holds the pod's namespaces, and lets no orphan become a zombie.
#include <signal.h>
#include <unistd.h>

static void leave(int number) { _exit(0); }

int main(void) {
    signal(SIGCHLD, SIG_IGN);
    signal(SIGTERM, leave);
    for (;;) {
        pause();
    }
}
