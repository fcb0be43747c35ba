#include "passes/partition.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "passes/grouped_kernel.h"
#include "passes/layout.h"
#include "passes/row_kernel.h"
#include "passes/selection.h"
#include "passes/splitting.h"
#include "passes/unrolling.h"

namespace ortweld::passes {
namespace {

bool is_upcast(DType storage, DType type) { return type == DType::f16 && storage == DType::f32; }

void require_holds(DType storage, DType type, const char* what, size_t number) {
  require(is_upcast(storage, type) || stores(storage, type), what, " ", number, " is ", storage,
          ", but the program has ", type);
}

ir::Type as_stored(ir::Type type, DType storage) {
  if (is_upcast(storage, type.element)) type.element = storage;
  return type;
}

class Partitioner final : public Memory {
 public:
  Partitioner(Specialized specialized, const Storage& storage, Fusion fusion)
      : program_(std::move(specialized.program)),
        pipeline_{.solver = std::move(specialized.solver)},
        fusion_(fusion) {
    for (int id : program_.inputs()) {
      const DType stored = storage.inputs[pipeline_.tensors.size()];
      tensors_[id] = add_tensor(as_stored(program_[id].type, stored));
    }
    for (size_t k = 0; k < program_.outputs.size(); ++k) {
      outputs_.push_back(
          add_tensor(as_stored(program_[program_.outputs[k]].type, storage.outputs[k])));
    }
  }

  Pipeline run(ShortDistances distances) {
    find_long_terms();
    std::vector<Result> by_rows;
    for (size_t k = 0; k < outputs_.size(); ++k) {
      const Result result{without_reshapes(program_, program_.outputs[k]), outputs_[k]};
      if (program_[result.id].is_selection()) {
        add_selection(result, distances);
      } else if (fusion_ == Fusion::none || is_flat(result.id) ||
                 is_grouped_product(program_, result.id)) {
        add_lone_kernel(result);
      } else {
        by_rows.push_back(result);
      }
    }
    std::set<ir::Size> spaces;
    for (const Result& result : by_rows) spaces.insert(positions_for(result.id));
    std::map<ir::Size, std::vector<Result>> by_positions;
    for (const Result& result : by_rows)
      by_positions[coarsest(result.id, spaces)].push_back(result);
    for (const auto& [positions, results] : by_positions) add_kernel(positions, results);
    return std::move(pipeline_);
  }

  Pipeline run_over(const ir::Size& positions) {
    std::vector<Result> results;
    for (size_t k = 0; k < outputs_.size(); ++k)
      results.push_back({program_.outputs[k], outputs_[k]});
    add_kernel(positions, results);
    return std::move(pipeline_);
  }

  Buffer buffer_of(int id) override {
    const ir::Sizes shape = program_[id].type.sizes;
    id = without_reshapes(program_, id);
    const ir::Instruction instruction = program_[id];
    if (instruction.kind == ir::Kind::constant && instruction.bits == 0) {
      return {Buffer::kZeros, instruction.type.element, 0, shape};
    }
    if (!tensors_.contains(id) && is_contiguous_slice(instruction)) {
      const std::span<const ir::Size> sizes = instruction.type.sizes;
      const ir::Size stride = ir::product(sizes.subspan(1));
      const Buffer whole = buffer_of(instruction.operands[0]);
      return {whole.tensor, whole.type, stride * instruction.range.start, shape};
    }
    if (!tensors_.contains(id)) store(id);
    const int tensor = tensors_.at(id);
    return {tensor, pipeline_.tensors[tensor].element, 0, shape};
  }

  // One kernel stores all the columns.
  Buffer column_of(int id, int64_t column) override {
    if (!first_columns_.contains(id)) {
      ir::Instruction slice{
          ir::Kind::slice, program_[id].type, {id}, {program_[id].type.rank() - 1}};
      const int64_t count = std::exchange(slice.type.sizes.back(), 1).factor;
      slice.type.element = buffer_of(id).type;
      std::vector<Result> columns;
      for (int64_t k = 0; k < count; ++k) {
        slice.range = {k, 1};
        program_.instructions.push_back(slice);
        columns.push_back({program_.size() - 1, add_tensor(slice.type)});
        tensors_[columns.back().id] = columns.back().tensor;
      }
      first_columns_[id] = columns[0].id;
      add_kernel(ir::product(slice.type.sizes), columns);
    }
    return buffer_of(first_columns_.at(id) + int(column));
  }

