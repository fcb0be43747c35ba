#include "cpu/windows.h"

#include <algorithm>

namespace ortweld::cpu {
namespace {

// Where a tap reads the line of the image that serves a line of positions. None in the padding.
std::optional<int64_t> line_start(std::span<const WindowAxis> outer, int64_t line, int64_t tap,
                                  int64_t stride) {
  int64_t start = 0;
  for (size_t d = outer.size(); d-- > 0;) {
    const WindowAxis& axis = outer[d];
    const int64_t position = d == 0 ? line : line % axis.output;
    const int64_t at = position * axis.stride + tap % axis.kernel * axis.dilation - axis.padding;
    if (at < 0 || at >= axis.input) return std::nullopt;
    start += at * stride;
    stride *= axis.input;
    line /= axis.output;
    tap /= axis.kernel;
  }
  return start;
}

// Those positions at which a tap reads no padding. Only the ends of a line need a division.
Range inside(const WindowAxis& axis, int64_t shift, Range positions) {
  if (positions.begin * axis.stride + shift < 0) positions.begin = ceil_div(-shift, axis.stride);
  if ((positions.end - 1) * axis.stride + shift >= axis.input)
    positions.end = ceil_div(greater<int64_t>(axis.input - shift, 0), axis.stride);
  return positions;
}

}  // namespace

// A tap of a line of positions reads one run of each channel, so those runs are one block.
void gather_windows(const MatrixTerm& windows, const char* image, Range rows, Range positions,
                    char* out) {
  const WindowAxis& last = windows.window.back();
  const std::span outer(windows.window.data(), windows.window.size() - 1);
  const int64_t size = size_of(windows.type), width = positions.size();
  int64_t taps = 1, area = 1;
  for (const WindowAxis& axis : windows.window) {
    taps *= axis.kernel;
    area *= axis.input;
  }
  memset(out, 0, rows.size() * width * size);
  // The rows may begin and end among the taps of a channel.
  const Range channels{rows.begin / taps, rows.end / taps};
  const int64_t first_tap = rows.begin % taps, end_tap = rows.end % taps;
  for (int64_t line = positions.begin / last.output; line * last.output < positions.end; ++line) {
    const int64_t first = line * last.output;
    const Range wanted{greater<int64_t>(positions.begin - first, 0),
                       lesser(positions.end - first, last.output)};
    for (int64_t outer_tap = 0; outer_tap * last.kernel < taps; ++outer_tap) {
      const std::optional<int64_t> start = line_start(outer, line, outer_tap, last.input);
      if (!start) continue;
      for (int64_t k = 0; k < last.kernel; ++k) {
        const int64_t tap = outer_tap * last.kernel + k, shift = k * last.dilation - last.padding;
        const Range own{channels.begin + (tap < first_tap), channels.end + (tap < end_tap)};
        const Range run = inside(last, shift, wanted);
        if (own.size() <= 0 || run.size() <= 0) continue;
        const int64_t from = own.begin * area + *start + run.begin * last.stride + shift;
        const int64_t row = own.begin * taps + tap - rows.begin;
        const int64_t to = row * width + first + run.begin - positions.begin;
        simd().blocks.copy(
            {image + from * size, windows.type, own.size(), run.size(), area, last.stride},
            out + to * size, taps * width);
      }
    }
  }
}

bool is_pointwise(const MatrixTerm& windows) {
  const auto reads_each_pixel = [](const WindowAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.output == axis.input && axis.padding == 0;
  };
  return windows.kind == MatrixTerm::Kind::windows &&
         std::ranges::all_of(windows.window, reads_each_pixel);
}

}  // namespace ortweld::cpu
