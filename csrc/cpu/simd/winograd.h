// The three transforms of cpu/winograd.h. Only matmul.cc includes this.
#pragma once

#include "cpu/simd/few_rows.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

// Each lane holds two neighbouring bf16 numbers.
ORTWELD_INLINE Words load_pairs(const uint16_t* from) {
  Words pairs;
  memcpy(&pairs, from, sizeof(pairs));
  return pairs;
}

ORTWELD_INLINE Vector half_of(Words pairs, int k) {
  return Vector(k == 0 ? pairs << 16 : pairs & 0xffff0000);
}

struct Line {
  Vector at[4];
};

ORTWELD_INLINE Line spread_taps(Vector a, Vector b, Vector c) {
  const Vector ends = (a + c) * 0.5f;
  return {a, ends + b * 0.5f, ends - b * 0.5f, c};
}

ORTWELD_INLINE Line spread_pixels(Vector a, Vector b, Vector c, Vector d) {
  return {a - c, b + c, c - b, b - d};
}

ORTWELD_INLINE Vector collect(int k, Vector a, Vector b, Vector c, Vector d) {
  return k == 0 ? a + b + c : b - c - d;
}

// The taps of a vector's worth of channels, in pairs. It reads this many numbers.
constexpr int kTapPairs = ceil_div(kWinogradTaps, 2);
constexpr int kTapsReach = (kLanes - 1) * kWinogradTaps + 2 * ceil_div(kTapPairs, kLanes) * kLanes;

ORTWELD_INLINE void load_taps(Words (&pairs)[kTapPairs], const uint16_t* from) {
#pragma GCC unroll 2
  for (int first = 0; first < kTapPairs; first += kLanes) {
    Words lines[kLanes];
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) lines[k] = load_pairs(from + k * kWinogradTaps + 2 * first);
    transpose(lines);
#pragma GCC unroll 8
    for (int k = first; k < lesser(kTapPairs, first + kLanes); ++k) pairs[k] = lines[k - first];
  }
}

void spread_filters(const Block& given, Planes out) {
  const Block filters = given;
  const uint16_t* all = reinterpret_cast<const uint16_t*>(filters.data);
  const int64_t end = (filters.rows - 1) * filters.row_stride + filters.columns;
  // Rows are multiplied in twos, so an odd last one is repeated.
  for (int64_t row = 0; row < filters.rows + filters.rows % 2; ++row) {
    for (int64_t channel = 0; channel * kWinogradTaps < filters.columns; channel += kLanes) {
      const int64_t at =
          lesser(row, filters.rows - 1) * filters.row_stride + channel * kWinogradTaps;
      const uint16_t* from = all + at;
      uint16_t padded[kTapsReach];
      if (at + kTapsReach > end) [[unlikely]] {
        gather_padded<kTapsReach>(padded, from, end - at, 1);
        from = padded;
      }
      Words pairs[kTapPairs];
      load_taps(pairs, from);
      const auto tap = [&](int k) { return half_of(pairs[k / 2], k % 2); };
      Line lines[3];
#pragma GCC unroll 3
      for (int i = 0; i < 3; ++i)
        lines[i] = spread_taps(tap(3 * i), tap(3 * i + 1), tap(3 * i + 2));
      float* to = out.data + row * out.row_stride + channel;
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Line column = spread_taps(lines[0].at[j], lines[1].at[j], lines[2].at[j]);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i, to += out.stride) store(to, column.at[i]);
      }
    }
  }
}

void spread_image(const uint16_t* image, int64_t channels, Squares squares, Planes out) {
  const int64_t pitch = squares.pitch();
  for (int64_t first = 0; first < squares.count(); first += kLanes) {
    const int64_t last = lesser(first + kLanes, squares.count()) - 1;
    const Range lines{first / squares.across, last / squares.across + 1};
    float* panel = out.data + first / kTileColumns * panel_size(channels) + first % kTileColumns;
    for (int64_t channel = 0; channel < channels; ++channel) {
      Words left[4] = {}, right[4] = {};
      // Each line of squares fills the lanes from its first square on.
      for (int64_t line = lines.begin; line < lines.end; ++line) {
        const int64_t lane = line * squares.across - first;
        const auto is_own = load(kLaneNumbers) >= float(lane);
        const uint16_t* from = image + channel * squares.area() + 2 * (line * pitch - lane);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i, from += pitch) {
          left[i] = is_own ? load_pairs(from) : left[i];
          right[i] = is_own ? load_pairs(from + 2) : right[i];
        }
      }
      Line rows[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        rows[i] = spread_pixels(half_of(left[i], 0), half_of(left[i], 1), half_of(right[i], 0),
                                half_of(right[i], 1));
      }
      float* to = panel + channel * kTileColumns;
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Line column =
            spread_pixels(rows[0].at[j], rows[1].at[j], rows[2].at[j], rows[3].at[j]);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i, to += out.stride) store(to, column.at[i]);
      }
    }
  }
}

// The lower or the upper halves of two registers, lane by lane in turns.
template <int kUpper>
struct Interleaved {
  static constexpr int at(int k) { return k % 2 * kLanes + k / 2 + kUpper * kLanes / 2; }
};

ORTWELD_INLINE Vector magnitude(Vector x) { return Vector(Words(x) & 0x7fffffff); }

bool collect_sums(Planes sums, int64_t rows, int64_t squares, Planes out) {
  // A result that is smaller beside its sums would have fewer right bits than bf16 keeps.
  constexpr float kLeastShare = 0x1p-17f;
  const Vector doubt = __builtin_nanf("") - Vector{};
  Vector zeros = {};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t first = 0; first < squares; first += kLanes) {
      const float* from = sums.data + row * sums.row_stride + first;
      Line lines[2];
      Vector total = {};
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j, from += 4 * sums.stride) {
        const Vector a = load(from), b = load(from + sums.stride);
        const Vector c = load(from + 2 * sums.stride), d = load(from + 3 * sums.stride);
        total += (magnitude(a) + magnitude(b)) + (magnitude(c) + magnitude(d));
        lines[0].at[j] = collect(0, a, b, c, d);
        lines[1].at[j] = collect(1, a, b, c, d);
      }
      const auto result = [&](const Line& line, int k) {
        const Vector sum = collect(k, line.at[0], line.at[1], line.at[2], line.at[3]);
        return magnitude(sum) >= total * kLeastShare ? sum : doubt;
      };
      const auto is_square = load(kLaneNumbers) < float(squares - first);
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const Vector left = result(lines[i], 0), right = result(lines[i], 1);
        // Zero times an infinity is a NaN, which stays.
        zeros += is_square ? (left + right) * 0.0f : Vector{};
        float* to = out.data + i * out.stride + row * out.row_stride + 2 * first;
        store(to, shuffle<Interleaved<0>>(left, right));
        store(to + kLanes, shuffle<Interleaved<1>>(left, right));
      }
    }
  }
  return sums_of<1>(&zeros)[0] == 0;
}

}  // namespace
}  // namespace ortweld::cpu::ORTWELD_ISA
