/* libbrokerd: the client of brokerd, a shared-memory message broker for one Linux machine.
 *
 * Errors. A call returns a brokerd_status, and brokerd_error() has the words for a failure. A call
 * that fails leaves NULL where it would have stored a handle.
 *
 * Handles. They are numbers in the guise of pointers, so one that is NULL, freed or of another kind
 * is an error. Freeing NULL does nothing. A call that "ends" a handle frees it, whatever it returns.
 * Handles may be freed in any order: each keeps its connection open.
 *
 * Pointers. Strings are UTF-8 and end in NUL. Any other pointer must be valid for the size that
 * comes with it, during the call. Options and envelopes may be NULL. Otherwise set `struct_size`
 * to their `sizeof`, and leave at zero what is to have its default.
 *
 * Timeouts. They are in milliseconds: 0 not to wait, or BROKERD_FOREVER. A signal ends no wait.
 *
 * Threads. Any number may use a handle that is passed as `const`. A call that takes it without
 * `const` must be the only one that is using it.
 *
 * Forks. A child can read and free what it has inherited, and must connect anew for anything else.
 */

#ifndef BROKERD_H
#define BROKERD_H

#include <stddef.h>
#include <stdint.h>

// Plain bytes, which Python reads as a `memoryview` or `bytes`.
#define BROKERD_ENCODING_RAW 0

// One MessagePack value, which Rust and Python decode.
#define BROKERD_ENCODING_MSGPACK 1

// A Python object.
#define BROKERD_ENCODING_PICKLE 2

// A typed array, which Python reads as a NumPy array.
#define BROKERD_ENCODING_ARRAY 3

// The most dimensions that an array can have, as in NumPy.
#define BROKERD_MAX_DIMENSIONS 64

// First in, first out. This is the default.
#define BROKERD_ORDER_FIFO 1

// The smallest priority first.
#define BROKERD_ORDER_PRIORITY 2

// At random.
#define BROKERD_ORDER_SHUFFLE 3

// A put on a full queue waits for room. This is the default.
#define BROKERD_WHEN_FULL_BLOCK 1

// It fails at once. A subscriber misses the message instead.
#define BROKERD_WHEN_FULL_REFUSE 2

// It drops the oldest message.
#define BROKERD_WHEN_FULL_DROP_OLDEST 3

// Whatever is there, once there is anything. This is the default.
#define BROKERD_BATCH_UP_TO 0

// All of `count`, or fewer once the oldest message has been queued for `delay_us`.
#define BROKERD_BATCH_WITHIN 1

// All of `count`. A shorter rest at the queue's end stays queued, and gives BROKERD_SHORT_BATCH.
#define BROKERD_BATCH_EXACTLY 2

// All of `count`, or that rest.
#define BROKERD_BATCH_EXACTLY_OR_REST 3

// The timeout of a call that waits for as long as it takes.
#define BROKERD_FOREVER -1

// How a call has ended. Later versions may add more.
enum brokerd_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // It has succeeded.
  BROKERD_OK = 0,
  // Nothing came in the time allowed.
  BROKERD_EMPTY = 1,
  // There was no room in the time allowed.
  BROKERD_FULL = 2,
  // Some other wait ran out of time.
  BROKERD_TIMED_OUT = 3,
  // The payload can never fit in the arena or the queue.
  BROKERD_TOO_LARGE = 4,
  // The arena is full, and only this process could make room.
  BROKERD_ARENA_FULL = 5,
  // The queue takes no more puts, and for a consumer is drained. Or a handler has been retired.
  BROKERD_SHUT_DOWN = 6,
  // A registered producer failed or died, and its messages have been consumed.
  BROKERD_PRODUCER_LOST = 7,
  // An epoch has ended. The next call reads from the following one.
  BROKERD_EPOCH_END = 8,
  // Fewer messages than an exact batch remain. They are still queued.
  BROKERD_SHORT_BATCH = 9,
  // The claim's deadline passed, and its message went to be retried.
  BROKERD_CLAIM_EXPIRED = 10,
  // Nothing has that name.
  BROKERD_NOT_FOUND = 11,
  // The handle has been freed, or what it names is gone.
  BROKERD_STALE = 12,
  // The queue exists with other settings.
  BROKERD_CONFLICT = 13,
  // An argument makes no sense.
  BROKERD_INVALID = 14,
  // A stated limit would be exceeded.
  BROKERD_LIMIT = 15,
  // This user may not do that.
  BROKERD_DENIED = 16,
  // The call to a service was cancelled.
  BROKERD_CANCELLED = 17,
  // The handler of a call died, or gave it up.
  BROKERD_WORKER_LOST = 18,
  // The service had no handler in the time allowed.
  BROKERD_NO_HANDLER = 19,
  // The handler of a call reported an error.
  BROKERD_HANDLER_FAILED = 20,
  // The daemon sent something that is not in the protocol.
  BROKERD_PROTOCOL = 21,
  // No daemon answers at the address.
  BROKERD_UNREACHABLE = 22,
  // The connection has ended, or is that of a parent process.
  BROKERD_DISCONNECTED = 23,
  // A payload is not the array that it should be.
  BROKERD_ENCODING = 24,
  // The disk of a durable queue is full or has failed.
  BROKERD_STORAGE = 25,
  // The daemon did not answer in time, and the request may or may not take effect.
  BROKERD_OUTCOME_UNKNOWN = 26,
  // A failure that only a newer daemon knows, or a bug in this library.
  BROKERD_OTHER = 27,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum brokerd_status brokerd_status;
