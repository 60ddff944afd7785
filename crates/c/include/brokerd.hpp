// libbrokerd for C++17. Each class owns one handle of brokerd.h, whose comments and rules apply.
//
// Objects move and do not copy, and their destructors free what they hold. A failure throws
// brokerd::Error. The `try_` forms give false or nothing where time has run out.

#ifndef BROKERD_HPP
#define BROKERD_HPP

#include <brokerd.h>

#include <chrono>
#include <iterator>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace brokerd {

// A failure. `what()` has its cause and the next step.
class Error : public std::runtime_error {
 public:
  Error(brokerd_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  brokerd_status status() const noexcept { return status_; }

 private:
  brokerd_status status_;
};

// How long to wait: any std::chrono duration, which is rounded up to milliseconds, or for ever.
struct Timeout {
  constexpr Timeout() = default;
  template <class Rep, class Period>
  constexpr Timeout(std::chrono::duration<Rep, Period> time) {
    const std::chrono::duration<double, std::milli> exact = time;
    if (exact.count() <= 0) {
      ms = 0;
    } else if (exact.count() < 1e12) {
      ms = std::chrono::ceil<std::chrono::milliseconds>(time).count();
    }
  }
  int64_t ms = BROKERD_FOREVER;
};

inline constexpr Timeout forever{};
inline constexpr Timeout no_wait{std::chrono::milliseconds(0)};

namespace detail {

// Whether its bytes are more than the address of something else.
template <class T>
constexpr bool is_plain = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> &&
                          !std::is_same_v<T, std::string_view> &&
                          !std::is_base_of_v<brokerd_bytes, T>;

}  // namespace detail

// Bytes that belong to something else: text, or a contiguous container of plain values.
struct Bytes : brokerd_bytes {
  Bytes(const void* first, size_t count) : brokerd_bytes{first, count} {}
  Bytes(brokerd_bytes bytes) : brokerd_bytes(bytes) {}
  Bytes(const char* text) : Bytes(std::string_view(text)) {}
  // A buffer may be text or not, so give its size.
  template <size_t N>
  Bytes(char (&)[N]) = delete;
  Bytes(std::nullptr_t) = delete;
  template <class Container, class Value = typename Container::value_type,
            class = std::enable_if_t<detail::is_plain<Value>>>
  Bytes(const Container& values) : Bytes(std::data(values), std::size(values) * sizeof(Value)) {}

  std::string_view text() const { return {static_cast<const char*>(data), size}; }
};

// The name that NumPy has for a type of number, such as "<f4".
template <class T>
std::string dtype() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "an array's elements are numbers");
  const char order = sizeof(T) == 1 ? '|' : __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? '>' : '<';
  const char kind = std::is_same_v<T, bool>       ? 'b'
                    : std::is_floating_point_v<T> ? 'f'
                    : std::is_signed_v<T>         ? 'i'
                                                  : 'u';
  return {order, kind, static_cast<char>('0' + sizeof(T))};
}

// The elements of a typed array, which belong to its message.
template <class T>
struct Array {
  const T* data;
  size_t size;
  std::vector<size_t> shape;

  // The elements alone, to send them on.
  Bytes bytes() const { return {data, size * sizeof(T)}; }
  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  const T& operator[](size_t index) const { return data[index]; }
};

namespace detail {

[[noreturn]] inline void fail(brokerd_status status) { throw Error(status, brokerd_error()); }

inline void check(brokerd_status status) {
  if (status != BROKERD_OK) fail(status);
}

// C would cut it off at a NUL.
inline const char* c_text(const std::string& text) {
  if (text.find('\0') == std::string::npos) return text.c_str();
  throw Error(BROKERD_INVALID, "the text has a NUL after \"" + std::string(text.c_str()) +
                                   "\"; remove it, or send such bytes as a payload");
}

// False for the one failure that is `expected`.
inline bool succeeds(brokerd_status status, brokerd_status expected) {
  if (status != expected) check(status);
  return status == BROKERD_OK;
}

// What a function stores at its last argument.
template <class T, class Function, class... Arguments>
T result(Function function, Arguments... arguments) {
  T value;
  check(function(arguments..., &value));
  return value;
}

// Options with their size set, and all else at its default.
template <class T>
struct Options : T {
  Options() : T{} { this->struct_size = sizeof(T); }
};

template <class T, brokerd_status (*Free)(T*)>
class Handle {
 public:
  Handle() = default;
  // Takes over a handle of the C library.
  explicit Handle(T* handle) noexcept : handle_(handle) {}
  Handle(Handle&& other) noexcept : handle_(other.detach()) {}
  Handle& operator=(Handle&& other) noexcept {
    Free(std::exchange(handle_, other.detach()));
    return *this;
  }
  ~Handle() {
    if (handle_) Free(handle_);
  }

