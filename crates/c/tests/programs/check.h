// What the test programs share. Each runs the scenario that its argument names.

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <brokerd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Far longer than anything should take, even on a busy machine.
enum { DEADLINE_MS = 60000, MIB = 1 << 20 };

#define CHECK(condition)                                                          \
  do {                                                                            \
    if (!(condition)) {                                                           \
      fprintf(stderr, "%s:%d: not %s\n%s\n", __FILE__, __LINE__, #condition,      \
              brokerd_error());                                                   \
      exit(1);                                                                    \
    }                                                                             \
  } while (0)

#define OK(call) CHECK((call) == BROKERD_OK)
#define FAILS(status, words, call) CHECK((call) == (status) && strstr(brokerd_error(), words))

// python/tests/test_c.py finds the scenarios by this word.
#define SCENARIO(name) static void name(void)
#define RUN(name) \
  if (argc == 2 && strcmp(argv[1], #name) == 0) return name(), 0
