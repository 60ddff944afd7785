// A pipeline of three processes: one loans frames, two workers claim them and sum their bytes, and
// the first checks the sums.
//
//   cc pipeline.c $(pkg-config --cflags --libs brokerd) -o pipeline && ./pipeline

#define _POSIX_C_SOURCE 200809L

#include <brokerd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FRAMES = 100, FRAME_BYTES = 1 << 20, WORKERS = 2, TIMEOUT_MS = 30000 };

static void check(brokerd_status status) {
  if (status != BROKERD_OK) {
    fprintf(stderr, "pipeline: %s\n", brokerd_error());
    exit(1);
  }
}

// Each process connects for itself. The queues keep the connection open.
static void open_queues(pid_t run, brokerd_queue **frames, brokerd_queue **sums) {
  brokerd_client *client;
  check(brokerd_connect(NULL, &client));

  char name[64];
  const brokerd_settings bounded = {.struct_size = sizeof bounded, .max_items = 4};
  snprintf(name, sizeof name, "pipeline-%d-frames", (int)run);
  check(brokerd_queue_open(client, name, &bounded, frames));
  snprintf(name, sizeof name, "pipeline-%d-sums", (int)run);
  check(brokerd_queue_open(client, name, NULL, sums));
  brokerd_client_free(client);
}

static void work(pid_t run) {
  brokerd_queue *frames, *sums;
  open_queues(run, &frames, &sums);

  brokerd_claim *claim;
  brokerd_status status;
  while ((status = brokerd_queue_claim(frames, TIMEOUT_MS, &claim)) != BROKERD_SHUT_DOWN) {
    check(status);
    brokerd_bytes frame;  // read in place
    check(brokerd_message_payload(brokerd_claim_message(claim), &frame));
    uint64_t sum = 0;
    for (size_t at = 0; at < frame.size; at++) sum += ((const unsigned char *)frame.data)[at];

    check(brokerd_queue_put(sums, &sum, sizeof sum, NULL, TIMEOUT_MS));
    check(brokerd_claim_ack(claim));  // had this process died first, another would get the frame
  }
  brokerd_queue_free(frames);
  brokerd_queue_free(sums);
}

int main(void) {
  const pid_t run = getpid();
  for (int worker = 0; worker < WORKERS; worker++) {
    const pid_t child = fork();
    if (child < 0) return perror("pipeline: fork"), 1;
    if (child == 0) return work(run), 0;
  }

  brokerd_queue *frames, *sums;
  open_queues(run, &frames, &sums);
  uint64_t expected = 0, total = 0;
  for (int number = 0; number < FRAMES; number++) {
    brokerd_loan *loan;
    void *frame;
    check(brokerd_queue_loan(frames, FRAME_BYTES, NULL, TIMEOUT_MS, &loan));
    check(brokerd_loan_data(loan, &frame));
    memset(frame, number, FRAME_BYTES);  // written in place
    check(brokerd_loan_send(loan, TIMEOUT_MS));
    expected += (uint64_t)number * FRAME_BYTES;
  }
  check(brokerd_queue_shutdown(frames));

  for (int number = 0; number < FRAMES; number++) {
    brokerd_message *message;
    brokerd_bytes sum;
    check(brokerd_queue_get(sums, TIMEOUT_MS, &message));
    check(brokerd_message_payload(message, &sum));
    uint64_t value = 0;
    if (sum.size == sizeof value) memcpy(&value, sum.data, sizeof value);
    total += value;
    brokerd_message_free(message);
  }

  int failed = total != expected, ending;
  while (wait(&ending) > 0) failed |= ending != 0;
  check(brokerd_queue_delete(frames));
  check(brokerd_queue_delete(sums));
  printf("%d frames: %s\n", FRAMES, failed ? "something went wrong" : "the sums are right");
  return failed;
}
