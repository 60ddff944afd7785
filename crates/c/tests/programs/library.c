// The C library, against the daemon at BROKERD_SOCKET.

#include "check.h"

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static brokerd_client *client;

static brokerd_queue *open_with(const char *name, brokerd_settings settings) {
  brokerd_queue *queue;
  settings.struct_size = sizeof settings;
  OK(brokerd_queue_open(client, name, &settings, &queue));
  return queue;
}

static brokerd_queue *open_queue(const char *name) {
  return open_with(name, (brokerd_settings){0});
}

static void put(const brokerd_queue *queue, const char *text) {
  OK(brokerd_queue_put(queue, text, strlen(text), NULL, BROKERD_FOREVER));
}

static int equals(brokerd_bytes bytes, const char *text) {
  return bytes.size == strlen(text) && memcmp(bytes.data, text, bytes.size) == 0;
}

static brokerd_bytes payload(const brokerd_message *message) {
  brokerd_bytes bytes;
  OK(brokerd_message_payload(message, &bytes));
  return bytes;
}

// Frees the message.
static int says(brokerd_message *message, const char *text) {
  const int same = equals(payload(message), text);
  OK(brokerd_message_free(message));
  return same;
}

static brokerd_message *get(const brokerd_queue *queue) {
  brokerd_message *message;
  OK(brokerd_queue_get(queue, DEADLINE_MS, &message));
  return message;
}

static brokerd_claim *claim_attempt(const brokerd_queue *queue, uint32_t expected) {
  brokerd_claim *claim;
  uint32_t attempt;
  OK(brokerd_queue_claim(queue, DEADLINE_MS, &claim));
  OK(brokerd_message_attempt(brokerd_claim_message(claim), &attempt));
  CHECK(attempt == expected);
  return claim;
}

static uint64_t len(const brokerd_queue *queue) {
  uint64_t count;
  OK(brokerd_queue_len(queue, &count));
  return count;
}

static void send_filled(brokerd_loan *loan, int byte, size_t size) {
  void *data;
  OK(brokerd_loan_data(loan, &data));
  memset(data, byte, size);
  OK(brokerd_loan_send(loan, BROKERD_FOREVER));
}

static int last_byte(brokerd_bytes bytes) {
  return ((const unsigned char *)bytes.data)[bytes.size - 1];
}

static int count_threads(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = 0;
  for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
  closedir(tasks);
  return count;
}

SCENARIO(puts_and_loans_arrive_in_order_without_a_thread) {
  brokerd_queue *queue = open_queue("q");
  brokerd_loan *loan;
  put(queue, "small");
  OK(brokerd_queue_put(queue, NULL, 0, NULL, 0));
  OK(brokerd_queue_loan(queue, MIB, NULL, 0, &loan));
  OK(brokerd_loan_free(loan));
  OK(brokerd_queue_loan(queue, MIB, NULL, DEADLINE_MS, &loan));
  OK(brokerd_loan_truncate(loan, MIB / 2));
  send_filled(loan, 7, MIB / 2);
  CHECK(len(queue) == 3);

  CHECK(says(get(queue), "small") && says(get(queue), ""));
  brokerd_message *large = get(queue);
  CHECK(payload(large).size == MIB / 2 && last_byte(payload(large)) == 7);
  CHECK(count_threads() == 1);

  brokerd_message *none = large;
  OK(brokerd_queue_shutdown(queue));
  CHECK(brokerd_queue_get(queue, DEADLINE_MS, &none) == BROKERD_SHUT_DOWN && !none);
  OK(brokerd_queue_delete(queue));
  OK(brokerd_client_free(client));
  CHECK(last_byte(payload(large)) == 7);
  OK(brokerd_message_free(large));
}