  Buffer row_numbers(int index, ir::Size length) override {
    const ir::Sizes shape = program_[index].type.sizes;
    const ir::Type type{DType::i32, {ir::product(shape)}, false};
    if (!row_numbers_.contains({index, length})) {
      const bool is_broadcast = program_[index].kind == ir::Kind::broadcast;
      const Buffer source = buffer_of(is_broadcast ? program_[index].operands[0] : index);
      const int tensor = row_numbers_[{index, length}] = add_tensor(type);
      const auto sizes = [&](ir::Sizes of) {
        return Buffer{Buffer::kShapeOnly, source.type, 0, of};
      };
      pipeline_.kernels.push_back({.code = RowNumbering{},
                                   .inputs = {source, sizes(shape), sizes({length})},
                                   .results = {tensor}});
    }
    return {row_numbers_.at({index, length}), type.element, 0, type.sizes};
  }

  bool is_stored(int id) const override {
    const int source = without_reshapes(program_, id);
    if (long_terms_.contains(id) && (lone_ < 0 || !is_flat(lone_))) return true;
    return program_[source].is_input() || is_grouped_product(program_, source) ||
           (fusion_ == Fusion::none && id != lone_);
  }

  int broadcast(int id, ir::Sizes sizes) override {
    const ir::Type type{program_[id].type.element, std::move(sizes), false};
    program_.instructions.push_back({ir::Kind::broadcast, type, {id}});
    return program_.size() - 1;
  }

 private:
  struct Result {
    int id, tensor;
  };
  struct Selected {
    ir::Kind kind;
    size_t kernel;
  };

  // A whole tensor's reduction has one position. A row kernel would compute its terms on one thread
  // and a step at a time, so a flat kernel makes them first.
  void find_long_terms() {
    for (const ir::Instruction& reduce : program_.instructions) {
      if (reduce.kind != ir::Kind::reduce || ir::product(reduce.type.sizes) != 1) continue;
      const int terms = reduce.operands[0];
      const auto count = pipeline_.solver.value(ir::product(program_[terms].type.sizes));
      if (count > kMaxRowSize && is_flat(terms)) long_terms_.insert(terms);
    }
  }

  // As in edge_index[0].
  bool is_contiguous_slice(const ir::Instruction& slice) const {
    return slice.kind == ir::Kind::slice && slice.axes[0] == 0 && slice.range.step == 1 &&
           program_[without_reshapes(program_, slice.operands[0])].is_input();
  }

  int add_tensor(ir::Type type) {
    pipeline_.tensors.push_back(std::move(type));
    return int(pipeline_.tensors.size()) - 1;
  }

  ir::Size positions_for(int id) const {
    return choose_positions(program_, id, [&](int value) { return is_stored(value); });
  }

  // Results of [E,H,D] and of [E,H] share their work if both are computed for each of E.
  ir::Size coarsest(int id, const std::set<ir::Size>& spaces) const {
    ir::Size positions = positions_for(id);
    if (program_[id].kind == ir::Kind::scatter) return positions;
    for (const ir::Size& other : spaces) {
      const bool is_coarser = other != 1 && ir::divide(positions, other);
      if (is_coarser && fits_rows(program_, id, other, [&](int k) { return is_stored(k); }))
        positions = other;
    }
    return positions;
  }

  void store(int id) {
    constexpr int kMaxNesting = 200;
    require(++nesting_ <= kMaxNesting, "more than ", kMaxNesting,
            " kernels would wait for one another");
    ir::Type type = program_[id].type;
    // The start may have come as float32 in place of float16.
    if (program_[id].kind == ir::Kind::scatter)
      type.element = buffer_of(start_of(program_, id)).type;
    const int tensor = add_tensor(type);
    add_lone_kernel({id, tensor});
    tensors_[id] = tensor;
    --nesting_;
  }

