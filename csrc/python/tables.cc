#include "ir/program.h"
#include "ops/op.h"
#include "passes/unrolling.h"
#include "python/bindings.h"
#include "render/program.h"
#include "render/stage.h"

namespace py = pybind11;

namespace ortweld {
namespace {

constexpr DType kProgramTypes[] = {
#define X(name, ...) DType::name,
    ORTWELD_PROGRAM_TYPES(X)
#undef X
};

bool accepts(const OpcodeInfo& opcode, std::string_view type_name) {
  for (DType type : kProgramTypes) {
    if (name_of(type) == type_name) return contains(opcode.types, type);
  }
  return false;
}

void bind_opcodes(py::module_& module) {
  py::class_<OpcodeInfo>(module, "Opcode")
      .def_readonly("name", &OpcodeInfo::name)
      .def_readonly("arity", &OpcodeInfo::arity)
      .def_readonly("gives_bool", &OpcodeInfo::gives_bool)
      .def_readonly("cost", &OpcodeInfo::cost)
      .def_readonly("onnx", &OpcodeInfo::onnx)
      .def("accepts", &accepts);
  module.attr("OPCODES") = std::vector(std::begin(kOpcodes), std::end(kOpcodes));
}

void bind_signatures(py::module_& module) {
  py::class_<Input>(module, "Input")
      .def_readonly("name", &Input::name)
      .def_property_readonly("on_host",
                             [](const Input& input) { return input.kind == Input::Kind::shape; });
  py::dict signatures;
  for (const OpDefinition* op : kOps) {
    signatures[py::cast(op->name)] = std::vector(op->inputs.begin(), op->inputs.end());
  }
  module.attr("SIGNATURES") = signatures;
}

void bind_types(py::module_& module) {
  py::dict program_types;
  for (DType type : kProgramTypes) program_types[py::int_(int(type))] = name_of(type);
  module.attr("PROGRAM_TYPES") = program_types;

  py::set tensor_types;
  for (int number = 0; number < 64; ++number) {
    if (size_of(DType(number)) > 0) tensor_types.add(number);
  }
  module.attr("TENSOR_TYPES") = py::frozenset(tensor_types);
}

void bind_limits(py::module_& module) {
  module.attr("MAX_INSTRUCTIONS") = kMaxInstructions;
  module.attr("MAX_INPUTS") = kMaxInputs;
  module.attr("MAX_OUTPUTS") = kMaxOutputs;
  module.attr("MAX_REDUCTIONS") = kMaxReductions;
  module.attr("MAX_SCATTER_RANK") = kMaxScatterRank;
  module.attr("MAX_PROGRAM_RANK") = cuda::kMaxRank;
  module.attr("MAX_ROW_SIZE") = kMaxRowSize;
  module.attr("MAX_MATRIX_SIZE") = kMaxMatrixSize;
  module.attr("MAX_SELECTED") = kMaxSelected;
  module.attr("MAX_SELECTION_DEPTH") = kMaxSelectionDepth;
  module.attr("MAX_UNROLLED") = passes::kMaxUnrolled;
  module.attr("MAX_ROW_RANK") = kMaxRowRank;
  module.attr("MAX_NESTED_DEPTH") = NestedModel::kMaxDepth;
  module.attr("MAX_NESTED_MODELS") = NestedModel::kMaxModels;
}

}  // namespace

void bind_tables(py::module_& module) {
  bind_opcodes(module);
  bind_signatures(module);
  bind_types(module);
  bind_limits(module);
  module.attr("DOMAIN") = kDomain;
  module.attr("OPSET_VERSION") = kOpsetVersion;
  module.attr("PROGRAM_VERSION") = ir::kVersion;
  module.attr("COMPILER") = ORTWELD_COMPILER;
  module.attr("CUDA_VERSION") = ORTWELD_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = ORTWELD_CUDA_ARCHITECTURES;
}

}  // namespace ortweld