SCENARIO(timeouts_and_settings_hold) {
  brokerd_queue *queue = open_with("q", (brokerd_settings){.max_items = 1}), *other;
  brokerd_message *message;
  brokerd_loan *loan;
  CHECK(brokerd_queue_get(queue, 0, &message) == BROKERD_EMPTY);
  CHECK(brokerd_queue_get(queue, 5, &message) == BROKERD_EMPTY);
  OK(brokerd_queue_loan(queue, MIB, NULL, 0, &loan));
  put(queue, "first");
  CHECK(brokerd_queue_put(queue, "x", 1, NULL, 5) == BROKERD_FULL);
  CHECK(brokerd_loan_send(loan, 5) == BROKERD_FULL);
  CHECK(brokerd_loan_free(loan) == BROKERD_STALE);
  CHECK(brokerd_queue_join(queue, 5) == BROKERD_TIMED_OUT);
  CHECK(brokerd_queue_loan(queue, SIZE_MAX, NULL, 0, &loan) == BROKERD_TOO_LARGE);
  const brokerd_settings two = {.struct_size = sizeof two, .max_items = 2};
  FAILS(BROKERD_CONFLICT, "max_items", brokerd_queue_open(client, "q", &two, &other));

  const brokerd_settings latest = {.max_items = 1, .when_full = BROKERD_WHEN_FULL_DROP_OLDEST};
  other = open_with("latest", latest);
  put(other, "old");
  put(other, "new");
  CHECK(says(get(other), "new"));
}

SCENARIO(claims_end_in_each_way) {
  brokerd_queue *queue = open_queue("q"), *letters;
  put(queue, "job");
  OK(brokerd_claim_release(claim_attempt(queue, 1)));
  OK(brokerd_claim_retry(claim_attempt(queue, 1), 1));
  OK(brokerd_claim_free(claim_attempt(queue, 2)));
  OK(brokerd_claim_reject(claim_attempt(queue, 3), "too hard"));

  brokerd_bytes reason;
  OK(brokerd_queue_dead_letters(queue, &letters));
  brokerd_claim *letter = claim_attempt(letters, 1);
  OK(brokerd_message_header(brokerd_claim_message(letter), "brokerd-reason", &reason));
  CHECK(memmem(reason.data, reason.size, "too hard", 8));
  OK(brokerd_claim_extend(letter, DEADLINE_MS));
  OK(brokerd_claim_ack(letter));
  OK(brokerd_queue_join(letters, DEADLINE_MS));

  brokerd_claim *late, *again;
  queue = open_with("slow", (brokerd_settings){.max_attempts = 10000, .claim_deadline_ms = 20});
  put(queue, "slow");
  OK(brokerd_queue_claim(queue, DEADLINE_MS, &late));
  OK(brokerd_queue_claim(open_queue("slow"), DEADLINE_MS, &again));
  OK(brokerd_claim_ack(again));
  CHECK(brokerd_claim_ack(late) == BROKERD_CLAIM_EXPIRED);
}

SCENARIO(batches_go_in_and_come_out) {
  brokerd_queue *queue = open_with("q", (brokerd_settings){.max_items = 5});
  const brokerd_bytes rows[] = {{"a", 1}, {"b", 1}, {"c", 1}};
  size_t count;
  OK(brokerd_queue_put_many(queue, rows, 3, NULL, BROKERD_FOREVER, NULL));
  FAILS(BROKERD_FULL, "first 2 of 3", brokerd_queue_put_many(queue, rows, 3, NULL, 0, &count));
  CHECK(count == 2);
  OK(brokerd_queue_shutdown(queue));

  brokerd_message *messages[3];
  brokerd_claim *claims[3];
  OK(brokerd_queue_get_many(queue, 3, NULL, DEADLINE_MS, messages, &count));
  CHECK(count == 3 && says(messages[0], "a") && says(messages[1], "b") && says(messages[2], "c"));
  brokerd_batch batch = {.struct_size = sizeof batch, .until = BROKERD_BATCH_EXACTLY};
  CHECK(brokerd_queue_claim_many(queue, 3, &batch, 0, claims, &count) == BROKERD_SHORT_BATCH);
  batch.until = BROKERD_BATCH_EXACTLY_OR_REST;
  OK(brokerd_queue_claim_many(queue, 3, &batch, DEADLINE_MS, claims, &count));
  CHECK(count == 2 && equals(payload(brokerd_claim_message(claims[1])), "b") && !claims[2]);
}

