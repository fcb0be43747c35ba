#include "core/tensor.h"

#include <algorithm>

namespace ortweld {

int64_t Shape::count(size_t first) const {
  constexpr int64_t kLimit = int64_t(1) << 56;  // leaves room to count bytes
  int64_t product = 1;
  bool empty = false;
  for (size_t d = first; d < size(); ++d) {
    const int64_t size = (*this)[d];
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(product, greater<int64_t>(size, 1), &product) ||
        product > kLimit) {
      fail("the shape ", *this, " is negative or too large");
    }
  }
  return empty ? 0 : product;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t d = 0; d < shape.size(); ++d) stream << (d ? "," : "") << shape[d];
  return stream << ']';
}

std::optional<Shape> broadcast(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Shape result = a;
  for (size_t d = 0; d < b.size(); ++d) {
    int64_t& size = result[a.size() - b.size() + d];
    if (size == 1) size = b[d];
    if (b[d] != size && b[d] != 1) return std::nullopt;
  }
  return result;
}

Strides broadcast_strides(const Shape& shape, int rank) {
  Strides strides(rank, 0);
  int64_t stride = 1;
  for (int back = 1; back <= std::min(rank, shape.rank()); ++back) {
    const int64_t size = shape[shape.rank() - back];
    if (size != 1) strides[rank - back] = stride;
    stride *= size;
  }
  return strides;
}

Layout Layout::collapsed() const {
  Layout result{{}, std::vector<Strides>(strides.size())};
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1) continue;
    bool merges = !result.sizes.empty();
    for (size_t k = 0; merges && k < strides.size(); ++k) {
      merges = result.strides[k].back() == strides[k][d] * sizes[d];
    }
    if (!merges) {
      result.sizes.push_back(1);
      for (Strides& operand : result.strides) operand.push_back(0);
    }
    result.sizes.back() *= sizes[d];
    for (size_t k = 0; k < strides.size(); ++k) result.strides[k].back() = strides[k][d];
  }
  if (result.sizes.empty()) return {{1}, std::vector<Strides>(strides.size(), Strides{0})};
  return result;
}

Layout broadcast_layout(const Shape& space, std::span<const Shape* const> operands) {
  Layout layout{space, {}};
  for (const Shape* shape : operands) {
    layout.strides.push_back(broadcast_strides(*shape, space.rank()));
  }
  return layout.collapsed();
}

}  // namespace ortweld