#else
typedef int32_t brokerd_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// A claimed message. If it is freed unsettled, or its process dies, the message is retried.
typedef struct brokerd_claim brokerd_claim;

// A connection to the daemon.
typedef struct brokerd_client brokerd_client;

// An object that is still being written.
typedef struct brokerd_draft brokerd_draft;

// One of a service's handlers. Threads may share it, to serve several requests at once.
typedef struct brokerd_handler brokerd_handler;

// Bytes of the arena to fill and send. They start out as whatever an earlier message left there.
typedef struct brokerd_loan brokerd_loan;

// A message. Its bytes stay valid, and count against the arena's budget, until it is freed.
typedef struct brokerd_message brokerd_message;

// A hold on a sealed object, which lives while a client or a message holds it.
typedef struct brokerd_object brokerd_object;

// Operations of one client that are under way, each under a tag of the program's choice. An
// operation keeps its queue, handler or stream open.
typedef struct brokerd_poller brokerd_poller;

// A queue, or a subscription to a topic.
typedef struct brokerd_queue brokerd_queue;

// Answers one call. If it is freed before the call's end, the caller gets BROKERD_WORKER_LOST.
typedef struct brokerd_responder brokerd_responder;

// The responses of one call. While they are not read, the call pauses.
typedef struct brokerd_stream brokerd_stream;

// Passes each message to every subscription, with one copy of its payload for all.
typedef struct brokerd_topic brokerd_topic;

// One header of a message.
typedef struct {
  // Its name.
  const char *name;
  // Its value.
  const char *value;
} brokerd_header;

// Everything about a message but its payload.
typedef struct {
  // `sizeof(brokerd_envelope)`.
  size_t struct_size;
  // Makes the payload the elements of a typed array, in row-major order. This is their type as
  // NumPy writes it, such as `"<f4"` or `"|u1"`.
  const char *dtype;
  // The length of each of the array's dimensions.
  const size_t *shape;
  // How many dimensions it has.
  size_t dimensions;
  // The headers, of at most 4 KiB together.
  const brokerd_header *headers;
  // How many there are.
  size_t header_count;
  // The ids of objects that the message keeps alive. This client must hold them.
  const uint64_t *objects;
  // How many there are.
  size_t object_count;
  // The place in a priority queue. The smallest goes first.
  int64_t priority;
  // Hides the message from consumers for so long.
  uint64_t delay_ms;
  // Drops the message if it has not been taken so long after its delay.
  uint64_t ttl_ms;
  // One of `BROKERD_ENCODING_*`, for a payload without a `dtype`.
  uint64_t encoding;
} brokerd_envelope;

// The terms of a call.
typedef struct {
  // `sizeof(brokerd_call_options)`.
  size_t struct_size;
  // The request's envelope.
  const brokerd_envelope *envelope;
  // A label, which the handler sees.
  const char *request_id;
  // How long the request waits while the service has no handler. Five seconds by default.
  uint64_t handler_wait_ms;
} brokerd_call_options;

// How to connect.
typedef struct {
  // `sizeof(brokerd_connect_options)`.
  size_t struct_size;
  // The daemon's socket. By default it is found as brokerctl does, by BROKERD_SOCKET first.
  const char *socket;
  // The namespace to join. The default is BROKERD_NAMESPACE, else "default".
  const char *namespace_name;
  // What listings call this client. The default is the program's name.
  const char *name;
  // How long to wait for a daemon that has not started yet.
  uint64_t wait_ms;
} brokerd_connect_options;

