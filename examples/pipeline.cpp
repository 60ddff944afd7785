// A pipeline: one thread loans frames, and a worker claims them and asks a service for their means.
// The stages could as well be processes.
//
//   c++ -std=c++17 pipeline.cpp $(pkg-config --cflags --libs brokerd) -o pipeline && ./pipeline

#include <unistd.h>

#include <algorithm>
#include <brokerd.hpp>
#include <future>
#include <iostream>
#include <numeric>

using namespace std::chrono_literals;

constexpr size_t frame_count = 50, height = 240, width = 320;
constexpr auto patience = 30s;

void produce(const brokerd::Queue& frames) {
  const auto envelope = brokerd::Envelope().array<float>({height, width});
  for (size_t number = 0; number < frame_count; ++number) {
    auto loan = frames.loan(height * width * sizeof(float), envelope, patience);
    std::fill_n(loan.data<float>(), height * width, static_cast<float>(number));  // in place
    loan.send(patience);
  }
}

// Answers each row of numbers with its mean.
void serve(const brokerd::Handler& handler) {
  for (size_t served = 0; served < frame_count; ++served) {
    const auto [request, responder] = handler.accept(patience);
    const auto row = request.array<float>();
    const double sum = std::accumulate(row.begin(), row.end(), 0.0);
    responder.reply(std::to_string(sum / static_cast<double>(row.size)));
  }
}

bool run() {
  const auto client = brokerd::Client::connect();
  const auto name = "pipeline-" + std::to_string(getpid());
  brokerd::Settings bounded;
  bounded.max_items = 4;
  auto frames = client.queue(name, bounded);
  const auto handler = client.handler(name);

  auto producer = std::async(std::launch::async, [&] { produce(frames); });
  auto server = std::async(std::launch::async, [&] { serve(handler); });

  brokerd::CallOptions as_row;
  as_row.envelope.array<float>({width});
  size_t right = 0;
  for (size_t number = 0; number < frame_count; ++number) {
    auto claim = frames.claim(patience);  // an exception from here on has the frame retried
    const auto frame = claim.array<float>();
    const auto mean = client.call(name, {frame.data, width * sizeof(float)}, patience, as_row);
    right += mean.text() == std::to_string(static_cast<double>(number));
    claim.ack();
  }
  producer.get();
  server.get();
  frames.remove();
  std::cout << right << " of " << frame_count << " means are right\n";
  return right == frame_count;
}

int main() {
  try {
    return run() ? 0 : 1;
  } catch (const brokerd::Error& error) {
    std::cerr << "pipeline: " << error.what() << '\n';
    return 1;
  }
}