  // False once it has been moved, sent or settled.
  explicit operator bool() const noexcept { return handle_ != nullptr; }
  // The handle, for the C library.
  T* raw() const noexcept { return handle_; }
  // Leaves it to the caller to free the handle.
  T* detach() noexcept { return std::exchange(handle_, nullptr); }

 private:
  T* handle_ = nullptr;
};

// What messages and claims have in common. Views last as long as their message.
template <class Self>
class Readable {
 public:
  Bytes payload() const& { return result<brokerd_bytes>(brokerd_message_payload, message()); }
  std::string_view text() const& { return payload().text(); }
  uint32_t attempt() const { return result<uint32_t>(brokerd_message_attempt, message()); }
  uint64_t encoding() const { return result<uint64_t>(brokerd_message_encoding, message()); }
  uint64_t object_id(size_t index) const {
    return result<uint64_t>(brokerd_message_object, message(), index);
  }

  std::optional<std::string_view> header(const std::string& name) const& {
    brokerd_bytes value;
    if (!succeeds(brokerd_message_header(message(), c_text(name), &value), BROKERD_NOT_FOUND)) {
      return std::nullopt;
    }
    return Bytes(value).text();
  }

  template <class T>
  Array<T> array() const& {
    const auto found = result<brokerd_array>(brokerd_message_array, message());
    if (dtype<T>() != found.dtype) {
      throw Error(BROKERD_ENCODING,
                  std::string("the array's elements are ") + found.dtype + ", not " + dtype<T>());
    }
    return {static_cast<const T*>(found.elements.data), found.elements.size / sizeof(T),
            {found.shape, found.shape + found.dimensions}};
  }

  // A view of a temporary would outlive its bytes. Give the message a name first.
  void payload() const&& = delete;
  void text() const&& = delete;
  void header(const std::string&) const&& = delete;
  template <class T>
  void array() const&& = delete;

 private:
  const brokerd_message* message() const { return static_cast<const Self*>(this)->raw_message(); }
};

}  // namespace detail

using ConnectOptions = detail::Options<brokerd_connect_options>;
using Settings = detail::Options<brokerd_settings>;
using Batch = detail::Options<brokerd_batch>;

// Everything about a message but its payload.
class Envelope {
 public:
  Envelope& header(std::string name, std::string value) {
    headers_.emplace_back(std::move(name), std::move(value));
    return changed();
  }
  // Makes the payload the elements of a typed array.
  template <class T>
  Envelope& array(std::vector<size_t> shape) {
    return array(dtype<T>(), std::move(shape));
  }
  Envelope& array(std::string type, std::vector<size_t> shape) {
    dtype_ = std::move(type);
    shape_ = std::move(shape);
    return changed();
  }
  Envelope& containing(uint64_t object_id) {
    objects_.push_back(object_id);
    return changed();
  }
  Envelope& priority(int64_t priority) {
    plain_.priority = priority;
    return changed();
  }
  Envelope& delay(std::chrono::milliseconds delay) {
    plain_.delay_ms = static_cast<uint64_t>(Timeout(delay).ms);
    return changed();
  }
  Envelope& ttl(std::chrono::milliseconds ttl) {
    plain_.ttl_ms = ttl.count() > 0 ? static_cast<uint64_t>(ttl.count()) : 1;
    return changed();
  }
  Envelope& encoding(uint64_t encoding) {
    plain_.encoding = encoding;
    return changed();
  }

