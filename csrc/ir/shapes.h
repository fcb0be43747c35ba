// The shape of each instruction. The same rules serve the verifier, which knows only what the
// program claims, and `specialize` and the matrix schedule, which also know one run's sizes.
#pragma once

#include "ir/program.h"

namespace ortweld::ir {

// Where a bound of a crop lies in an axis.
inline int64_t clamped_bound(int64_t bound, int64_t length) {
  return bound < 0 ? greater<int64_t>(bound + length, 0) : lesser(bound, length);
}

class ShapeInference {
 public:
  using Operands = std::vector<Type>;

  // `names` are the program's, which the claims use. Without a run, the solver has no values.
  ShapeInference(SizeSolver& solver, const std::vector<std::string>& names, bool has_run)
      : solver_(solver), names_(names), has_run_(has_run) {}

  // Throws if the operands do not fit the instruction, or the result does not fit its claim.
  Type infer(const Instruction& instruction, std::span<const Instruction> earlier);

  // Likewise, from the operands' types, and without a look at the claim.
  Type derive(const Instruction& instruction, const Operands& operands);

  // Throws if a value of the type `found` does not fit the claim. A name that is new takes its
  // meaning from it.
  Type settle(const Type& claim, Type found);

 private:
  Type broadcast(const Type& a, const Type& b);
  Type broadcast_to(const Type& source, const Type& claim);
  void fix_last_sizes(const Type& source, const Type& target);
  Type reshape(const Type& source, Type target);
  Type reshape_as_onnx(const Type& source, Type target, bool allows_zero);
  Type unsqueeze(Type source, int64_t axis);
  Type crop(Type source, int64_t start, int64_t end);
  Type transpose(const Type& source, std::span<const int> axes);
  Type slice(Type source, int axis, const SliceRange& range);
  Type join(const Operands& pieces, std::span<const int> axes);
  Type gather(const Type& table, Type index);
  Type scatter(const ScatterMode& mode, const Operands& operands);
  Type gather_along(const Type& table, const Type& index, int axis);
  Type scatter_along(const ScatterMode& mode, const Operands& operands, int axis);
  Type reduce(Type source, std::span<const int> axes);
  Type dot(const Type& left, const Type& right);
  Type grouped_dot(const Type& rows, const Type& matrices, Type groups);
  Type item(Type tensor, int axis);
  Type stack(Type item, int axis);
  Type convolve(const Type& image, const Type& kernel, std::span<const int64_t> numbers);
  Type sample(const Type& image, Type grid);
  Type select(Type scores, std::span<const int64_t> numbers);

  // Nothing if one of its names has no meaning yet.
  std::optional<Size> meaning_of(const Size& claimed) const;
  bool define(const Size& claimed, const Size& found);
  bool equate(std::span<const Size> a, std::span<const Size> b);
  void require_single(const Type& type, std::string_view what);
  void require_axis(const Type& type, int axis) const;
  std::string show_claim(Type claim) const;
  std::string show(const Type& type) const;

  SizeSolver& solver_;
  const std::vector<std::string>& names_;
  bool has_run_;
  std::vector<std::optional<Size>> meanings_;  // by name
};

}  // namespace ortweld::ir
