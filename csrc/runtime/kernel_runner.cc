#include "runtime/kernel_runner.h"

#include <algorithm>

#include "core/too_large.h"
#include "passes/table_hoisting.h"

namespace ortweld {
namespace {

// A table's kernel has a position for each row of the one input that it loads by position.
int64_t table_rows(const RowProgram& table, std::span<const Tensor> inputs) {
  const auto load = std::ranges::find_if(table.instructions, [](const RowInstruction& step) {
    return step.kind == Kind::load && !step.is_shared();
  });
  return inputs[load->number].shape.count() / load->size();
}

void require_fits_interpreter(const RowProgram& program) {
  constexpr int64_t kMaxWidth = 1 << 26, kMaxElements = 1 << 30;
  int64_t elements = 0;
  for (const RowInstruction& step : program.instructions) {
    require_room(step.shape.count() <= kMaxWidth, "a row has more than ", kMaxWidth, " elements");
    elements += step.size();
  }
  require_room(elements <= kMaxElements, "the program is too long for rows this wide");
}

}  // namespace

KernelRunner::KernelRunner(RowProgram program, int input_count, Device& device, IndexPolicy policy)
    : device_(device), policy_(policy), loop_(ScatterLoop::match(program)) {
  if (loop_) return;
  require_fits_interpreter(program);
  if (std::optional<HoistedProgram> split = hoist_to_tables(program, input_count)) {
    for (RowProgram& table : split->tables) {
      tables_.emplace_back(std::move(table), device, IndexPolicy{}).prepare();
    }
    rest_.emplace(std::move(split->rest), device, policy);
  }
  whole_.emplace(std::move(program), device, policy);
  (rest_ ? rest_ : whole_)->prepare();
}

void KernelRunner::run(Context& context, int64_t positions, std::vector<Tensor> inputs,
                       std::span<void* const> results) const {
  if (loop_) return loop_->run(context, device_, policy_, positions, inputs, results[0]);
  const bool hoists = rest_ && has_smaller_tables(positions, inputs);
  if (hoists) append_tables(context, inputs);
  (hoists ? rest_ : whole_)->run(context, positions, inputs, results);
}

bool KernelRunner::has_smaller_tables(int64_t positions, std::span<const Tensor> inputs) const {
  // Padding costs next to nothing, and a mask of a table's rows may keep few of them.
  if (policy_.skips_padding) positions /= 2;
  return std::ranges::all_of(tables_, [&](const RowsRunner& table) {
    return table_rows(table.program(), inputs) <= positions;
  });
}

void KernelRunner::append_tables(Context& context, std::vector<Tensor>& inputs) const {
  for (const RowsRunner& table : tables_) {
    const RowProgram& program = table.program();
    const int64_t rows = table_rows(program, inputs);
    std::vector<void*> results;
    for (const Store& store : program.stores) {
      Tensor result{nullptr, store.type, {rows, program[store.value].size()}};
      result.data = context.scratch(result.bytes());
      results.push_back(result.data);
      inputs.push_back(std::move(result));
    }
    table.run(context, rows, inputs, results);
  }
}

}  // namespace ortweld