  // Calls `use` with the envelope as C has it.
  template <class Use>
  auto with_raw(Use use) const {
    if (is_empty_) return use(static_cast<const brokerd_envelope*>(nullptr));
    std::vector<brokerd_header> headers;
    for (const auto& [name, value] : headers_) {
      headers.push_back({detail::c_text(name), detail::c_text(value)});
    }
    brokerd_envelope raw = plain_;
    raw.dtype = dtype_.empty() ? nullptr : detail::c_text(dtype_);
    raw.shape = shape_.data();
    raw.dimensions = shape_.size();
    raw.headers = headers.data();
    raw.header_count = headers.size();
    raw.objects = objects_.data();
    raw.object_count = objects_.size();
    return use(&std::as_const(raw));
  }

 private:
  Envelope& changed() {
    is_empty_ = false;
    return *this;
  }

  bool is_empty_ = true;
  detail::Options<brokerd_envelope> plain_;
  std::string dtype_;
  std::vector<size_t> shape_;
  std::vector<std::pair<std::string, std::string>> headers_;
  std::vector<uint64_t> objects_;
};

// The envelope of plain bytes, made once so that a put need not.
inline const Envelope& plain() {
  static const Envelope envelope;
  return envelope;
}

class Message : public detail::Handle<brokerd_message, brokerd_message_free>,
                public detail::Readable<Message> {
 public:
  using Handle::Handle;
  const brokerd_message* raw_message() const noexcept { return raw(); }
};

// If it is destroyed unsettled, as by an exception, its message is retried.
class Claim : public detail::Handle<brokerd_claim, brokerd_claim_free>,
              public detail::Readable<Claim> {
 public:
  using Handle::Handle;
  const brokerd_message* raw_message() const noexcept { return brokerd_claim_message(raw()); }

  void ack() { detail::check(brokerd_claim_ack(detach())); }
  void retry(std::chrono::milliseconds delay = {}) {
    detail::check(brokerd_claim_retry(detach(), static_cast<uint64_t>(Timeout(delay).ms)));
  }
  void reject(const std::string& reason) {
    const char* text = detail::c_text(reason);
    detail::check(brokerd_claim_reject(detach(), text));
  }
  void release() { detail::check(brokerd_claim_release(detach())); }
  void extend(std::chrono::milliseconds deadline) {
    detail::check(brokerd_claim_extend(raw(), static_cast<uint64_t>(Timeout(deadline).ms)));
  }
};

// If it is destroyed unsent, its space returns to the arena.
class Loan : public detail::Handle<brokerd_loan, brokerd_loan_free> {
 public:
  using Handle::Handle;

  template <class T = unsigned char>
  T* data() & {
    return static_cast<T*>(detail::result<void*>(brokerd_loan_data, raw()));
  }
  void truncate(size_t size) { detail::check(brokerd_loan_truncate(raw(), size)); }
  void send(Timeout timeout = forever) { detail::check(brokerd_loan_send(detach(), timeout.ms)); }
};

class Queue : public detail::Handle<brokerd_queue, brokerd_queue_free> {
 public:
  using Handle::Handle;

  void put(Bytes payload, const Envelope& envelope = plain(), Timeout timeout = forever) const {
    detail::check(offer(payload, envelope, timeout));
  }
  [[nodiscard]] bool try_put(Bytes payload, const Envelope& envelope = plain(),
                             Timeout timeout = no_wait) const {
    return detail::succeeds(offer(payload, envelope, timeout), BROKERD_FULL);
  }
  // Returns how many of the first went in, which is fewer than all if the queue was full.
  size_t put_many(const std::vector<Bytes>& payloads, const Envelope& envelope = plain(),
                  Timeout timeout = forever) const {
    const std::vector<brokerd_bytes> list(payloads.begin(), payloads.end());
    size_t sent;
    const auto status = envelope.with_raw([&](auto it) {
      return brokerd_queue_put_many(raw(), list.data(), list.size(), it, timeout.ms, &sent);
    });
    detail::succeeds(status, BROKERD_FULL);
    return sent;
  }
  Loan loan(size_t size, const Envelope& envelope = plain(), Timeout timeout = forever) const {
    return Loan(envelope.with_raw([&](auto it) {
      return detail::result<brokerd_loan*>(brokerd_queue_loan, raw(), size, it, timeout.ms);
    }));
  }