SCENARIO(envelopes_carry_priorities_headers_and_arrays) {
  brokerd_queue *queue = open_with("q", (brokerd_settings){.order = BROKERD_ORDER_PRIORITY});
  const float values[] = {1, 2, 3, 4, 5, 6};
  const size_t shape[] = {2, 3};
  const brokerd_header from = {"from", "ada"};
  const brokerd_envelope matrix = {.struct_size = sizeof matrix, .dtype = "<f4", .shape = shape,
                                   .dimensions = 2, .headers = &from, .header_count = 1,
                                   .priority = -1};
  const brokerd_envelope later = {.struct_size = sizeof later, .delay_ms = 3600000, .priority = -2};
  put(queue, "routine");
  OK(brokerd_queue_put(queue, "later", 5, &later, 0));
  OK(brokerd_queue_put(queue, values, sizeof values, &matrix, 0));
  FAILS(BROKERD_ENCODING, "24 bytes, not 20", brokerd_queue_put(queue, values, 20, &matrix, 0));

  brokerd_message *message = get(queue);
  brokerd_array array;
  brokerd_bytes header;
  uint64_t encoding;
  OK(brokerd_message_array(message, &array));
  CHECK(strcmp(array.dtype, "<f4") == 0 && array.dimensions == 2 && array.shape[1] == 3);
  CHECK(array.elements.size == sizeof values && ((const float *)array.elements.data)[5] == 6);
  OK(brokerd_message_encoding(message, &encoding));
  OK(brokerd_message_header(message, "from", &header));
  CHECK(encoding == BROKERD_ENCODING_ARRAY && equals(header, "ada"));
  FAILS(BROKERD_NOT_FOUND, "\"to\"", brokerd_message_header(message, "to", &header));
  FAILS(BROKERD_ENCODING, "not a typed array", brokerd_message_array(get(queue), &array));

  brokerd_loan *loan;
  OK(brokerd_queue_loan(queue, sizeof values, &matrix, 0, &loan));
  CHECK(brokerd_loan_truncate(loan, 4) == BROKERD_INVALID);
  send_filled(loan, 9, sizeof values);
  OK(brokerd_message_array(get(queue), &array));
  CHECK(array.elements.size == sizeof values && last_byte(array.elements) == 9);
}

SCENARIO(subscribers_share_one_copy) {
  brokerd_topic *topic;
  brokerd_queue *alone, *group;
  brokerd_loan *loan;
  OK(brokerd_topic_open(client, "t", 1, &topic));
  OK(brokerd_topic_publish(topic, "past", 4, NULL, 0));
  OK(brokerd_topic_subscribe(topic, NULL, NULL, &alone));
  OK(brokerd_topic_subscribe(topic, "group", NULL, &group));
  CHECK(says(get(alone), "past") && says(get(group), "past"));

  OK(brokerd_queue_free(group));
  OK(brokerd_topic_loan(topic, MIB, NULL, DEADLINE_MS, &loan));
  send_filled(loan, 3, MIB);
  OK(brokerd_topic_subscribe(topic, "group", NULL, &group));
  const brokerd_bytes first = payload(get(alone)), second = payload(get(group));
  CHECK(first.data == second.data && last_byte(first) == 3);
  OK(brokerd_topic_free(topic));
}

SCENARIO(an_object_lives_while_a_message_holds_it) {
  brokerd_queue *queue = open_queue("q");
  brokerd_draft *draft;
  brokerd_object *object;
  brokerd_bytes bytes;
  void *data;
  uint64_t id, found;
  OK(brokerd_object_create(client, MIB, 0, &draft));
  OK(brokerd_draft_free(draft));
  OK(brokerd_object_create(client, MIB, DEADLINE_MS, &draft));
  OK(brokerd_draft_data(draft, &data));
  memset(data, 5, MIB);
  OK(brokerd_draft_seal(draft, &object));
  OK(brokerd_object_id(object, &id));
  const brokerd_envelope with = {.struct_size = sizeof with, .objects = &id, .object_count = 1};
  OK(brokerd_queue_put(queue, "train", 5, &with, 0));
  OK(brokerd_object_free(object));

  brokerd_message *job = get(queue);
  CHECK(brokerd_message_object(job, 1, &found) == BROKERD_NOT_FOUND);
  OK(brokerd_message_object(job, 0, &found));
  OK(brokerd_object_open(client, found, &object));
  OK(brokerd_object_payload(object, &bytes));
  CHECK(bytes.data == data && bytes.size == MIB && last_byte(bytes) == 5);
  OK(brokerd_object_free(object));
  OK(brokerd_message_free(job));
  CHECK(brokerd_object_open(client, id, &object) == BROKERD_STALE);
}

