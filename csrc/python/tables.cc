#include "python/tables.h"

#include "core/chain.h"
#include "ops/op.h"
#include "render/program.h"
#include "render/stage.h"

namespace ortweld {
namespace {

using Texts = std::vector<std::string>;

constexpr DType kProgramTypes[] = {
#define X(name, ...) DType::name,
    ORTWELD_PROGRAM_TYPES(X)
#undef X
};

// Nothing in the tables needs an escape.
std::string text(std::string_view value) { return concat('"', value, '"'); }
std::string flag(bool value) { return value ? "true" : "false"; }

std::string joined(const Texts& items) {
  std::string result;
  for (const std::string& item : items) result.append(result.empty() ? "" : ",").append(item);
  return result;
}

std::string list(const Texts& items) { return concat('[', joined(items), ']'); }
std::string object(const Texts& members) { return concat('{', joined(members), '}'); }

template <class Value>
std::string member(std::string_view name, const Value& value) {
  return concat(text(name), ":", value);
}

std::string signatures() {
  Texts ops;
  for (const OpDefinition* op : kOps) {
    Texts inputs;
    for (const Input& input : op->inputs) {
      inputs.push_back(list({text(input.name), flag(input.kind == Input::Kind::shape)}));
    }
    ops.push_back(member(op->name, list(inputs)));
  }
  return object(ops);
}

std::string tensor_types() {
  Texts numbers;
  for (int number = 0; number < 64; ++number) {
    if (size_of(DType(number)) > 0) numbers.push_back(concat(number));
  }
  return list(numbers);
}

std::string opcodes() {
  Texts rows;
  for (const OpcodeInfo& info : kOpcodes) {
    Texts types;
    for (DType type : kProgramTypes) {
      if (contains(info.types, type)) types.push_back(text(name_of(type)));
    }
    rows.push_back(list({text(info.name), concat(info.arity), flag(info.gives_bool),
                         concat(info.cost), text(info.onnx), list(types)}));
  }
  return list(rows);
}

std::string program_types() {
  Texts pairs;
  for (DType type : kProgramTypes) pairs.push_back(list({concat(int(type)), text(name_of(type))}));
  return list(pairs);
}

}  // namespace

std::string tables_as_json() {
  return object({
      member("signatures", signatures()),
      member("opcodes", opcodes()),
      member("program_types", program_types()),
      member("tensor_types", tensor_types()),
      member("domain", text(kDomain)),
      member("opset_version", kOpsetVersion),
      member("program_version", kProgramVersion),
      member("max_instructions", kMaxInstructions),
      member("max_inputs", kMaxInputs),
      member("max_outputs", kMaxOutputs),
      member("max_reductions", kMaxReductions),
      member("max_chain_steps", kMaxChainSteps),
      member("max_scatter_rank", kMaxScatterRank),
      member("max_program_rank", cuda::kMaxRank),
      member("max_row_size", kMaxRowSize),
      member("max_matrix_size", kMaxMatrixSize),
      member("max_row_rank", kMaxRowRank),
      member("max_loads", kMaxLoads),
      member("max_segments", kMaxSegments),
      member("max_shape_inputs", kMaxShapeInputs),
      member("max_nested_depth", NestedModel::kMaxDepth),
      member("max_nested_models", NestedModel::kMaxModels),
      member("cuda_architectures", text(ORTWELD_CUDA_ARCHITECTURES)),
      member("cuda_version", text(ORTWELD_CUDA_VERSION)),
      member("compiler", text(ORTWELD_COMPILER)),
  });
}

}  // namespace ortweld
