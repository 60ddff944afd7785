// The C++ wrapper, against the daemon at BROKERD_SOCKET.

#include "check.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <brokerd.hpp>

using namespace brokerd;
using namespace std::chrono_literals;

constexpr auto deadline = std::chrono::milliseconds(DEADLINE_MS);

template <class... T>
constexpr bool only_move = ((std::is_nothrow_move_constructible_v<T> &&
                             std::is_nothrow_move_assignable_v<T> &&
                             !std::is_copy_constructible_v<T> && !std::is_copy_assignable_v<T>) &&
                            ...);
static_assert(only_move<Loan, Message, Claim, Client, Queue, Topic, Draft, Object, Stream, Handler,
                        Responder, Poller>);

template <class T, class = void>
constexpr bool has_view = false;
template <class T>
constexpr bool has_view<T, std::void_t<decltype(std::declval<T>().text())>> = true;
static_assert(has_view<Message&> && !has_view<Message> && !has_view<Claim>);

template <class... T>
constexpr bool no_payloads = (!std::is_convertible_v<std::vector<T>, Bytes> && ...);
static_assert(no_payloads<Bytes, std::string_view, const char*> && !no_payloads<float>);

static_assert(Timeout(1us).ms == 1 && Timeout(-1s).ms == 0 && Timeout(1.5s).ms == 1500);
static_assert(Timeout(std::chrono::hours::max()).ms == BROKERD_FOREVER);

template <class Action>
bool throws(brokerd_status status, const char* words, Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.status() == status && strstr(error.what(), words);
  }
  return false;
}

template <class T>
std::string text(const T& message) {
  return std::string(message.text());
}

SCENARIO(objects_clean_up_after_themselves) {
  const auto queue = Client::connect().queue("q");
  // Together these would overflow the arena.
  Message kept;
  for (int round = 0; round < 40; ++round) {
    queue.loan(16 * MIB, plain(), no_wait);
    queue.loan(16 * MIB, plain(), no_wait).send();
    kept = queue.get(deadline);
  }
  CHECK(kept.payload().size == 16 * MIB);

  queue.put("job");
  CHECK(throws(BROKERD_EMPTY, "\"q\"", [&] {
    const auto claim = queue.claim();
    queue.get(no_wait);
  }));
  auto claim = queue.claim(deadline);
  auto moved = std::move(claim);
  CHECK(!claim && moved.attempt() == 2 && moved.text() == "job");
  moved.ack();
  CHECK(!moved && throws(BROKERD_INVALID, "`claim`", [&] { moved.ack(); }));
  queue.join(deadline);
}

SCENARIO(queues_have_all_their_forms) {
  Settings settings;
  settings.max_items = 3;
  settings.order = BROKERD_ORDER_PRIORITY;
  auto queue = Client::connect().queue("q", settings);
  CHECK(!queue.try_get() && !queue.try_claim(1ms));
  CHECK(queue.put_many({"a", std::string("b")}) == 2);
  CHECK(queue.try_put("c", Envelope().priority(-1).header("from", "ada").ttl(1h)));
  CHECK(!queue.try_put("d") && queue.put_many({"d"}, plain(), no_wait) == 0 && queue.len() == 3);

  auto urgent = queue.try_claim();
  CHECK(urgent->header("from") == "ada" && !urgent->header("to"));
  urgent->extend(deadline);
  urgent->release();
  queue.claim().retry();
  queue.claim_many(1).at(0).reject("no");
  CHECK(text(queue.dead_letters().get(deadline)) == "c");
  const auto rest = queue.get_many(5);
  CHECK(rest.size() == 2 && rest[1].text() == "b");

  queue.put("later", Envelope().delay(1h));
  CHECK(!queue.try_get());
  queue.shutdown();
  CHECK(throws(BROKERD_SHUT_DOWN, "", [&] { (void)queue.try_put("e"); }));
  queue.remove();
}

