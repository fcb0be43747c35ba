#include "cpu/strided.h"

#include <algorithm>

namespace ortweld::cpu {
namespace {

template <class T>
void copy_line(const T* source, int64_t stride, int64_t length, T* target) {
  if (stride == 0 && length >= 64) {
    simd().elementwise.fill(target, source, sizeof(T), length);
  } else if (stride == 0) {
    std::fill_n(target, length, *source);
  } else if (stride == 1 && length >= 16) {
    std::copy_n(source, length, target);
  } else {
    for (int64_t k = 0; k < length; ++k) target[k] = source[k * stride];
  }
}

template <class T>
void copy_as(const T* source, const Shape& sizes, const Strides& strides, Range range, T* target) {
  const int last = sizes.rank() - 1;
  while (range.begin < range.end) {
    int64_t offset = 0, rest = range.begin / sizes[last], column = range.begin % sizes[last];
    int64_t lines = last > 0 ? sizes[last - 1] - rest % sizes[last - 1] : 1;
    for (int d = last - 1; d >= 0; --d) {
      offset += rest % sizes[d] * strides[d];
      rest /= sizes[d];
    }
    // Stepping through the last two dimensions needs no division.
    for (; lines > 0 && range.begin < range.end; --lines) {
      const int64_t length = lesser(sizes[last] - column, range.end - range.begin);
      copy_line(source + offset + column * strides[last], strides[last], length, target);
      target += length;
      range.begin += length;
      column = 0;
      offset += last > 0 ? strides[last - 1] : 0;
    }
  }
}

}  // namespace

void copy_strided(DType type, const void* source, const Shape& sizes, const Strides& strides,
                  Range range, void* target) {
  visit_bits(type, [&](auto tag) {
    using T = decltype(tag);
    copy_as(static_cast<const T*>(source), sizes, strides, range, static_cast<T*>(target));
  });
}

}  // namespace ortweld::cpu
