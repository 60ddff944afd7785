// Loads the library that its argument names, as a plugin's host would, and goes on after closing it.

#include "check.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#define FIND(library, name) (__extension__(__typeof__(name) *) dlsym(library, #name))

// The thread's message and its spare handle are dropped after the `dlclose`.
static void *use_and_close(void *path) {
  void *library = dlopen(path, RTLD_NOW);
  brokerd_client *client;
  const int works = library && FIND(library, brokerd_connect)(NULL, &client) == BROKERD_OK &&
                    FIND(library, brokerd_client_free)(client) == BROKERD_OK &&
                    FIND(library, brokerd_client_free)(client) == BROKERD_STALE;
  return works && dlclose(library) == 0 ? path : NULL;
}

int main(int argc, char **argv) {
  for (int round = 0; round < 2 && argc == 2; round++) {
    pthread_t thread;
    void *worked;
    if (pthread_create(&thread, NULL, use_and_close, argv[1]) || pthread_join(thread, &worked)) break;
    int ending;
    const pid_t child = fork();  // which runs the library's fork handlers
    if (child == 0) _exit(0);
    if (!worked || waitpid(child, &ending, 0) != child || ending != 0) break;
    if (round == 1) return 0;
  }
  return 1;
}