SCENARIO(topics_carry_arrays_and_objects) {
  const auto client = Client::connect();
  const auto topic = client.topic("t");
  const auto alone = topic.subscribe(), group = topic.subscribe_group("g");
  auto draft = client.create_object(MIB);
  std::fill_n(draft.data<char>(), MIB, 'w');
  topic.publish(std::array<double, 2>{1.5, -2},
                Envelope().array<double>({1, 2}).containing(draft.seal().id()));

  const auto message = alone.get(deadline);
  const auto array = message.array<double>();
  CHECK(array.size == 2 && array[1] == -2 && array.shape == std::vector<size_t>({1, 2}));
  CHECK(throws(BROKERD_ENCODING, "f8, not", [&] { message.array<int64_t>(); }));
  const auto object = client.object(message.object_id(0));
  CHECK(object.payload().text().back() == 'w');

  auto loan = topic.loan(MIB, Envelope().encoding(BROKERD_ENCODING_MSGPACK));
  *loan.data() = 7;
  loan.truncate(1);
  loan.send(deadline);
  group.get(deadline);
  const auto small = group.get(deadline);
  CHECK(small.text() == "\7" && small.encoding() == BROKERD_ENCODING_MSGPACK);
}

static Event await_event(Poller& poller) {
  for (pollfd watched{poller.fd(), POLLIN, 0};;) {
    CHECK(poll(&watched, 1, DEADLINE_MS) == 1);
    if (auto event = poller.next()) return std::move(*event);
  }
}

SCENARIO(calls_and_pollers_work_together) {
  const auto client = Client::connect();
  const auto handler = client.handler("s");
  auto poller = client.poller();
  CallOptions options;
  options.request_id = "label";
  const auto stream = client.stream("s", "ping", deadline, options);
  poller.accept(1, handler);
  const auto call = await_event(poller);
  CHECK(call.tag == 1 && call.message.text() == "ping" && call.responder.request_id() == "label");
  CHECK(!call.responder.is_cancelled());
  CHECK(call.responder.try_send("pong"));
  call.responder.end();
  poller.response(2, stream);
  CHECK(text(await_event(poller).message) == "pong" && !stream.get());

  const auto failing = client.stream("s", "");
  handler.accept_many(4).at(0).responder.fail("as asked");
  CHECK(throws(BROKERD_HANDLER_FAILED, "as asked", [&] { failing.get(); }));

  const auto queue = client.queue("q");
  poller.get(3, queue, 1ms);
  CHECK(await_event(poller).error->status() == BROKERD_EMPTY);
  poller.get(4, queue);
  poller.cancel(4);
  poller.put(5, queue, "job");
  CHECK(!await_event(poller).error);
  poller.claim(6, queue);
  CHECK(text(await_event(poller).claim) == "job");
}

SCENARIO(a_poller_keeps_the_order_of_its_puts) {
  const auto client = Client::connect();
  const auto queue = client.queue("q");
  auto poller = client.poller();
  const auto payload = [](int tag) { return std::string(tag % 2 ? 1 : 100000, char(tag)); };
  for (int tag = 0; tag < 10; tag++) poller.put(tag, queue, payload(tag));
  poller.cancel(0);
  poller.cancel(5);
  for (int tag : {1, 2, 3, 4, 6, 7, 8, 9}) CHECK(await_event(poller).tag == uint64_t(tag));
  for (int tag : {1, 2, 3, 4, 6, 7, 8, 9}) CHECK(text(queue.get()) == payload(tag));
}

SCENARIO(text_is_never_cut_off_and_an_array_can_be_sent_on) {
  const auto client = Client::connect();
  const auto queue = client.queue("q");
  const std::string cut("q\0more", 6);
  CHECK(throws(BROKERD_INVALID, "NUL", [&] { client.queue(cut); }));
  CHECK(throws(BROKERD_INVALID, "NUL", [&] { queue.put("", Envelope().header("a", cut)); }));

  queue.put(std::vector<double>{1, 2}, Envelope().array<double>({2}));
  const auto first = queue.get();
  const auto array = first.array<double>();
  queue.put(array.bytes(), Envelope().array<double>(array.shape));
  const auto second = queue.get();
  CHECK(second.array<double>()[1] == 2);
}

int main(int argc, char** argv) {
  RUN(objects_clean_up_after_themselves);
  RUN(queues_have_all_their_forms);
  RUN(topics_carry_arrays_and_objects);
  RUN(calls_and_pollers_work_together);
  RUN(a_poller_keeps_the_order_of_its_puts);
  RUN(text_is_never_cut_off_and_an_array_can_be_sent_on);
  return 2;
}