static void *echo(void *handler) {
  brokerd_message *request;
  brokerd_responder *responder;
  while (brokerd_handler_accept(handler, DEADLINE_MS, &request, &responder) == BROKERD_OK) {
    const brokerd_bytes bytes = payload(request);
    if (equals(bytes, "fail")) {
      OK(brokerd_responder_fail(responder, "as asked"));
    } else if (!equals(bytes, "drop")) {
      OK(brokerd_responder_reply(responder, bytes.data, bytes.size, NULL, 0));
    }
    OK(brokerd_message_free(request));
    OK(brokerd_responder_free(responder));
  }
  return NULL;
}

SCENARIO(a_call_gives_its_response_or_why_it_has_none) {
  brokerd_message *response;
  const brokerd_call_options brief = {.struct_size = sizeof brief, .handler_wait_ms = 1};
  CHECK(brokerd_call(client, "s", "", 0, &brief, DEADLINE_MS, &response) == BROKERD_NO_HANDLER);
  brokerd_handler *handler;
  OK(brokerd_handler_open(client, "s", &handler));
  CHECK(brokerd_call(client, "s", "drop", 4, NULL, 5, &response) == BROKERD_TIMED_OUT);

  pthread_t server;
  CHECK(pthread_create(&server, NULL, echo, handler) == 0);
  static char large[MIB] = {[MIB - 1] = 4};
  OK(brokerd_call(client, "s", large, MIB, NULL, DEADLINE_MS, &response));
  CHECK(payload(response).size == MIB && last_byte(payload(response)) == 4);
  FAILS(BROKERD_HANDLER_FAILED, "as asked",
        brokerd_call(client, "s", "fail", 4, NULL, DEADLINE_MS, &response));
  CHECK(brokerd_call(client, "s", "drop", 4, NULL, DEADLINE_MS, &response) == BROKERD_WORKER_LOST);
  OK(brokerd_handler_retire(handler));
  CHECK(pthread_join(server, NULL) == 0);
  OK(brokerd_handler_free(handler));
}

SCENARIO(streams_pause_end_and_are_cancelled) {
  brokerd_handler *handler;
  brokerd_stream *streams[2];
  brokerd_message *requests[2], *response;
  brokerd_responder *responders[2];
  brokerd_bytes id;
  size_t count;
  const brokerd_call_options labelled = {.struct_size = sizeof labelled, .request_id = "label"};
  OK(brokerd_handler_open(client, "s", &handler));
  OK(brokerd_stream_open(client, "s", "a", 1, &labelled, BROKERD_FOREVER, &streams[0]));
  OK(brokerd_stream_open(client, "s", "b", 1, NULL, BROKERD_FOREVER, &streams[1]));
  OK(brokerd_handler_accept_many(handler, 2, DEADLINE_MS * 1000, DEADLINE_MS, requests, responders,
                                 &count));
  OK(brokerd_responder_request_id(responders[0], &id));
  CHECK(count == 2 && says(requests[0], "a") && says(requests[1], "b") && equals(id, "label"));
  CHECK(brokerd_stream_get(streams[0], 1, &response) == BROKERD_EMPTY);

  brokerd_status status;
  for (count = 0; !(status = brokerd_responder_send(responders[0], "x", 1, NULL, 0));) count++;
  CHECK(status == BROKERD_FULL && count >= 256);
  OK(brokerd_responder_end(responders[0]));
  for (; count > 0; count--) {
    OK(brokerd_stream_get(streams[0], DEADLINE_MS, &response));
    CHECK(says(response, "x"));
  }
  CHECK(brokerd_stream_get(streams[0], DEADLINE_MS, &response) == BROKERD_OK && !response);
  CHECK(brokerd_stream_get(streams[0], 0, &response) == BROKERD_OK && !response);

  OK(brokerd_responder_check(responders[1]));
  OK(brokerd_stream_cancel(streams[1]));
  CHECK(brokerd_stream_get(streams[1], DEADLINE_MS, &response) == BROKERD_CANCELLED);
  while (brokerd_responder_check(responders[1]) != BROKERD_CANCELLED) usleep(1000);
  OK(brokerd_stream_free(streams[1]));
}

