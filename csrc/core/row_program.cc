#include "core/row_program.h"

namespace ortweld {
namespace {

// The type in which a tensor that is stored so is read or written.
DType held_type(DType storage, DType type, const char* what, size_t number) {
  if (type == DType::f16 && storage == DType::f32) return storage;
  require(stores(storage, type), what, " ", number, " is ", storage, ", but the program has ",
          type);
  return type;
}

}  // namespace

int64_t cost_of(const RowProgram& program, int id) {
  constexpr int kProductsPerAddition = 4;  // they stay in registers
  const RowInstruction& row = program[id];
  if (row.kind != Kind::matmul) return int64_t(row.size()) * greater(row.cost(), 1);
  return row.size() * ceil_div(program[row.operands[1]].shape[0], kProductsPerAddition);
}

std::vector<int> viewed_elements(const RowInstruction& view) {
  std::vector<int> elements(view.size());
  for (size_t k = 0; k < elements.size(); ++k) {
    int64_t element = view.offset, rest = int64_t(k);
    for (int d = view.shape.rank() - 1; d >= 0; --d) {
      element += rest % view.shape[d] * view.strides[d];
      rest /= view.shape[d];
    }
    elements[k] = int(element);
  }
  return elements;
}

bool repeats_each_element(const RowInstruction& view, int size) {
  if (view.size() % size != 0) return false;
  const std::vector<int> elements = viewed_elements(view);
  const int repeats = view.size() / size;
  for (int k = 0; k < std::ssize(elements); ++k) {
    if (elements[k] != k / repeats) return false;
  }
  return true;
}

void RowProgram::adapt(std::span<const DType> input_storage,
                       std::span<const DType> output_storage) {
  require(output_storage.size() == stores.size(), "the node has ", output_storage.size(),
          " outputs, but its program has ", stores.size(), " stores");
  const auto storage = [&](size_t number) {
    require(number < input_storage.size(), "the program reads input ", number,
            ", but the node has ", input_storage.size(), " after its shapes");
    return input_storage[number];
  };
  const auto input = [&](size_t number, DType type) {
    return held_type(storage(number), type, "input", number);
  };
  const auto adapt_scatter = [&](Scatter& scatter) {
    scatter.type = input(scatter.start, scatter.type);
    if (scatter.reset_value) {
      require(input(*scatter.reset_value, scatter.type) == scatter.type,
              "a reset value must be stored like the start");
    }
  };

  for (RowInstruction& instruction : instructions) {
    if (instruction.kind == Kind::index || instruction.kind == Kind::load) {
      instruction.type = input(instruction.number, instruction.type);
    }
    if (instruction.plan) {
      for (int number : *instruction.plan) input(number, DType::i32);
    }
    if (instruction.kind == Kind::segment) adapt_scatter(instruction.scatter);
  }
  for (size_t k = 0; k < stores.size(); ++k) {
    Store& store = stores[k];
    store.type = held_type(output_storage[k], store.type, "output", k);
    if (store.like) storage(*store.like);
    if (!store.scatters()) continue;
    adapt_scatter(store.scatter);
    require(store.scatter.type == store.type, "output ", k, " must be stored like its start");
  }
}

}  // namespace ortweld
