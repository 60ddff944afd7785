// A camera that draws its frames in the arena, where frames.py reads them as NumPy arrays.
//
//   c++ -std=c++17 frames.cpp $(pkg-config --cflags --libs brokerd) -o frames
//   ./frames & python frames.py

#include <brokerd.hpp>
#include <iostream>

constexpr size_t frame_count = 30, height = 480, width = 640, channels = 3;

int main() {
  try {
    brokerd::Settings bounded;
    bounded.max_items = 4;
    const auto frames = brokerd::Client::connect().queue("camera", bounded);
    const auto image = brokerd::Envelope().array<uint8_t>({height, width, channels});

    for (size_t number = 0; number < frame_count; ++number) {
      auto loan = frames.loan(height * width * channels, image);
      uint8_t* pixel = loan.data();
      for (size_t row = 0; row < height; ++row) {
        for (size_t column = 0; column < width; ++column) {
          for (size_t value : {number, row, column}) *pixel++ = static_cast<uint8_t>(value);
        }
      }
      loan.send();
    }
  } catch (const brokerd::Error& error) {
    std::cerr << "frames: " << error.what() << '\n';
    return 1;
  }
}