SCENARIO(the_daemon_refuses_a_response_that_cannot_wait_for_memory) {
  static char large[16 << 20];
  brokerd_handler *handler;
  brokerd_stream *stream;
  brokerd_message *request, *response;
  brokerd_responder *responder;
  brokerd_draft *hoard[16];
  size_t count = 0;
  OK(brokerd_handler_open(client, "s", &handler));
  OK(brokerd_stream_open(client, "s", "a", 1, NULL, BROKERD_FOREVER, &stream));
  OK(brokerd_handler_accept(handler, DEADLINE_MS, &request, &responder));
  while (!brokerd_object_create(client, sizeof large, 0, &hoard[count])) count++;
  CHECK(brokerd_responder_reply(responder, large, sizeof large, NULL, 0) == BROKERD_FULL);
  CHECK(strstr(brokerd_error(), "the arena has no room for 16.0 MiB"));
  while (count > 0) OK(brokerd_draft_free(hoard[--count]));
  OK(brokerd_responder_reply(responder, large, sizeof large, NULL, DEADLINE_MS));
  OK(brokerd_stream_get(stream, DEADLINE_MS, &response));
  CHECK(response);
}

static int is_readable(brokerd_poller *poller, int timeout_ms) {
  struct pollfd watched = {.events = POLLIN};
  OK(brokerd_poller_fd(poller, &watched.fd));
  return poll(&watched, 1, timeout_ms) == 1;
}

// As an event loop would, this looks only when the descriptor says so.
static brokerd_event await_event(brokerd_poller *poller, uint64_t tag, brokerd_status status) {
  brokerd_event event;
  do CHECK(is_readable(poller, DEADLINE_MS));
  while (brokerd_poller_next(poller, &event) == BROKERD_EMPTY);
  CHECK(event.tag == tag && event.status == status);
  return event;
}

static void settle(brokerd_poller *poller) {
  brokerd_event event;
  while (is_readable(poller, 0)) CHECK(brokerd_poller_next(poller, &event) == BROKERD_EMPTY);
}

SCENARIO(a_poller_wakes_an_event_loop) {
  brokerd_queue *queue = open_with("q", (brokerd_settings){.max_items = 1});
  brokerd_poller *poller;
  OK(brokerd_poller_open(client, &poller));

  // The blocking calls read the news that the poller waits for.
  OK(brokerd_poller_claim(poller, 1, queue, BROKERD_FOREVER));
  FAILS(BROKERD_INVALID, "tag 1", brokerd_poller_get(poller, 1, queue, 0));
  settle(poller);
  put(queue, "job");
  len(queue);
  OK(brokerd_claim_ack(await_event(poller, 1, BROKERD_OK).claim));

  OK(brokerd_poller_get(poller, 2, queue, 5));
  CHECK(!await_event(poller, 2, BROKERD_EMPTY).message && strstr(brokerd_error(), "\"q\""));

  OK(brokerd_poller_get(poller, 3, queue, BROKERD_FOREVER));
  settle(poller);
  put(queue, "kept");
  OK(brokerd_poller_cancel(poller, 3));
  CHECK(brokerd_poller_cancel(poller, 3) == BROKERD_NOT_FOUND);
  CHECK(says(get(queue), "kept"));

  char copied[] = "second";
  put(queue, "first");
  OK(brokerd_poller_put(poller, 4, queue, copied, 6, NULL, BROKERD_FOREVER));
  copied[0] = '?';
  settle(poller);
  CHECK(says(get(queue), "first"));
  await_event(poller, 4, BROKERD_OK);
  CHECK(says(get(queue), "second") && count_threads() == 1);

  brokerd_event event;
  OK(brokerd_poller_get(poller, 5, queue, BROKERD_FOREVER));
  settle(poller);
  OK(brokerd_client_close(client));
  await_event(poller, 5, BROKERD_DISCONNECTED);
  CHECK(brokerd_poller_next(poller, &event) == BROKERD_DISCONNECTED);
  OK(brokerd_poller_free(poller));
}

