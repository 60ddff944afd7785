// One end of a stream, with the payloads, the checks and the window of crates/common.
//
//   stream produce|consume claims|loans SIZE DEPTH SECONDS

#include <brokerd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const double WARM_UP_SECONDS = 0.15;

static brokerd_queue *queue;
static size_t size;
static int has_claims;

static void fail(const char *why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}

static inline void check(brokerd_status status) {
  if (status != BROKERD_OK) fail(brokerd_error());
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static inline void fill(void *payload, uint64_t sequence) {
  memset(payload, (unsigned char)sequence, size);
  memcpy(payload, &sequence, sizeof sequence);
}

static void produce(void) {
  void *data = has_claims ? malloc(size) : NULL;
  for (uint64_t sequence = 0;; sequence++) {
    if (has_claims) {
      fill(data, sequence);
      check(brokerd_queue_put(queue, data, size, NULL, BROKERD_FOREVER));
    } else {
      brokerd_loan *loan;
      check(brokerd_queue_loan(queue, size, NULL, BROKERD_FOREVER, &loan));
      check(brokerd_loan_data(loan, &data));
      fill(data, sequence);
      check(brokerd_loan_send(loan, BROKERD_FOREVER));
    }
  }
}

static inline void expect(const brokerd_message *message, uint64_t sequence) {
  brokerd_bytes payload;
  check(brokerd_message_payload(message, &payload));
  const unsigned char *bytes = payload.data;
  if (payload.size != size || memcmp(bytes, &sequence, sizeof sequence) != 0 ||
      bytes[size - 1] != (unsigned char)sequence) {
    fail("a message is damaged, or out of order");
  }
}

static inline void receive(uint64_t sequence) {
  if (has_claims) {
    brokerd_claim *claim;
    check(brokerd_queue_claim(queue, BROKERD_FOREVER, &claim));
    expect(brokerd_claim_message(claim), sequence);
    check(brokerd_claim_ack(claim));
  } else {
    brokerd_message *message;
    check(brokerd_queue_get(queue, BROKERD_FOREVER, &message));
    expect(message, sequence);
    check(brokerd_message_free(message));
  }
}

static void consume(uint64_t depth, double seconds) {
  uint64_t next = 0;
  receive(next++);
  for (const double started = now(); next < depth + 4 || now() - started < WARM_UP_SECONDS;) {
    receive(next++);
  }
  puts("{}");

  // Reading the clock for every small message would show in the result.
  const uint64_t first = next, stride = size <= 4096 ? 256 : 1;
  const double started = now();
  while (now() - started < seconds) {
    for (const uint64_t end = next + stride; next < end;) receive(next++);
  }
  printf("{\"rate\": %f}\n", (double)(next - first) / (now() - started));
  for (;;) pause();
}

int main(int argc, char **argv) {
  if (argc != 6) fail("this is a part of the benchmarks; start benches/run");
  setvbuf(stdout, NULL, _IOLBF, 0);
  has_claims = strcmp(argv[2], "claims") == 0;
  size = strtoull(argv[3], NULL, 10);

  brokerd_client *client;
  const brokerd_settings settings = {.struct_size = sizeof settings,
                                     .max_items = strtoull(argv[4], NULL, 10)};
  check(brokerd_connect(NULL, &client));
  check(brokerd_queue_open(client, "out", &settings, &queue));
  if (strcmp(argv[1], "produce") == 0) produce();
  consume(settings.max_items, atof(argv[5]));
}