// Bytes that belong to something else.
typedef struct {
  // The first of them.
  const void *data;
  // How many there are.
  size_t size;
} brokerd_bytes;

// A typed array in row-major order.
typedef struct {
  // The elements, which belong to the message.
  brokerd_bytes elements;
  // Their type as NumPy writes it, such as `"<f4"`.
  char dtype[8];
  // How many dimensions there are.
  size_t dimensions;
  // The length of each.
  size_t shape[BROKERD_MAX_DIMENSIONS];
} brokerd_array;

// The end of an operation. Its handles are the program's to free, and those it lacks are NULL.
typedef struct {
  // The tag that it was begun with, which is free again.
  uint64_t tag;
  // What the blocking call would have returned. brokerd_error() has the words for a failure.
  brokerd_status status;
  // A message, a request or a response.
  brokerd_message *message;
  // A claim.
  brokerd_claim *claim;
  // What answers the request.
  brokerd_responder *responder;
} brokerd_event;

// A queue's settings. One that is zero takes its default, or the existing queue's value.
typedef struct {
  // `sizeof(brokerd_settings)`.
  size_t struct_size;
  // The most messages that wait. No bound by default.
  uint64_t max_items;
  // The most payload bytes that wait. No bound by default.
  uint64_t max_bytes;
  // One of `BROKERD_ORDER_*`.
  uint64_t order;
  // One of `BROKERD_WHEN_FULL_*`.
  uint64_t when_full;
  // How often a message may be claimed before it becomes a dead letter. Five by default.
  uint32_t max_attempts;
  // Not zero to keep the queue on disk.
  uint32_t durable;
  // The time to live of messages that state none. Unlimited by default.
  uint64_t ttl_ms;
  // Retries this handle's claims unless they are settled or extended within so long. By default a
  // claim lasts as long as its process.
  uint64_t claim_deadline_ms;
} brokerd_settings;

// When a batch is complete. Its messages stay queued until then, so a timeout loses none.
typedef struct {
  // `sizeof(brokerd_batch)`.
  size_t struct_size;
  // One of `BROKERD_BATCH_*`.
  uint64_t until;
  // For BROKERD_BATCH_WITHIN, in microseconds.
  uint64_t delay_us;
} brokerd_batch;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Sends a request and waits for its one response. After the timeout the call is cancelled, and
// gives BROKERD_TIMED_OUT.
brokerd_status brokerd_call(const brokerd_client *client,
                            const char *service,
                            const void *data,
                            size_t size,
                            const brokerd_call_options *options,
                            int64_t timeout_ms,
                            brokerd_message **response);

// Sends a request that may have any number of responses. The timeout is that of the whole call.
brokerd_status brokerd_stream_open(const brokerd_client *client,
                                   const char *service,
                                   const void *data,
                                   size_t size,
                                   const brokerd_call_options *options,
                                   int64_t timeout_ms,
                                   brokerd_stream **stream);

// Waits for the next response, or gives BROKERD_EMPTY, after which the call goes on. After the last
// response, or any other error, this succeeds and stores NULL.
brokerd_status brokerd_stream_get(const brokerd_stream *stream,
                                  int64_t timeout_ms,
                                  brokerd_message **response);

// Cancels the call. The next get, in any thread, gives BROKERD_CANCELLED.
brokerd_status brokerd_stream_cancel(const brokerd_stream *stream);

// Frees the handle, and cancels the call unless it has ended.
brokerd_status brokerd_stream_free(brokerd_stream *stream);

// The claim's message, for the calls that read one. It ends with the claim, and is not freed.
const brokerd_message *brokerd_claim_message(const brokerd_claim *claim);

// Finishes the message, and ends the claim.
brokerd_status brokerd_claim_ack(brokerd_claim *claim);

// Queues the message again after a delay, as a failed attempt, and ends the claim.
brokerd_status brokerd_claim_retry(brokerd_claim *claim, uint64_t delay_ms);

// Makes the message a dead letter, and ends the claim. The reason may be NULL.
brokerd_status brokerd_claim_reject(brokerd_claim *claim, const char *reason);

// Returns the message to its old place, as no attempt, and ends the claim.
brokerd_status brokerd_claim_release(brokerd_claim *claim);