SCENARIO(a_poller_serves_and_reads_calls) {
  brokerd_poller *poller;
  brokerd_handler *handler;
  brokerd_stream *stream;
  brokerd_client *caller;
  OK(brokerd_connect(NULL, &caller));
  OK(brokerd_poller_open(client, &poller));
  OK(brokerd_handler_open(client, "s", &handler));
  OK(brokerd_poller_accept(poller, 1, handler, BROKERD_FOREVER));
  settle(poller);
  OK(brokerd_stream_open(caller, "s", "ping", 4, NULL, DEADLINE_MS, &stream));
  FAILS(BROKERD_INVALID, "another client", brokerd_poller_response(poller, 2, stream, 0));
  const brokerd_event call = await_event(poller, 1, BROKERD_OK);
  CHECK(says(call.message, "ping"));

  OK(brokerd_poller_open(caller, &poller));
  OK(brokerd_poller_response(poller, 2, stream, 5));
  await_event(poller, 2, BROKERD_EMPTY);
  OK(brokerd_poller_response(poller, 2, stream, BROKERD_FOREVER));
  settle(poller);
  OK(brokerd_responder_reply(call.responder, "pong", 4, NULL, 0));
  CHECK(says(await_event(poller, 2, BROKERD_OK).message, "pong"));
  OK(brokerd_poller_response(poller, 2, stream, DEADLINE_MS));
  CHECK(!await_event(poller, 2, BROKERD_OK).message);
}

SCENARIO(wrong_arguments_are_errors) {
  brokerd_queue *queue = open_queue("q"), *other;
  brokerd_message *message;
  brokerd_bytes bytes;
  size_t count;
  CHECK(*brokerd_error() == 0 && strchr(brokerd_version(), '.'));
  FAILS(BROKERD_INVALID, "`queue` is NULL", brokerd_queue_put(NULL, "x", 1, NULL, 0));
  FAILS(BROKERD_INVALID, "`data` is NULL", brokerd_queue_put(queue, NULL, 1, NULL, 0));
  FAILS(BROKERD_INVALID, "`data`", brokerd_queue_put(queue, "x", SIZE_MAX, NULL, 0));
  FAILS(BROKERD_INVALID, "is -2", brokerd_queue_put(queue, "x", 1, NULL, -2));
  FAILS(BROKERD_INVALID, "`name` is NULL", brokerd_queue_open(client, NULL, NULL, &other));
  FAILS(BROKERD_INVALID, "UTF-8", brokerd_queue_open(client, "\xff", NULL, &other));
  FAILS(BROKERD_INVALID, "`count`", brokerd_queue_get_many(queue, 0, NULL, 0, &message, &count));
  FAILS(BROKERD_INVALID, "is a brokerd_client", brokerd_queue_shutdown((void *)client));
  FAILS(BROKERD_INVALID, "pass a brokerd_queue", brokerd_queue_shutdown((void *)&count));
  OK(brokerd_message_free(NULL));

  put(queue, "first");
  put(queue, "second");
  put(queue, "third");
  FAILS(BROKERD_INVALID, "`message` is NULL", brokerd_queue_get(queue, 0, NULL));
  brokerd_message *freed = get(queue);
  CHECK(says(freed, "first"));
  message = get(queue);  // which takes the other's slot
  FAILS(BROKERD_STALE, "freed", brokerd_message_payload(freed, &bytes));
  FAILS(BROKERD_STALE, "freed", brokerd_message_free(freed));
  CHECK(!bytes.data && says(message, "second"));

  brokerd_claim *claim = claim_attempt(queue, 1);
  const brokerd_message *part = brokerd_claim_message(claim);
  FAILS(BROKERD_INVALID, "is a brokerd_claim", brokerd_message_free((brokerd_message *)part));
  OK(brokerd_claim_ack(claim));
  CHECK(brokerd_claim_ack(claim) == BROKERD_STALE);
  CHECK(brokerd_message_payload(part, &bytes) == BROKERD_STALE);

  char nowhere[200];
  brokerd_client *none;
  snprintf(nowhere, sizeof nowhere, "%s.none", getenv("BROKERD_SOCKET"));
  const brokerd_connect_options options = {.struct_size = sizeof options, .socket = nowhere};
  FAILS(BROKERD_UNREACHABLE, nowhere, brokerd_connect(&options, &none));
}