  Message get(Timeout timeout = forever) const {
    return Message(detail::result<brokerd_message*>(brokerd_queue_get, raw(), timeout.ms));
  }
  Claim claim(Timeout timeout = forever) const {
    return Claim(detail::result<brokerd_claim*>(brokerd_queue_claim, raw(), timeout.ms));
  }
  std::optional<Message> try_get(Timeout timeout = no_wait) const {
    return try_take<Message, brokerd_message>(brokerd_queue_get, timeout);
  }
  std::optional<Claim> try_claim(Timeout timeout = no_wait) const {
    return try_take<Claim, brokerd_claim>(brokerd_queue_claim, timeout);
  }
  std::vector<Message> get_many(size_t count, const Batch& batch = {},
                                Timeout timeout = forever) const {
    return take_many<Message, brokerd_message>(brokerd_queue_get_many, count, batch, timeout);
  }
  std::vector<Claim> claim_many(size_t count, const Batch& batch = {},
                                Timeout timeout = forever) const {
    return take_many<Claim, brokerd_claim>(brokerd_queue_claim_many, count, batch, timeout);
  }

  uint64_t len() const { return detail::result<uint64_t>(brokerd_queue_len, raw()); }
  void join(Timeout timeout = forever) const {
    detail::check(brokerd_queue_join(raw(), timeout.ms));
  }
  void shutdown() const { detail::check(brokerd_queue_shutdown(raw())); }
  Queue dead_letters() const {
    return Queue(detail::result<brokerd_queue*>(brokerd_queue_dead_letters, raw()));
  }
  // This is `delete` in the other languages.
  void remove() { detail::check(brokerd_queue_delete(detach())); }

 private:
  brokerd_status offer(Bytes payload, const Envelope& envelope, Timeout timeout) const {
    return envelope.with_raw([&](auto it) {
      return brokerd_queue_put(raw(), payload.data, payload.size, it, timeout.ms);
    });
  }

  template <class Owner, class T, class Take>
  std::optional<Owner> try_take(Take take, Timeout timeout) const {
    T* taken;
    if (!detail::succeeds(take(raw(), timeout.ms, &taken), BROKERD_EMPTY)) return std::nullopt;
    return Owner(taken);
  }

  template <class Owner, class T, class Take>
  std::vector<Owner> take_many(Take take, size_t count, const Batch& batch, Timeout timeout) const {
    std::vector<T*> handles(count);
    // Nothing may throw between the call and the handles' having owners.
    std::vector<Owner> owners;
    owners.reserve(count);
    handles.resize(detail::result<size_t>(take, raw(), count, &batch, timeout.ms, handles.data()));
    for (T* handle : handles) owners.emplace_back(handle);
    return owners;
  }
};

class Topic : public detail::Handle<brokerd_topic, brokerd_topic_free> {
 public:
  using Handle::Handle;

  void publish(Bytes payload, const Envelope& envelope = plain(), Timeout timeout = forever) const {
    detail::check(envelope.with_raw([&](auto it) {
      return brokerd_topic_publish(raw(), payload.data, payload.size, it, timeout.ms);
    }));
  }
  Loan loan(size_t size, const Envelope& envelope = plain(), Timeout timeout = forever) const {
    return Loan(envelope.with_raw([&](auto it) {
      return detail::result<brokerd_loan*>(brokerd_topic_loan, raw(), size, it, timeout.ms);
    }));
  }
  Queue subscribe(const Settings& settings = {}) const { return open(nullptr, settings); }
  Queue subscribe_group(const std::string& group, const Settings& settings = {}) const {
    return open(detail::c_text(group), settings);
  }

 private:
  Queue open(const char* group, const Settings& settings) const {
    return Queue(detail::result<brokerd_queue*>(brokerd_topic_subscribe, raw(), group, &settings));
  }
};

class Object : public detail::Handle<brokerd_object, brokerd_object_free> {
 public:
  using Handle::Handle;

  uint64_t id() const { return detail::result<uint64_t>(brokerd_object_id, raw()); }
  Bytes payload() const& { return detail::result<brokerd_bytes>(brokerd_object_payload, raw()); }
  void payload() const&& = delete;
};

