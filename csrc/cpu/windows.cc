#include "cpu/windows.h"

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
  for (int64_t row = rows.begin; row < lesser(rows.end, rows.begin + taps); ++row) {
    const int64_t tap = row % taps, channels = ceil_div(rows.end - row, taps);
    const int64_t shift = tap % last.kernel * last.dilation - last.padding;
    const Range inside{ceil_div(greater<int64_t>(-shift, 0), last.stride),
                       ceil_div(greater<int64_t>(last.input - shift, 0), last.stride)};
    for (int64_t line = positions.begin / last.output; line * last.output < positions.end; ++line) {
      const int64_t first = line * last.output;
      const Range run{greater(inside.begin, positions.begin - first),
                      lesser(lesser(inside.end, last.output), positions.end - first)};
      const std::optional<int64_t> start = line_start(outer, line, tap / last.kernel, last.input);
      if (!start || run.size() <= 0) continue;
      const int64_t from = row / taps * area + *start + run.begin * last.stride + shift;
      const int64_t to = (row - rows.begin) * width + first + run.begin - positions.begin;
      simd().blocks.copy(
          {image + from * size, windows.type, channels, run.size(), area, last.stride},
          out + to * size, taps * width);
    }
  }
}

}  // namespace ortweld::cpu