SCENARIO(options_may_be_older_or_newer) {
  brokerd_queue *queue;
  uint64_t *older = malloc(16);
  older[0] = 16, older[1] = 1;
  OK(brokerd_queue_open(client, "q", (brokerd_settings *)older, &queue));
  free(older);
  put(queue, "first");
  CHECK(brokerd_queue_put(queue, "x", 1, NULL, 0) == BROKERD_FULL);

  struct {
    brokerd_settings known;
    uint64_t unknown;
  } newer = {.known.struct_size = sizeof newer};
  OK(brokerd_queue_open(client, "q", &newer.known, &queue));
  newer.unknown = 1;
  FAILS(BROKERD_INVALID, "upgrade", brokerd_queue_open(client, "q", &newer.known, &queue));
  newer.known = (brokerd_settings){.order = 9};
  FAILS(BROKERD_INVALID, "struct_size` is 0", brokerd_queue_open(client, "q", &newer.known, &queue));
  newer.known.struct_size = sizeof newer.known;
  FAILS(BROKERD_INVALID, "`order` is 9", brokerd_queue_open(client, "q", &newer.known, &queue));
}

static void *add_up(void *queue) {
  uintptr_t sum = 0, number;
  brokerd_claim *claim;
  CHECK(*brokerd_error() == 0);
  while (brokerd_queue_claim(queue, BROKERD_FOREVER, &claim) == BROKERD_OK) {
    memcpy(&number, payload(brokerd_claim_message(claim)).data, sizeof number);
    sum += number;
    OK(brokerd_claim_ack(claim));
  }
  return (void *)sum;
}

SCENARIO(threads_share_a_queue_until_its_client_is_closed) {
  brokerd_queue *queue = open_with("q", (brokerd_settings){.max_items = 64});
  FAILS(BROKERD_INVALID, "NULL", brokerd_queue_shutdown(NULL));
  pthread_t threads[4];
  for (int at = 0; at < 4; at++) CHECK(pthread_create(&threads[at], NULL, add_up, queue) == 0);
  for (uintptr_t number = 1; number <= 5000; number++) {
    OK(brokerd_queue_put(queue, &number, sizeof number, NULL, BROKERD_FOREVER));
  }
  OK(brokerd_queue_join(queue, DEADLINE_MS));
  OK(brokerd_client_close(client));
  uintptr_t total = 0;
  for (int at = 0; at < 4; at++) {
    void *sum;
    CHECK(pthread_join(threads[at], &sum) == 0);
    total += (uintptr_t)sum;
  }
  CHECK(total == 5000 * 5001 / 2 && strstr(brokerd_error(), "NULL"));
}

static volatile sig_atomic_t signals;

static void count_signal(int number) { signals += number == SIGALRM; }

SCENARIO(a_signal_ends_no_wait) {
  brokerd_queue *queue = open_queue("q");
  const struct sigaction action = {.sa_handler = count_signal};
  const struct itimerval often = {{0, 2000}, {0, 2000}};
  CHECK(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &often, NULL) == 0);
  const brokerd_envelope later = {.struct_size = sizeof later, .delay_ms = 50};
  while (signals < 5) {
    OK(brokerd_queue_put(queue, "late", 4, &later, BROKERD_FOREVER));
    CHECK(says(get(queue), "late"));
  }
  CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
}

