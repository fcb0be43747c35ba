#include "core/view.h"

#include "core/error.h"

namespace ortweld {

View::View(const Tensor& tensor)
    : data(static_cast<char*>(tensor.data)), type(tensor.type), shape(tensor.shape) {
  if (shape.count() > 1) axes_.push_back({shape.count(), 1});
}

View View::reshaped(Shape other) const {
  View result = *this;
  result.shape = std::move(other);
  return result;
}

// The axes of each of these dimensions, whose product is the number of elements.
std::optional<std::vector<Axes>> View::split(std::span<const int64_t> sizes) const {
  std::vector<Axes> dimensions(sizes.size());
  Axis rest{1, 0};
  size_t next = 0;
  for (size_t d = sizes.size(); d-- > 0;) {
    for (int64_t wanted = sizes[d]; wanted > 1;) {
      if (rest.size == 1) {
        require(next < axes_.size(), "a view has fewer elements than its shape");
        rest = axes_[next++];
      }
      const int64_t taken = lesser(wanted, rest.size);
      if (wanted % taken != 0 || rest.size % taken != 0) return std::nullopt;
      dimensions[d].push_back({taken, rest.stride});
      rest = {rest.size / taken, rest.stride * taken};
      wanted /= taken;
    }
  }
  return dimensions;
}

View View::joined(Shape other, const std::vector<Axes>& dimensions) const {
  View result = reshaped(std::move(other));
  Axes& axes = result.axes_;
  axes.clear();
  for (size_t d = dimensions.size(); d-- > 0;) {
    for (const Axis& axis : dimensions[d]) {
      if (!axes.empty() && axis.stride == axes.back().stride * axes.back().size) {
        axes.back().size *= axis.size;
      } else if (axis.size > 1) {
        axes.push_back(axis);
      }
    }
  }
  return result;
}

std::optional<View> View::expanded(const Shape& other) const {
  if (other.count() == shape.count()) return reshaped(other);
  Shape padded = shape;
  padded.insert(0, Shape(other.size() - shape.size(), 1));
  std::optional<std::vector<Axes>> dimensions = split(padded);
  if (!dimensions) return std::nullopt;
  for (size_t d = 0; d < other.size(); ++d) {
    if (padded[d] == 1) (*dimensions)[d] = {{other[d], 0}};
  }
  return joined(other, *dimensions);
}

std::optional<View> View::transposed(std::span<const int> order) const {
  std::optional<std::vector<Axes>> dimensions = split(shape);
  if (!dimensions) return std::nullopt;
  Shape other;
  std::vector<Axes> ordered;
  for (int d : order) {
    other.push_back(shape[d]);
    ordered.push_back(std::move((*dimensions)[d]));
  }
  return joined(other, ordered);
}

std::optional<View> View::sliced(int64_t first, int64_t length) const {
  if (length == shape.back()) return *this;
  std::optional<std::vector<Axes>> dimensions = split(shape);
  if (!dimensions || dimensions->back().size() != 1) return std::nullopt;
  Axis& last = dimensions->back()[0];
  Shape other = shape;
  other.back() = last.size = length;
  View result = joined(other, *dimensions);
  result.data += first * last.stride * size_of(type);
  return result;
}

std::optional<Placement> View::placed(const Space& space) const {
  if (is_dense()) {
    Placement dense{data, {}, space.columns, 1};
    if (space.batches > 1) dense.batch.push_back({space.batches, space.rows * space.columns});
    return dense;
  }
  const int64_t sizes[] = {space.batches, space.rows, space.columns};
  std::optional<std::vector<Axes>> parts = split(sizes);
  if (!parts) return std::nullopt;
  const Axes &rows = (*parts)[1], &columns = (*parts)[2];
  if (rows.size() > 1 || columns.size() > 1) return std::nullopt;
  return Placement{data, std::move((*parts)[0]), rows.empty() ? 0 : rows[0].stride,
                   columns.empty() ? 1 : columns[0].stride};
}

Layout View::layout() const {
  Layout result{{1}, {{0}}};
  for (size_t k = axes_.size(); k-- > 0;) {
    result.sizes.push_back(axes_[k].size);
    result.strides[0].push_back(axes_[k].stride);
  }
  return result;
}

}  // namespace ortweld