class Draft : public detail::Handle<brokerd_draft, brokerd_draft_free> {
 public:
  using Handle::Handle;

  template <class T = unsigned char>
  T* data() & {
    return static_cast<T*>(detail::result<void*>(brokerd_draft_data, raw()));
  }
  Object seal() { return Object(detail::result<brokerd_object*>(brokerd_draft_seal, detach())); }
};

// Destroying it cancels its call.
class Stream : public detail::Handle<brokerd_stream, brokerd_stream_free> {
 public:
  using Handle::Handle;

  // The next response, or nothing once the last has come or the call's failure has been thrown.
  std::optional<Message> get(Timeout timeout = forever) const {
    Message next(detail::result<brokerd_message*>(brokerd_stream_get, raw(), timeout.ms));
    if (!next) return std::nullopt;
    return next;
  }
  void cancel() const { detail::check(brokerd_stream_cancel(raw())); }
};

// If it is destroyed before its call's end, the caller gets BROKERD_WORKER_LOST.
class Responder : public detail::Handle<brokerd_responder, brokerd_responder_free> {
 public:
  using Handle::Handle;

  void send(Bytes payload, const Envelope& envelope = plain(), Timeout timeout = forever) const {
    detail::check(respond(brokerd_responder_send, payload, envelope, timeout));
  }
  [[nodiscard]] bool try_send(Bytes payload, const Envelope& envelope = plain(),
                              Timeout timeout = no_wait) const {
    return detail::succeeds(respond(brokerd_responder_send, payload, envelope, timeout),
                            BROKERD_FULL);
  }
  void reply(Bytes payload, const Envelope& envelope = plain(), Timeout timeout = forever) const {
    detail::check(respond(brokerd_responder_reply, payload, envelope, timeout));
  }
  void end() const { detail::check(brokerd_responder_end(raw())); }
  void fail(const std::string& message) const {
    detail::check(brokerd_responder_fail(raw(), detail::c_text(message)));
  }
  bool is_cancelled() const {
    return !detail::succeeds(brokerd_responder_check(raw()), BROKERD_CANCELLED);
  }
  std::string request_id() const {
    return std::string(
        Bytes(detail::result<brokerd_bytes>(brokerd_responder_request_id, raw())).text());
  }

 private:
  template <class Send>
  brokerd_status respond(Send how, Bytes payload, const Envelope& envelope, Timeout timeout) const {
    return envelope.with_raw(
        [&](auto it) { return how(raw(), payload.data, payload.size, it, timeout.ms); });
  }
};

// A call that a handler has begun.
struct Call {
  Message request;
  Responder responder;
};

class Handler : public detail::Handle<brokerd_handler, brokerd_handler_free> {
 public:
  using Handle::Handle;

  Call accept(Timeout timeout = forever) const {
    brokerd_message* request;
    const auto responder =
        detail::result<brokerd_responder*>(brokerd_handler_accept, raw(), timeout.ms, &request);
    return {Message(request), Responder(responder)};
  }
  std::vector<Call> accept_many(size_t count, std::chrono::microseconds delay = {},
                                Timeout timeout = forever) const {
    std::vector<brokerd_message*> requests(count);
    std::vector<brokerd_responder*> responders(count);
    std::vector<Call> calls;
    calls.reserve(count);
    const auto delay_us = static_cast<uint64_t>(delay.count() > 0 ? delay.count() : 0);
    const auto taken = detail::result<size_t>(brokerd_handler_accept_many, raw(), count, delay_us,
                                              timeout.ms, requests.data(), responders.data());
    for (size_t index = 0; index < taken; ++index) {
      calls.push_back({Message(requests[index]), Responder(responders[index])});
    }
    return calls;
  }
  void retire() const { detail::check(brokerd_handler_retire(raw())); }
};

// The end of one of a poller's operations. What it has not brought is false.
struct Event {
  uint64_t tag;
  std::optional<Error> error;
  Message message;
  Claim claim;
  Responder responder;
};

class Poller : public detail::Handle<brokerd_poller, brokerd_poller_free> {
 public:
  using Handle::Handle;

