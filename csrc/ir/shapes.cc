#include "ir/shapes.h"

#include <algorithm>

#include "ir/text.h"

namespace ortweld::ir {
namespace {

Type of_shape(Sizes sizes) { return {.sizes = std::move(sizes), .is_open = false}; }

Size count_of(const Type& type) { return type.is_open ? Size::unknown() : product(type.sizes); }

std::span<const Size> row_of(const Type& type) { return std::span(type.sizes).subspan(1); }

}  // namespace

Type ShapeInference::infer(const Instruction& instruction, std::span<const Instruction> earlier) {
  Operands operands;
  for (int id : instruction.operands) operands.push_back(earlier[id].type);
  return settle(instruction.type, derive(instruction, operands));
}

Type ShapeInference::settle(const Type& claim, Type found) {
  found.element = claim.element;
  require(found.rank() <= kMaxRank, "a value has more than ", kMaxRank, " dimensions");
  if (claim.is_open && claim.sizes.empty()) return found;
  const Type original = found;
  const auto require_fit = [&](bool fits) {
    if (!fits) fail("expected the shape ", show_claim(claim), ", not ", show(original));
  };
  require_fit(found.is_open || found.rank() >= claim.rank());
  require_fit(claim.is_open || claim.rank() >= found.rank());
  found.sizes.resize(std::max(found.rank(), claim.rank()), Size::unknown());
  require(found.rank() <= kMaxRank, "a value has more than ", kMaxRank, " dimensions");
  found.is_open &= claim.is_open;

  for (int axis = 0; axis < claim.rank(); ++axis) {
    const Size& claimed = claim.sizes[axis];
    Size& size = found.sizes[axis];
    if (!claimed.is_known()) continue;
    if (const std::optional<Size> meaning = meaning_of(claimed)) {
      require_fit(solver_.equate(*meaning, size));
    } else {
      require_fit(define(claimed, size));
    }
    if (!has_run_) size = claimed;
  }
  return found;
}

Type ShapeInference::derive(const Instruction& instruction, const Operands& operands) {
  const std::vector<int64_t>& numbers = instruction.numbers;
  const int axis = instruction.index_axis();
  switch (instruction.kind) {
    case Kind::input:
    case Kind::sizes:
      return {};
    case Kind::constant:
      return of_shape({});
    case Kind::apply:
    case Kind::cast:
    case Kind::select: {
      Type result = operands[0];
      for (const Type& operand : std::span(operands).subspan(1))
        result = broadcast(result, operand);
      return result;
    }
    case Kind::condition:
      // Only the side that is taken counts.
      return {};
    case Kind::compact:
    case Kind::masked_scatter:
    case Kind::window:
    case Kind::take:
    case Kind::update_slice:
      // Their schedule has no key, and reads each run's shapes.
      return {};
    case Kind::reshape: {
      if (!numbers.empty()) return reshape_as_onnx(operands[0], operands[1], numbers[0] != 0);
      if (operands.size() > 1) return reshape(operands[0], operands[1]);
      require(!instruction.type.is_open, "a reshape needs a shape");
      Type target = instruction.type;
      for (Size& size : target.sizes) size = meaning_of(size).value_or(Size::unknown());
      require(std::ranges::count(target.sizes, Size::unknown()) <= 1,
              "a reshape can solve for only one size");
      return reshape(operands[0], target);
    }
    case Kind::broadcast:
      if (operands.size() > 1) return broadcast(operands[0], operands[1]);
      return broadcast_to(operands[0], instruction.type);
    case Kind::transpose:
      return transpose(operands[0], instruction.axes);
    case Kind::slice:
      return slice(operands[0], instruction.axes[0], instruction.range);
    case Kind::concat:
      return join(operands, instruction.axes);
    case Kind::gather:
      return axis == 0 ? gather(operands[0], operands[1])
                       : gather_along(operands[0], operands[1], axis);
    case Kind::scatter:
      return axis == 0 ? scatter(instruction.scatter, operands)
                       : scatter_along(instruction.scatter, operands, axis);
    case Kind::reduce:
      return reduce(operands[0], instruction.axes);
    case Kind::dot:
      if (instruction.is_grouped_dot()) return grouped_dot(operands[0], operands[1], operands[2]);
      return dot(operands[0], operands[1]);
    case Kind::unsqueeze:
      return unsqueeze(operands[0], numbers[0]);
    case Kind::crop:
      return crop(operands[0], numbers[0], numbers[1]);
    case Kind::softmax:
      if (!operands[0].is_open) require_axis(operands[0], 0);
      return operands[0];
    case Kind::conv:
      return convolve(operands[0], operands[1], numbers);
    case Kind::sample:
      return sample(operands[0], operands[1]);
    case Kind::topk:
    case Kind::argtopk:
    case Kind::nonzero:
      return select(operands[0], numbers);
    case Kind::scan:
      if (!operands[0].is_open) require_axis(operands[0], axis);
      return of_shape({});
    case Kind::state:
    case Kind::last:
      // A state may change its shape from one iteration to the next.
      return {};
    case Kind::item:
      return item(operands[1], axis);
    case Kind::stack:
      return stack(operands[1], axis);
  }
  __builtin_unreachable();
}

Type ShapeInference::broadcast(const Type& a, const Type& b) {
  if (a.is_open || b.is_open) return {};
  Type result = a.rank() >= b.rank() ? a : b;
  for (int back = 1; back <= std::min(a.rank(), b.rank()); ++back) {
    const std::optional<Size> size = solver_.broadcast(a.sizes.end()[-back], b.sizes.end()[-back]);
    if (!size) fail("cannot broadcast ", show(a), " with ", show(b));
    result.sizes.end()[-back] = *size;
  }
  return result;
}

Type ShapeInference::broadcast_to(const Type& source, const Type& claim) {
  Type target = claim;
  for (Size& size : target.sizes) size = meaning_of(size).value_or(Size::unknown());
  require(!target.is_open && std::ranges::all_of(target.sizes, &Size::is_known),
          "a broadcast needs a shape whose sizes are known");
  const Type both = broadcast(source, target);
  if (!both.is_open && !equate(both.sizes, target.sizes)) {
    fail("cannot broadcast ", show(source), " to ", show(target));
  }
  return target;
}

// In [E,C] to [?,4,16], it is C that has to be 64. From the counts alone it might as well be E.
void ShapeInference::fix_last_sizes(const Type& source, const Type& target) {
  Size row;
  for (auto size = target.sizes.rbegin(); size != target.sizes.rend() && size->is_number();
       ++size) {
    row = row * *size;
  }
  Size fixed;
  for (int axis = source.rank() - 1; axis > 0 && !divide(fixed, row); --axis) {
    fixed = fixed * solver_.fix(source.sizes[axis]).value_or(1);
  }
}

Type ShapeInference::reshape(const Type& source, Type target) {
  if (has_run_) fix_last_sizes(source, target);
  const auto open = std::ranges::find(target.sizes, Size::unknown());
  bool fits = true;
  if (open == target.sizes.end()) {
    fits = solver_.equate(count_of(source), count_of(target));
  } else {
    *open = 1;
    const std::optional<Size> solved = solver_.quotient(count_of(source), count_of(target));
    *open = solved.value_or(Size::unknown());
    fits = solved.has_value();
  }
  if (!fits) fail("cannot reshape ", show(source), " to ", show(target));
  return target;
}

Type ShapeInference::reshape_as_onnx(const Type& source, Type target, bool allows_zero) {
  if (!has_run_) return {};
  for (int axis = 0; axis < target.rank() && !allows_zero; ++axis) {
    if (target.sizes[axis] != 0) continue;
    require_axis(source, axis);
    target.sizes[axis] = source.sizes[axis];
  }
  const auto open = std::ranges::find(target.sizes, Size::unknown());
  if (open != target.sizes.end() && count_of(source) == 0 && count_of(target) == 0) {
    // As in ONNX Runtime, a 0 that both shapes have leaves the other sizes to decide.
    Type before = source, after = target;
    std::ranges::replace(before.sizes, Size(0), Size(1));
    std::ranges::replace(after.sizes, Size(0), Size(1));
    *open = reshape(before, after).sizes[open - target.sizes.begin()];
  }
  return reshape(source, std::move(target));
}

Type ShapeInference::unsqueeze(Type source, int64_t axis) {
  if (source.is_open) return {};
  const int rank = source.rank() + 1;
  if (axis < -rank || axis >= rank) fail("the shape ", show(source), " has no axis ", axis);
  source.sizes.insert(source.sizes.begin() + (axis + rank) % rank, 1);
  return source;
}

Type ShapeInference::crop(Type source, int64_t start, int64_t end) {
  if (source.is_open) return {};
  require_axis(source, 0);
  const std::optional<int64_t> length = solver_.fix(source.sizes.back());
  source.sizes.back() =
      length ? greater<int64_t>(clamped_bound(end, *length) - clamped_bound(start, *length), 0)
             : Size::unknown();
  return source;
}

Type ShapeInference::transpose(const Type& source, std::span<const int> axes) {
  Type result = of_shape({});
  for (int axis : axes) {
    require(axis < std::ssize(axes) && std::ranges::count(axes, axis) == 1,
            "a transpose must name each axis once");
    result.sizes.push_back(axis < source.rank() ? source.sizes[axis] : Size::unknown());
  }
  if (!source.is_open && source.rank() != result.rank()) {
    fail("cannot transpose ", show(source), " by ", axes.size(), " axes");
  }
  return result;
}

Type ShapeInference::slice(Type source, int axis, const SliceRange& range) {
  if (source.is_open) return {};
  require_axis(source, axis);
  const int64_t last = range.start + (range.count - 1) * range.step;
  const int64_t length = solver_.fix(source.sizes[axis]).value_or(INT64_MAX);
  if (last < 0 || std::max(range.start, last) >= length) {
    fail("the slice runs out of ", show(source));
  }
  source.sizes[axis] = range.count;
  return source;
}

Type ShapeInference::join(const Operands& pieces, std::span<const int> axes) {
  if (std::ranges::any_of(pieces, &Type::is_open)) return {};
  Type result = pieces[0];
  const int axis = axes.empty() ? greater(result.rank() - 1, 0) : axes[0];
  require_axis(result, axis);
  Size total = 0;
  for (const Type& piece : pieces) {
    if (piece.rank() == result.rank()) result.sizes[axis] = piece.sizes[axis];
    if (!equate(result.sizes, piece.sizes)) {
      fail("cannot join ", show(piece), " to ", show(pieces[0]));
    }
    // A sum is no product of names, so the pieces' lengths become part of the key.
    const std::optional<int64_t> length = solver_.fix(piece.sizes[axis]);
    total = length && total.is_known() ? Size(total.factor + *length) * 1 : Size::unknown();
  }
  result.sizes[axis] = total;
  return result;
}

Type ShapeInference::gather(const Type& table, Type index) {
  require(table.is_open || table.rank() > 0, "cannot gather from a value of rank 0");
  if (index.is_open) return index;
  if (table.rank() > 0)
    index.sizes.insert(index.sizes.end(), table.sizes.begin() + 1, table.sizes.end());
  index.is_open = table.is_open;
  return index;
}

Type ShapeInference::scatter(const ScatterMode& mode, const Operands& operands) {
  const Type& start = operands[0];
  const Type& updates = operands[1];
  const Type& index = operands[2];
  require(start.is_open || start.rank() > 0, "cannot scatter into a value of rank 0");
  require(index.is_open || index.rank() == 1, "a scatter's index must be a vector");
  if (mode.reset) require_single(operands[3], "the reset value");
  // Updates of rank 0 fill every row that the index names.
  if (start.is_open || updates.is_open || index.is_open || updates.rank() == 0) return start;

  if (!equate(row_of(updates), row_of(start))) {
    fail("the updates' rows ", show(updates), " are not like the result's ", show(start));
  }
  const Size& length = index.sizes[0];
  const bool serves_all = mode.broadcasts_index && solver_.resolve(length) == 1;
  if (!serves_all && !solver_.equate(length, updates.sizes[0])) {
    fail("there are ", *solver_.value(length), " indices, but the updates have the shape ",
         show(updates));
  }
  return start;
}

// The index's first size may be less than the table's. If it is more, its rows are out of range.
Type ShapeInference::gather_along(const Type& table, const Type& index, int axis) {
  if (table.is_open || index.is_open) return {};
  require_axis(table, axis);
  const auto between = [&](const Type& type) { return std::span(type.sizes).subspan(1, axis - 1); };
  if (index.rank() != axis + 1 || !equate(between(index), between(table))) {
    fail("cannot index axis ", axis, " of ", show(table), " by ", show(index));
  }
  Type result = index;
  result.sizes.insert(result.sizes.end(), table.sizes.begin() + axis + 1, table.sizes.end());
  return result;
}

Type ShapeInference::scatter_along(const ScatterMode& mode, const Operands& operands, int axis) {
  if (mode.reset) require_single(operands[3], "the reset value");
  const Type& updates = operands[1];
  const Type expected = gather_along(operands[0], operands[2], axis);
  if (!expected.is_open && !updates.is_open && !equate(updates.sizes, expected.sizes)) {
    fail("expected updates of the shape ", show(expected), ", not ", show(updates));
  }
  return operands[0];
}

Type ShapeInference::reduce(Type source, std::span<const int> axes) {
  if (axes.empty()) return of_shape({});
  if (source.is_open) return {};
  require_axis(source, axes[0]);
  source.sizes[axes[0]] = 1;
  return source;
}

Type ShapeInference::dot(const Type& left, const Type& right) {
  if (left.is_open || right.is_open) return {};
  const bool is_batched = right.rank() > 2;
  if (left.rank() < 1 + is_batched || right.rank() < 2 ||
      !solver_.equate(left.sizes.back(), right.sizes.end()[-2])) {
    fail("cannot multiply ", show(left), " by ", show(right));
  }
  Type result = left;
  if (is_batched) {
    Type batches = right;
    std::fill(batches.sizes.end() - 2, batches.sizes.end(), 1);
    result = broadcast(left, batches);
  }
  result.sizes.back() = right.sizes.back();
  return result;
}

// The index broadcasts with all but the last axis of the rows.
Type ShapeInference::grouped_dot(const Type& rows, const Type& matrices, Type groups) {
  if (matrices.is_open) return {};
  if (matrices.rank() != 3) fail("cannot choose among the matrices ", show(matrices));
  groups.sizes.push_back(1);
  return broadcast(dot(rows, of_shape({matrices.sizes[1], matrices.sizes[2]})), groups);
}

Type ShapeInference::convolve(const Type& image, const Type& kernel,
                              std::span<const int64_t> numbers) {
  if (image.is_open || kernel.is_open) return {};
  const int rank = int(numbers.size()) / 4;
  const auto require_fit = [&](bool fits) {
    if (!fits) fail("cannot convolve ", show(image), " with ", show(kernel));
  };
  require_fit(image.rank() == rank + 2 && kernel.rank() == rank + 2);
  require_fit(solver_.equate(image.sizes[1], kernel.sizes[1]));
  Sizes sizes{image.sizes[0], kernel.sizes[0]};
  for (int d = 0; d < rank; ++d) {
    const std::optional<int64_t> length = solver_.fix(image.sizes[d + 2]);
    const std::optional<int64_t> taps = solver_.fix(kernel.sizes[d + 2]);
    sizes.push_back(Size::unknown());
    if (!length || !taps) continue;
    const int64_t stride = numbers[d], dilation = numbers[rank + d];
    const int64_t padded = *length + numbers[2 * rank + d] + numbers[3 * rank + d];
    require_fit(*taps > 0 && padded > 0 && *taps - 1 <= (padded - 1) / dilation);
    sizes.back() = (padded - 1 - (*taps - 1) * dilation) / stride + 1;
  }
  return of_shape(std::move(sizes));
}

Type ShapeInference::sample(const Type& image, Type grid) {
  if (image.is_open || grid.is_open) return {};
  if (image.rank() != 4 || grid.rank() != 4 || !solver_.equate(grid.sizes[3], 2) ||
      !solver_.equate(image.sizes[0], grid.sizes[0])) {
    fail("cannot sample ", show(image), " at ", show(grid));
  }
  grid.sizes[3] = image.sizes[1];
  return grid;
}

// How many pairs a nonzero gives is known only once its kernel has run.
Type ShapeInference::select(Type scores, std::span<const int64_t> numbers) {
  if (scores.is_open) return {};
  require_axis(scores, 1);
  if (numbers.empty()) return of_shape({scores.rank(), Size::unknown()});
  scores.sizes.back() = numbers[0];
  return scores;
}

Type ShapeInference::item(Type tensor, int axis) {
  if (tensor.is_open) return {};
  require_axis(tensor, axis);
  tensor.sizes.erase(tensor.sizes.begin() + axis);
  return tensor;
}

Type ShapeInference::stack(Type item, int axis) {
  if (item.is_open) return {};
  if (axis > item.rank()) fail("cannot stack ", show(item), " along axis ", axis);
  item.sizes.insert(item.sizes.begin() + axis, Size::unknown());
  return item;
}

std::optional<Size> ShapeInference::meaning_of(const Size& claimed) const {
  if (!claimed.is_known()) return std::nullopt;
  Size meaning = claimed.factor;
  for (size_t name : claimed.names) {
    if (name >= meanings_.size() || !meanings_[name]) return std::nullopt;
    meaning = meaning * *meanings_[name];
  }
  return meaning;
}

// Solves claimed = found for the one name that is new.
bool ShapeInference::define(const Size& claimed, const Size& found) {
  const auto is_new = [&](int name) { return !meaning_of(Size::named(name)); };
  require(std::ranges::count_if(claimed.names, is_new) == 1, "a size can bring only one new name");
  const int name = *std::ranges::find_if(claimed.names, is_new);
  const Size rest = *meaning_of(*divide(claimed, Size::named(name)));
  meanings_.resize(names_.size());
  // Without a run, a name stands for itself.
  meanings_[name] = has_run_ ? solver_.quotient(found, rest) : Size::named(name);
  return meanings_[name].has_value();
}

bool ShapeInference::equate(std::span<const Size> a, std::span<const Size> b) {
  return std::ranges::equal(a, b,
                            [&](const Size& x, const Size& y) { return solver_.equate(x, y); });
}

void ShapeInference::require_single(const Type& type, std::string_view what) {
  if (!solver_.equate(count_of(type), 1)) {
    fail(what, " must have one element, but has the shape ", show(type));
  }
}

void ShapeInference::require_axis(const Type& type, int axis) const {
  if (axis >= type.rank()) fail("the shape ", show(type), " has no axis ", axis);
}

std::string ShapeInference::show_claim(Type claim) const {
  for (Size& size : claim.sizes) {
    const Size meaning = meaning_of(size).value_or(Size::unknown());
    if (const std::optional<int64_t> value = solver_.value(meaning)) size = *value;
  }
  return show_shape(claim, names_);
}

// A run's sizes are shown as the numbers that its caller knows.
std::string ShapeInference::show(const Type& type) const {
  Type shown = type;
  for (Size& size : shown.sizes) {
    if (const std::optional<int64_t> value = solver_.value(size)) size = *value;
  }
  return show_shape(shown, names_);
}

}  // namespace ortweld::ir