// Sets the claim's deadline to so long from now.
brokerd_status brokerd_claim_extend(brokerd_claim *claim, uint64_t deadline_ms);

// Frees a claim that has not been settled. Its message is retried.
brokerd_status brokerd_claim_free(brokerd_claim *claim);

// The library's version, such as "0.1.0".
const char *brokerd_version(void);

// Connects to the daemon.
brokerd_status brokerd_connect(const brokerd_connect_options *options, brokerd_client **client);

// Ends the connection now, for all that was opened through it. Calls that wait, in any thread, fail
// with BROKERD_DISCONNECTED, and claims are retried. Messages stay readable. It frees no handle.
brokerd_status brokerd_client_close(const brokerd_client *client);

// Frees the handle. The connection ends with the last handle that was opened through it.
brokerd_status brokerd_client_free(brokerd_client *client);

// Registers a handler of a service.
brokerd_status brokerd_handler_open(const brokerd_client *client,
                                    const char *service,
                                    brokerd_handler **handler);

// Begins the next call, or gives BROKERD_EMPTY.
brokerd_status brokerd_handler_accept(const brokerd_handler *handler,
                                      int64_t timeout_ms,
                                      brokerd_message **request,
                                      brokerd_responder **responder);

// Begins up to `count` calls, and says in `taken` how many. It waits for more until the oldest has
// been queued for `delay_us` microseconds.
brokerd_status brokerd_handler_accept_many(const brokerd_handler *handler,
                                           size_t count,
                                           uint64_t delay_us,
                                           int64_t timeout_ms,
                                           brokerd_message **requests,
                                           brokerd_responder **responders,
                                           size_t *taken);

// Takes no more requests. Accepts that wait, in any thread, give BROKERD_SHUT_DOWN, and later ones
// BROKERD_STALE. Calls that have been begun go on.
brokerd_status brokerd_handler_retire(const brokerd_handler *handler);

// Retires the handler, and frees the handle.
brokerd_status brokerd_handler_free(brokerd_handler *handler);

// Sends a response. It waits while the caller has too much unread or the arena is full, and then
// gives BROKERD_FULL. Once nobody will read the response, it gives BROKERD_CANCELLED.
brokerd_status brokerd_responder_send(const brokerd_responder *responder,
                                      const void *data,
                                      size_t size,
                                      const brokerd_envelope *envelope,
                                      int64_t timeout_ms);

// Sends the call's last response. The responder must still be freed.
brokerd_status brokerd_responder_reply(const brokerd_responder *responder,
                                       const void *data,
                                       size_t size,
                                       const brokerd_envelope *envelope,
                                       int64_t timeout_ms);

// Says that the call has no more responses. The responder must still be freed.
brokerd_status brokerd_responder_end(const brokerd_responder *responder);

// Gives the caller BROKERD_HANDLER_FAILED with this message. The responder must still be freed.
brokerd_status brokerd_responder_fail(const brokerd_responder *responder, const char *message);

// Gives BROKERD_CANCELLED once nobody will read another response, so that long work can stop.
brokerd_status brokerd_responder_check(const brokerd_responder *responder);

// The caller's label for the request, which may be empty, and does not end in NUL.
brokerd_status brokerd_responder_request_id(const brokerd_responder *responder, brokerd_bytes *id);

// Frees the handle.
brokerd_status brokerd_responder_free(brokerd_responder *responder);

// Borrows `size` bytes of the arena, for a message of this queue in that envelope.
brokerd_status brokerd_queue_loan(const brokerd_queue *queue,
                                  size_t size,
                                  const brokerd_envelope *envelope,
                                  int64_t timeout_ms,
                                  brokerd_loan **loan);

// Where to write the payload, or the elements of an array. It is valid until the loan ends.
brokerd_status brokerd_loan_data(brokerd_loan *loan, void **data);

// Shortens the payload to `size` bytes, if it is longer. An array keeps its size.
brokerd_status brokerd_loan_truncate(brokerd_loan *loan, size_t size);

// Puts the payload on the queue or the topic that lent it, and ends the loan.
brokerd_status brokerd_loan_send(brokerd_loan *loan, int64_t timeout_ms);

// Returns the space of a loan that has not been sent.
brokerd_status brokerd_loan_free(brokerd_loan *loan);

// The payload, in place. It must not be written to.
brokerd_status brokerd_message_payload(const brokerd_message *message, brokerd_bytes *payload);