  int fd() { return detail::result<int>(brokerd_poller_fd, raw()); }
  // When the descriptor is readable, call this until it gives nothing.
  std::optional<Event> next() {
    brokerd_event it;
    if (!detail::succeeds(brokerd_poller_next(raw(), &it), BROKERD_EMPTY)) return std::nullopt;
    Event event{it.tag, {}, Message(it.message), Claim(it.claim), Responder(it.responder)};
    if (it.status != BROKERD_OK) event.error.emplace(it.status, brokerd_error());
    return event;
  }

  void put(uint64_t tag, const Queue& queue, Bytes payload, const Envelope& envelope = plain(),
           Timeout timeout = forever) {
    detail::check(envelope.with_raw([&](auto it) {
      return brokerd_poller_put(raw(), tag, queue.raw(), payload.data, payload.size, it,
                                timeout.ms);
    }));
  }
  void get(uint64_t tag, const Queue& queue, Timeout timeout = forever) {
    detail::check(brokerd_poller_get(raw(), tag, queue.raw(), timeout.ms));
  }
  void claim(uint64_t tag, const Queue& queue, Timeout timeout = forever) {
    detail::check(brokerd_poller_claim(raw(), tag, queue.raw(), timeout.ms));
  }
  void accept(uint64_t tag, const Handler& handler, Timeout timeout = forever) {
    detail::check(brokerd_poller_accept(raw(), tag, handler.raw(), timeout.ms));
  }
  void response(uint64_t tag, const Stream& stream, Timeout timeout = forever) {
    detail::check(brokerd_poller_response(raw(), tag, stream.raw(), timeout.ms));
  }
  void cancel(uint64_t tag) { detail::check(brokerd_poller_cancel(raw(), tag)); }
};

// The terms of a call.
struct CallOptions {
  Envelope envelope;
  std::string request_id;
  // How long the request waits while the service has no handler. Five seconds if this is zero.
  uint64_t handler_wait_ms = 0;
};

class Client : public detail::Handle<brokerd_client, brokerd_client_free> {
 public:
  using Handle::Handle;

  static Client connect(const ConnectOptions& options = {}) {
    return Client(detail::result<brokerd_client*>(brokerd_connect, &options));
  }

  Queue queue(const std::string& name, const Settings& settings = {}) const {
    return Queue(
        detail::result<brokerd_queue*>(brokerd_queue_open, raw(), detail::c_text(name), &settings));
  }
  Topic topic(const std::string& name, uint64_t history = 0) const {
    return Topic(
        detail::result<brokerd_topic*>(brokerd_topic_open, raw(), detail::c_text(name), history));
  }
  Draft create_object(size_t size, Timeout timeout = forever) const {
    return Draft(detail::result<brokerd_draft*>(brokerd_object_create, raw(), size, timeout.ms));
  }
  Object object(uint64_t id) const {
    return Object(detail::result<brokerd_object*>(brokerd_object_open, raw(), id));
  }
  Handler handler(const std::string& service) const {
    return Handler(
        detail::result<brokerd_handler*>(brokerd_handler_open, raw(), detail::c_text(service)));
  }
  Message call(const std::string& service, Bytes request, Timeout timeout = forever,
               const CallOptions& options = {}) const {
    return Message(send<brokerd_message>(brokerd_call, service, request, timeout, options));
  }
  Stream stream(const std::string& service, Bytes request, Timeout timeout = forever,
                const CallOptions& options = {}) const {
    return Stream(send<brokerd_stream>(brokerd_stream_open, service, request, timeout, options));
  }
  Poller poller() const {
    return Poller(detail::result<brokerd_poller*>(brokerd_poller_open, raw()));
  }
  void close() const { detail::check(brokerd_client_close(raw())); }

 private:
  template <class T, class Send>
  T* send(Send how, const std::string& service, Bytes request, Timeout timeout,
          const CallOptions& options) const {
    return options.envelope.with_raw([&](auto envelope) {
      detail::Options<brokerd_call_options> terms;
      terms.envelope = envelope;
      terms.request_id = detail::c_text(options.request_id);
      terms.handler_wait_ms = options.handler_wait_ms;
      return detail::result<T*>(how, raw(), detail::c_text(service), request.data, request.size,
                                &terms, timeout.ms);
    });
  }
};

}  // namespace brokerd

#endif  // BROKERD_HPP
