#include "cpu/winograd.h"

#include <algorithm>
#include <cmath>

namespace ortweld::cpu {
namespace {

constexpr int64_t kPlanes = 16;
// The filters are spread a strip of so many at a time, for so many channels.
constexpr int64_t kStrip = 12;
constexpr int64_t kChannels = 128;
// The planes of a patch of the image should stay in L2, but each patch spreads the filters again.
constexpr int64_t kPatchElements = 8 << 10;
constexpr int64_t kLeastPatch = 64;
// With fewer channels, filters or squares, the transforms cost more than they save.
constexpr int64_t kLeastSide = 16;
// The floats in a cache line, and in the longest vector.
constexpr int64_t kLine = 16;

Squares squares_of(const MatrixTerm& product) {
  const std::vector<WindowAxis>& window = product.operands[1].window;
  return {ceil_div(window[0].output, 2), ceil_div(window[1].output, 2)};
}

int64_t channels_of(const MatrixTerm& product) { return product.operands[1].rows / kWinogradTaps; }

Squares largest_patch(const MatrixTerm& product) {
  const int64_t most = greater(kLeastPatch, kPatchElements / channels_of(product));
  const Squares all = squares_of(product);
  const int64_t across = lesser(all.across, most);
  return {lesser(all.down, most / across), across};
}

}  // namespace

bool Winograd::suits(const MatrixTerm& product) {
  const MatrixTerm &filters = product.operands[0], &image = product.operands[1];
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  if (image.window.size() != 2 || !std::ranges::all_of(image.window, is_plain)) return false;
  if (image.type != DType::bf16 || filters.type != DType::bf16) return false;
  if (filters.place.column_stride != 1) return false;
  return std::min({channels_of(product), filters.rows, squares_of(product).count()}) >= kLeastSide;
}

int64_t Winograd::best_columns(const MatrixTerm& product) {
  return 2 * largest_patch(product).down * product.operands[1].window[1].output;
}

Winograd::Winograd(const MatrixTerm& product, int64_t rows, int64_t columns)
    : down_(product.operands[1].window[0]),
      across_(product.operands[1].window[1]),
      channels_(channels_of(product)),
      most_(largest_patch(product)) {
  const Microkernel& microkernel = simd().matmul.in_float32;
  const int64_t squares = round_up(most_.count(), microkernel.column_unit);
  padded_ = reserve(1, lesser(channels_, kChannels), most_.area() / 2);
  left_ = reserve(kPlanes, kStrip, microkernel.left_row_bytes / sizeof(float));
  right_ = reserve(kPlanes, round_up(channels_, microkernel.depth_unit), squares);
  sums_ = reserve(kPlanes, kStrip, squares);
  collected_ = reserve(2, kStrip, 2 * squares);
  // A block may begin and end within a line of squares.
  results_ = reserve(1, rows, columns + 4 * across_.output);
}

// Planes lie an odd number of cache lines apart, so that they do not compete for the same sets. A
// vector may reach into what lies between them.
Winograd::Place Winograd::reserve(int64_t planes, int64_t rows, int64_t row_stride) {
  const Place place{memory_, row_stride, round_up(rows * row_stride, 2 * kLine) + kLine};
  memory_ += planes * place.stride;
  return place;
}

// By way of a copy that has zeros for the pixels outside the image.
void Winograd::spread_image(const char* image, Patch patch, float* memory) const {
  const Squares squares = patch.squares();
  const int64_t top = 2 * patch.lines.begin - down_.padding;
  const int64_t left = 2 * patch.span.begin - across_.padding;
  const Range ys{greater<int64_t>(top, 0), lesser(down_.input, top + 2 * squares.down + 2)};
  const Range xs{greater<int64_t>(left, 0), lesser(across_.input, left + squares.pitch())};
  const int64_t area = down_.input * across_.input;
  const Block all{image, DType::bf16, channels_, area, area, 1};
  uint16_t* padded = reinterpret_cast<uint16_t*>(padded_.in(memory).data);
  memset(padded, 0, padded_.stride * sizeof(float));
  Planes right = right_.in(memory);
  for (Range channels{0, 0}; channels.end < channels_; right.data += kChannels * right.row_stride) {
    channels = after(channels, kChannels, channels_);
    for (int64_t y = ys.begin; y < ys.end && xs.size() > 0; ++y) {
      const Range run{y * across_.input + xs.begin, y * across_.input + xs.end};
      uint16_t* to = padded + (y - top) * squares.pitch() + (xs.begin - left);
      simd().blocks.copy(all.part(channels, run), reinterpret_cast<char*>(to), squares.area());
    }
    simd().matmul.spread_image(padded, channels.size(), squares, right);
  }
}

void Winograd::multiply(const Block& filters, Range strip, Patch patch, float* memory) const {
  const MatMulLoops& loops = simd().matmul;
  const Planes left = left_.in(memory), right = right_.in(memory), sums = sums_.in(memory);
  const auto taps_of = [&](Range rows, Range channels) {
    return filters.part(rows, {channels.begin * kWinogradTaps, channels.end * kWinogradTaps});
  };
  for (Range channels{0, 0}; channels.end < channels_;) {
    channels = after(channels, kChannels, channels_);
    loops.spread_filters(taps_of(strip, channels), left);
    const bool is_last = channels.end == channels_;
    const Prefetcher next =
        prefetcher_of(taps_of(is_last ? after(strip, kStrip, filters.rows) : strip,
                              after(is_last ? Range{0, 0} : channels, kChannels, channels_)));
    const float* panels = right.data + channels.begin * right.row_stride;
    for (int64_t k = 0; k < kPlanes; ++k) {
      loops.in_float32.multiply({.left = reinterpret_cast<char*>(left.data + k * left.stride),
                                 .right = reinterpret_cast<const char*>(panels + k * right.stride),
                                 .rows = int(strip.size()),
                                 .depth = int(channels.size()),
                                 .columns = int(patch.squares().count()),
                                 .out = sums.data + k * sums.stride,
                                 .out_stride = sums.row_stride,
                                 .accumulates = channels.begin > 0,
                                 .prefetcher = next.share(k, kPlanes)});
    }
  }
}

// `out` is the place of the patch's first result. It tells whether all are finite.
bool Winograd::collect(int64_t rows, Patch patch, float* memory, float* out) const {
  const Squares squares = patch.squares();
  const Planes collected = collected_.in(memory);
  const bool are_finite =
      simd().matmul.collect_sums(sums_.in(memory), rows, squares.count(), collected);
  const int64_t width = lesser(2 * squares.across, across_.output - 2 * patch.span.begin);
  for (int64_t y = 0; y < 2 * squares.down; ++y, out += across_.output) {
    float* from = collected.data + y % 2 * collected.stride + y / 2 * 2 * squares.across;
    const Block line{reinterpret_cast<char*>(from), DType::f32, rows, width,
                     collected.row_stride,          1};
    simd().blocks.copy(line, reinterpret_cast<char*>(out), results_.row_stride);
  }
  return are_finite;
}

Winograd::Results Winograd::convolve(const Block& filters, const char* image, Range positions,
                                     float* memory) const {
  const int64_t per_line = 2 * across_.output, across = ceil_div(across_.output, 2);
  const Range all{positions.begin / per_line, ceil_div(positions.end, per_line)};
  const Planes results = results_.in(memory);
  Range doubtful{0, 0};
  for (Range lines{all.begin, all.begin}; lines.end < all.end;) {
    lines = after(lines, most_.down, all.end);
    for (Range span{0, 0}; span.end < across;) {
      span = after(span, most_.across, across);
      spread_image(image, {lines, span}, memory);
      float* out = results.data + (lines.begin - all.begin) * per_line + 2 * span.begin;
      for (Range strip{0, 0}; strip.end < filters.rows; out += kStrip * results.row_stride) {
        strip = after(strip, kStrip, filters.rows);
        multiply(filters, strip, {lines, span}, memory);
        if (!collect(strip.size(), {lines, span}, memory, out)) doubtful = hull(doubtful, strip);
      }
    }
  }
  return {results.data + positions.begin % per_line, results.row_stride, doubtful};
}

Range rows_not_finite(const float* results, int64_t stride, Range rows, Range columns) {
  Range found{0, 0};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    int64_t finite = 0;
    for (int64_t k = columns.begin; k < columns.end; ++k)
      finite += std::isfinite(results[row * stride + k]);
    if (finite < columns.size()) found = hull(found, {row, row + 1});
  }
  return found;
}

void replace_not_finite(float* results, int64_t stride, const Block& replacements) {
  const float* from = reinterpret_cast<const float*>(replacements.data);
  for (int64_t row = 0; row < replacements.rows; ++row) {
    for (int64_t k = 0; k < replacements.columns; ++k)
      results[k] = std::isfinite(results[k]) ? results[k] : from[k];
    results += stride;
    from += replacements.row_stride;
  }
}

}  // namespace ortweld::cpu