SCENARIO(a_forked_child_reads_what_it_inherits_and_connects_anew) {
  brokerd_queue *queue = open_queue("q");
  brokerd_loan *loan;
  brokerd_poller *poller;
  brokerd_event event;
  OK(brokerd_poller_open(client, &poller));
  OK(brokerd_queue_loan(queue, MIB, NULL, DEADLINE_MS, &loan));
  send_filled(loan, 8, MIB);
  brokerd_claim *claim = claim_attempt(queue, 1);
  OK(brokerd_poller_get(poller, 1, queue, BROKERD_FOREVER));
  settle(poller);

  const pid_t child = fork();
  if (child == 0) {
    CHECK(last_byte(payload(brokerd_claim_message(claim))) == 8);
    FAILS(BROKERD_DISCONNECTED, "fork", brokerd_queue_put(queue, "x", 1, NULL, 0));
    FAILS(BROKERD_DISCONNECTED, "fork", brokerd_poller_next(poller, &event));
    OK(brokerd_claim_free(claim));
    OK(brokerd_poller_free(poller));
    OK(brokerd_queue_free(queue));
    OK(brokerd_connect(NULL, &client));
    put(open_queue("q"), "from the child");
    _exit(0);
  }
  int ending;
  CHECK(waitpid(child, &ending, 0) == child && ending == 0);
  CHECK(says(await_event(poller, 1, BROKERD_OK).message, "from the child"));
  OK(brokerd_claim_ack(claim));
  CHECK(len(queue) == 0);
}

// The rest are for tests that kill or stop something, once they have read a line.

static void hold_a_claim(void) {
  brokerd_queue *queue = open_queue("jobs");
  // A stream first, so that the last claim may be one of a direct ring.
  brokerd_claim *claim;
  while (!equals(payload(brokerd_claim_message(claim = claim_attempt(queue, 1))), "hold")) {
    OK(brokerd_claim_ack(claim));
  }
  puts("holding");
  fflush(stdout);
  pause();
}

static void outlive_the_daemon(void) {
  brokerd_queue *queue = open_queue("q");
  brokerd_message *message;
  CHECK(signal(SIGPIPE, SIG_DFL) != SIG_ERR);
  puts("connected");
  fflush(stdout);
  CHECK(brokerd_queue_get(queue, BROKERD_FOREVER, &message) == BROKERD_DISCONNECTED);
  CHECK(brokerd_queue_put(queue, "x", 1, NULL, 0) == BROKERD_DISCONNECTED);
  OK(brokerd_queue_free(queue));
}

static void outlast_a_stopped_daemon(void) {
  brokerd_queue *queue = open_queue("q");
  brokerd_message *message;
  puts("connected");
  fflush(stdout);
  do FAILS(BROKERD_EMPTY, "", brokerd_queue_get(queue, 1, &message));
  while (!strstr(brokerd_error(), "not answered"));
  puts("timed out");
  fflush(stdout);
  CHECK(says(get(queue), "resumed"));
  while (count_threads() > 1) usleep(1000);
}

int main(int argc, char **argv) {
  OK(brokerd_connect(NULL, &client));
  RUN(puts_and_loans_arrive_in_order_without_a_thread);
  RUN(timeouts_and_settings_hold);
  RUN(claims_end_in_each_way);
  RUN(batches_go_in_and_come_out);
  RUN(envelopes_carry_priorities_headers_and_arrays);
  RUN(subscribers_share_one_copy);
  RUN(an_object_lives_while_a_message_holds_it);
  RUN(a_call_gives_its_response_or_why_it_has_none);
  RUN(streams_pause_end_and_are_cancelled);
  RUN(the_daemon_refuses_a_response_that_cannot_wait_for_memory);
  RUN(a_poller_wakes_an_event_loop);
  RUN(a_poller_serves_and_reads_calls);
  RUN(wrong_arguments_are_errors);
  RUN(options_may_be_older_or_newer);
  RUN(threads_share_a_queue_until_its_client_is_closed);
  RUN(a_signal_ends_no_wait);
  RUN(a_forked_child_reads_what_it_inherits_and_connects_anew);
  RUN(hold_a_claim);
  RUN(outlive_the_daemon);
  RUN(outlast_a_stopped_daemon);
  return 2;
}
