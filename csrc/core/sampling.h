// Which pixels ONNX's GridSample reads for a point, and their weights. NVRTC reads this file too.
//
// The standard leaves open what becomes of coordinates that are not finite or very large. Here they
// give what they give in ONNX Runtime, on the same provider.
#pragma once

#include "core/matrices.h"

namespace ortweld {

enum class Padding { zeros, border, reflection };

struct SampleMode {
  bool is_nearest = false;
  Padding padding = Padding::zeros;
  bool aligns_corners = false;
};

// Each matrix has a row for each channel and a column for each pixel.
struct Images {
  static constexpr int32_t kMaxPixels = 1 << 30;

  Matrices planes;
  int64_t repeats = 1;  // how many of a kernel's positions there are to an image
  int32_t height = 0, width = 0;

  ORTWELD_INLINE const float* at(int64_t position) const {
    return static_cast<const float*>(planes.data) + planes.offset_of(position / repeats);
  }
};

// The two entries along one axis that a point lies between. One that is padding is negative.
struct AxisTaps {
  int32_t first, second;
  float first_weight, second_weight;
};

// The four pixels around a point. One that is padding is negative.
struct Taps {
  int32_t pixels[4];
  float weights[4];

  // `read(k)` gives a channel, or a vector of channels, of pixel k.
  template <class Read>
  ORTWELD_INLINE auto interpolate(Read read) const {
    return weights[0] * read(0) + weights[1] * read(1) + weights[2] * read(2) +
           weights[3] * read(3);
  }

#ifdef __CUDACC_RTC__
  // Padding loads a pixel too, and drops it. A branch would make each load wait for the last.
  ORTWELD_INLINE float sample(const float* plane, int64_t stride) const {
    return interpolate([&](int k) {
      return blend(pixels[k] < 0, 0.0f, __ldg(plane + greater(pixels[k], 0) * stride));
    });
  }
#endif
};

#ifdef __CUDA_ARCH__
inline constexpr bool kSamplesOnGpu = true;
#else
inline constexpr bool kSamplesOnGpu = false;
#endif

ORTWELD_INLINE float reflected(float x, float low, float high) {
  const float range = high - low;
  const float beyond = x < low ? low - x : x - high;
  const float turns = floorf(beyond / range);
  const float rest = kSamplesOnGpu ? fmaf(-turns, range, beyond) : beyond - turns * range;
  const bool is_even = floorf(turns / 2) * 2 == turns;
  const float inside = is_even == (x < low) ? low + rest : high - rest;
  return range > 0 ? (beyond > 0 ? inside : x) : low;
}

// For a whole number. `low` and `high` are where a reflection turns.
ORTWELD_INLINE int32_t entry_at(float place, int32_t length, Padding padding, float low,
                                float high) {
  if (padding == Padding::reflection) place = reflected(place, low, high);
  int32_t entry = int32_t(lesser(greater(place, -1.0f), float(Images::kMaxPixels)));
  if (padding != Padding::zeros) entry = lesser(greater(entry, 0), length - 1);
  return entry < length ? entry : -1;
}

// It has no branches on the coordinate, so that loops over it vectorize.
ORTWELD_INLINE AxisTaps find_taps(float coordinate, int32_t length, SampleMode mode) {
  constexpr float kFarthest = 0x1p62f;
  const float size = float(length);
  const float low = mode.aligns_corners ? 0.0f : -0.5f;
  const float high = size - 1 - low;
  const float shifted = coordinate + 1;
  const float doubled = kSamplesOnGpu ? fmaf(shifted, size, -1.0f) : shifted * size - 1;
  float x = mode.aligns_corners ? shifted / 2 * (size - 1) : doubled / 2;
  x = fabsf(x) <= kFarthest ? x : low;
  x = mode.is_nearest ? rintf(x) : x;
  if (kSamplesOnGpu && mode.padding == Padding::reflection) x = reflected(x, low, high);

  // A far reflection can leave a fraction, which is cut off towards 0.
  const float before = kSamplesOnGpu && mode.is_nearest ? truncf(x) : floorf(x);
  const float after = before + 1;
  const float first_weight = kSamplesOnGpu ? 1 - (x - before) : after - x;
  const int32_t first = entry_at(before, length, mode.padding, low, high);
  const int32_t second = entry_at(after, length, mode.padding, low, high);
  return {first, mode.is_nearest ? -1 : second, mode.is_nearest ? 1.0f : first_weight, x - before};
}

ORTWELD_INLINE int32_t pixel_at(int32_t row, int32_t column, int32_t width) {
  return (row | column) < 0 ? -1 : row * width + column;
}

ORTWELD_INLINE Taps find_taps(float x, float y, int32_t height, int32_t width, SampleMode mode) {
  const AxisTaps across = find_taps(x, width, mode);
  const AxisTaps down = find_taps(y, height, mode);
  return {{pixel_at(down.first, across.first, width), pixel_at(down.first, across.second, width),
           pixel_at(down.second, across.first, width), pixel_at(down.second, across.second, width)},
          {down.first_weight * across.first_weight, down.first_weight * across.second_weight,
           down.second_weight * across.first_weight, down.second_weight * across.second_weight}};
}

}  // namespace ortweld