  bool is_flat(int id) const {
    return fusion_ == Fusion::none ? program_[id].is_elementwise()
                                   : prefers_flat_kernel(program_, id);
  }

  void add_lone_kernel(Result result) {
    const int outer = std::exchange(lone_, result.id);
    const DType type = pipeline_.tensors[result.tensor].element;
    if (is_grouped_product(program_, result.id)) {
      Kernel kernel = grouped_kernel(program_, *this, result.id, result.tensor, type);
      pipeline_.kernels.push_back(std::move(kernel));
      tensors_[result.id] = result.tensor;
    } else if (is_flat(result.id)) {
      Kernel kernel = unrolled_kernel(program_, *this, result.id, result.tensor, type);
      pipeline_.kernels.push_back(std::move(kernel));
    } else {
      add_kernel(positions_for(result.id), {result});
    }
    lone_ = outer;
  }

  // A topk and its argtopk share a kernel.
  void add_selection(Result result, ShortDistances distances) {
    const ir::Instruction instruction = program_[result.id];
    const auto key = std::pair(instruction.operands[0], instruction.numbers);
    if (const auto twin = selections_.extract(key); twin && twin.mapped().kind != instruction.kind)
      return pipeline_.kernels[twin.mapped().kernel].results.push_back(result.tensor);
    Kernel kernel = selection_kernel(program_, pipeline_.solver, *this, result.id, distances);
    kernel.results = {result.tensor};
    selections_[key] = {instruction.kind, pipeline_.kernels.size()};
    pipeline_.kernels.push_back(std::move(kernel));
  }

  // The kernels that it needs are added on the way, and so come before it.
  void add_kernel(const ir::Size& positions, const std::vector<Result>& results) {
    RowKernelBuilder builder(program_, pipeline_.solver, *this, positions);
    for (const auto& [id, tensor] : results)
      builder.store(id, tensor, pipeline_.tensors[tensor].element);
    Kernel kernel = builder.finish();
    if (!kernel.results.empty()) pipeline_.kernels.push_back(std::move(kernel));
  }

  ir::Program program_;
  Pipeline pipeline_;
  Fusion fusion_;
  int nesting_ = 0;
  int lone_ = -1;  // the instruction whose own kernel is being written
  std::set<int> long_terms_;
  std::map<int, int> tensors_, first_columns_;  // by instruction
  std::map<std::pair<int, ir::Size>, int> row_numbers_;
  std::map<std::pair<int, std::vector<int64_t>>, Selected> selections_;  // by scores and settings
  std::vector<int> outputs_;
};

}  // namespace

void require_storage(const ir::Program& program, const Storage& storage) {
  const std::vector<int> inputs = program.inputs();
  require(
      storage.inputs.size() == inputs.size() && storage.outputs.size() == program.outputs.size(),
      "the node has ", storage.inputs.size(), " inputs and ", storage.outputs.size(),
      " outputs, but its program has ", inputs.size(), " and ", program.outputs.size());
  for (size_t k = 0; k < inputs.size(); ++k) {
    require_holds(storage.inputs[k], program[inputs[k]].type.element, "input", k);
  }
  for (size_t k = 0; k < program.outputs.size(); ++k) {
    require_holds(storage.outputs[k], program[program.outputs[k]].type.element, "output", k);
  }
}

Storage plain_storage(const ir::Program& program) {
  Storage storage;
  for (int id : program.inputs()) storage.inputs.push_back(program[id].type.element);
  for (int id : program.outputs) storage.outputs.push_back(program[id].type.element);
  return storage;
}

Pipeline partition(Specialized specialized, const Storage& storage, Fusion fusion,
                   ShortDistances distances) {
  specialized.program = split_early(specialized.program);
  return Partitioner(std::move(specialized), storage, fusion).run(distances);
}

Pipeline partition_over(const ir::Size& positions, Specialized specialized,
                        const Storage& storage) {
  return Partitioner(std::move(specialized), storage, Fusion::rows).run_over(positions);
}

}  // namespace ortweld::passes