// The payload as a typed array, in place, or BROKERD_ENCODING if it is none.
brokerd_status brokerd_message_array(const brokerd_message *message, brokerd_array *array);

// The value of a header, which does not end in NUL, or BROKERD_NOT_FOUND.
brokerd_status brokerd_message_header(const brokerd_message *message,
                                      const char *name,
                                      brokerd_bytes *value);

// The id of one of the objects that the message keeps alive, or BROKERD_NOT_FOUND past the last.
brokerd_status brokerd_message_object(const brokerd_message *message, size_t index, uint64_t *id);

// Which attempt this is, from 1.
brokerd_status brokerd_message_attempt(const brokerd_message *message, uint32_t *attempt);

// How its producer says that the payload is to be read: one of `BROKERD_ENCODING_*`.
brokerd_status brokerd_message_encoding(const brokerd_message *message, uint64_t *encoding);

// Frees the message and its bytes.
brokerd_status brokerd_message_free(brokerd_message *message);

// Borrows `size` bytes of the arena, to fill and then seal.
brokerd_status brokerd_object_create(const brokerd_client *client,
                                     size_t size,
                                     int64_t timeout_ms,
                                     brokerd_draft **draft);

// Where to write the object's bytes. It is valid until the draft ends.
brokerd_status brokerd_draft_data(brokerd_draft *draft, void **data);

// Makes the bytes an object that any client can open by its id, and ends the draft.
brokerd_status brokerd_draft_seal(brokerd_draft *draft, brokerd_object **object);

// Returns the space of a draft that has not been sealed.
brokerd_status brokerd_draft_free(brokerd_draft *draft);

// Holds the object with this id, or gives BROKERD_STALE if it is gone.
brokerd_status brokerd_object_open(const brokerd_client *client,
                                   uint64_t id,
                                   brokerd_object **object);

// What any client of the namespace opens the object by. Rust and Python call that its handle.
brokerd_status brokerd_object_id(const brokerd_object *object, uint64_t *id);

// The object's bytes, in place. They must not be written to.
brokerd_status brokerd_object_payload(const brokerd_object *object, brokerd_bytes *payload);

// Gives up this hold.
brokerd_status brokerd_object_free(brokerd_object *object);

// Makes a poller for what has been opened through `client`.
brokerd_status brokerd_poller_open(const brokerd_client *client, brokerd_poller **poller);

// The descriptor for an event loop to watch for reading. Do not read or close it.
brokerd_status brokerd_poller_fd(brokerd_poller *poller, int *fd);

// Gives the next event, and never waits. When the descriptor is readable, call this until it gives
// BROKERD_EMPTY. Operations begin and go on only in here.
brokerd_status brokerd_poller_next(brokerd_poller *poller, brokerd_event *event);

// Begins a brokerd_queue_put() of a copy of the payload. A poller's puts on one queue keep their
// order: each starts, and its timeout too, when the one before has ended.
brokerd_status brokerd_poller_put(brokerd_poller *poller,
                                  uint64_t tag,
                                  const brokerd_queue *queue,
                                  const void *data,
                                  size_t size,
                                  const brokerd_envelope *envelope,
                                  int64_t timeout_ms);

// Begins a brokerd_queue_get().
brokerd_status brokerd_poller_get(brokerd_poller *poller,
                                  uint64_t tag,
                                  const brokerd_queue *queue,
                                  int64_t timeout_ms);

// Begins a brokerd_queue_claim().
brokerd_status brokerd_poller_claim(brokerd_poller *poller,
                                    uint64_t tag,
                                    const brokerd_queue *queue,
                                    int64_t timeout_ms);

// Begins a brokerd_handler_accept().
brokerd_status brokerd_poller_accept(brokerd_poller *poller,
                                     uint64_t tag,
                                     const brokerd_handler *handler,
                                     int64_t timeout_ms);

// Begins a brokerd_stream_get().
brokerd_status brokerd_poller_response(brokerd_poller *poller,
                                       uint64_t tag,
                                       const brokerd_stream *stream,
                                       int64_t timeout_ms);

// Gives an operation up, without an event. That loses no message. A put may or may not happen.
brokerd_status brokerd_poller_cancel(brokerd_poller *poller, uint64_t tag);

// Cancels all its operations, closes its descriptor, and frees the handle.
brokerd_status brokerd_poller_free(brokerd_poller *poller);

