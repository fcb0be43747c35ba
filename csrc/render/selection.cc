#include "render/selection.h"

#include "render/code.h"
#include "render/program.h"

namespace ortweld::cuda {
namespace {

std::string score_expression(const Selection& selection, const Instruction& instruction) {
  if (instruction.kind == Kind::constant) return constant_expression(instruction);
  if (instruction.kind == Kind::input) {
    const bool is_product = instruction.number == selection.product;
    return is_product ? "product" : concat("x", instruction.number, "(row, column)");
  }
  std::vector<std::string> operands;
  for (int operand : instruction.operands) operands.push_back(concat("v", operand));
  return expression(instruction, operands);
}

}  // namespace

std::string render(const Selection& selection, SelectionTile tile) {
  const Program& scores = selection.scores;
  Lines source{0};
  source.add(
      "constexpr int kOperands = ", selection.operands.size() + selection.product.has_value(),
      ", kProduct = ", selection.product.value_or(0), ", kDepth = ", selection.depth, ";");
  source.add("constexpr int kCount = ", selection.count,
             ", kWantsLargest = ", selection.wants_largest, ", kSubtracts = ", selection.subtracts,
             ";");
  source.add("constexpr bool kLeftIsDenseInDepth = ", selection.left_is_dense_in_depth,
             ", kRightIsDenseInDepth = ", selection.right_is_dense_in_depth, ";");
  source.add("constexpr int kTileRows = ", tile.rows, ", kTileColumns = ", tile.columns, ";");
  source.add("#include \"cuda/selection_prelude.cuh\"");
  source.add("struct Scores {\n  const Arguments& a;\n  const int64_t batch;");
  for (int k = 0; k < std::ssize(selection.operands); ++k) {
    if (k == selection.product) continue;
    const auto [has_rows, has_columns] = selection.operands[k];
    source.add("  const Operand<", type_name(scores.input_types[k]), ", ", has_rows, ", ",
               has_columns, "> x", k, "{a.operands[", k, "], batch};");
  }
  source.add(
      "  ORTWELD_INLINE auto operator()(int64_t row, uint32_t column, float product) const {");
  for (int id = 0; id < scores.size(); ++id) {
    source.add("    ", type_name(wide_type(scores[id].type)), " v", id, " = ",
               score_expression(selection, scores[id]), ";");
  }
  source.add("    return v", scores.outputs[0], ";\n  }\n};");

  const auto kernel = [&](int number, std::string_view statement) {
    source.add("extern \"C\" __global__ void __launch_bounds__(kThreads, 512 / kThreads) ",
               kSelectionKernels[number], "(const __grid_constant__ Arguments a) {\n  ", statement,
               "\n}");
  };
  kernel(0, selection.count > 0 ? "select<Scores, Best>(a);" : "select_trues<Scores, false>(a);");
  kernel(1, selection.count > 0 ? "merge_runs(a.header);" : "select_trues<Scores, true>(a);");
  return std::move(source.text);
}

}  // namespace ortweld::cuda