// Opens or creates a queue. A setting that differs from an existing queue's is BROKERD_CONFLICT.
brokerd_status brokerd_queue_open(const brokerd_client *client,
                                  const char *name,
                                  const brokerd_settings *settings,
                                  brokerd_queue **queue);

// Copies a payload into the queue, or gives BROKERD_FULL. Once this has returned, the message
// survives the death of this process.
brokerd_status brokerd_queue_put(const brokerd_queue *queue,
                                 const void *data,
                                 size_t size,
                                 const brokerd_envelope *envelope,
                                 int64_t timeout_ms);

// Puts `count` payloads in order, each in that envelope, with no other producer's between them.
// Unless it is NULL, `sent` says how many of the first went in, also after a failure.
brokerd_status brokerd_queue_put_many(const brokerd_queue *queue,
                                      const brokerd_bytes *payloads,
                                      size_t count,
                                      const brokerd_envelope *envelope,
                                      int64_t timeout_ms,
                                      size_t *sent);

// Exactly how many messages wait, delayed ones included and claimed ones not.
brokerd_status brokerd_queue_len(const brokerd_queue *queue, uint64_t *len);

// Waits until nothing is queued or claimed any more.
brokerd_status brokerd_queue_join(const brokerd_queue *queue, int64_t timeout_ms);

// Makes puts fail. Consumers drain the queue, and then get BROKERD_SHUT_DOWN.
brokerd_status brokerd_queue_shutdown(const brokerd_queue *queue);

// Opens the queue of its dead letters.
brokerd_status brokerd_queue_dead_letters(const brokerd_queue *queue, brokerd_queue **letters);

// Drops the queue's messages, frees its name, and ends the handle.
brokerd_status brokerd_queue_delete(brokerd_queue *queue);

// Frees the handle. A queue keeps its messages, and a subscription without a group ends.
brokerd_status brokerd_queue_free(brokerd_queue *queue);

// The cause of this thread's last failure, and the next step. It is never NULL, and is valid until
// the thread's next failure.
const char *brokerd_error(void);

// Removes the next message, or gives BROKERD_EMPTY. This is at most once: if this process dies, the
// message is gone.
brokerd_status brokerd_queue_get(const brokerd_queue *queue,
                                 int64_t timeout_ms,
                                 brokerd_message **message);

// Claims the next message, or gives BROKERD_EMPTY. This is at least once: unless the claim is
// acknowledged, the message goes to another consumer, also if this process is killed.
brokerd_status brokerd_queue_claim(const brokerd_queue *queue,
                                   int64_t timeout_ms,
                                   brokerd_claim **claim);

// Gets up to `count` messages into `messages`, and says in `taken` how many.
brokerd_status brokerd_queue_get_many(const brokerd_queue *queue,
                                      size_t count,
                                      const brokerd_batch *batch,
                                      int64_t timeout_ms,
                                      brokerd_message **messages,
                                      size_t *taken);

// Claims up to `count` messages into `claims`, and says in `taken` how many.
brokerd_status brokerd_queue_claim_many(const brokerd_queue *queue,
                                        size_t count,
                                        const brokerd_batch *batch,
                                        int64_t timeout_ms,
                                        brokerd_claim **claims,
                                        size_t *taken);

// Opens a topic. Unless `history` is 0, each new subscription begins with so many past messages.
brokerd_status brokerd_topic_open(const brokerd_client *client,
                                  const char *name,
                                  uint64_t history,
                                  brokerd_topic **topic);

// Publishes to all subscriptions at once, when each that blocks has room.
brokerd_status brokerd_topic_publish(const brokerd_topic *topic,
                                     const void *data,
                                     size_t size,
                                     const brokerd_envelope *envelope,
                                     int64_t timeout_ms);

// Borrows `size` bytes of the arena. Sending the loan publishes it.
brokerd_status brokerd_topic_loan(const brokerd_topic *topic,
                                  size_t size,
                                  const brokerd_envelope *envelope,
                                  int64_t timeout_ms,
                                  brokerd_loan **loan);

// Opens a queue for what is published from now on. All who name the same `group` share one, which
// lasts until it is deleted. With NULL, the subscription is this handle's alone.
brokerd_status brokerd_topic_subscribe(const brokerd_topic *topic,
                                       const char *group,
                                       const brokerd_settings *settings,
                                       brokerd_queue **queue);

// Frees the handle. Subscriptions go on.
brokerd_status brokerd_topic_free(brokerd_topic *topic);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BROKERD_H */

/* Made by generate-header from sources with the checksum 3849444291. */
