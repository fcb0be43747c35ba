// ortweld._native: lets the rewriter use the tables and the checks that the kernels use.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/chain.h"
#include "core/table_hoisting.h"
#include "python/validation.h"
#include "render/program.h"
#include "render/stage.h"

namespace py = pybind11;
using namespace ortweld;

namespace {

std::map<int, std::string_view> program_types() {
#define X(name, number, Type) {number, name_of(DType::name)},
  return {ORTWELD_PROGRAM_TYPES(X)};
#undef X
}

std::map<std::string, std::vector<Input>> signatures() {
  std::map<std::string, std::vector<Input>> table;
  for (const OpDefinition* op : kOps) table[op->name].assign(op->inputs.begin(), op->inputs.end());
  return table;
}

// The stages that a run with many positions has.
std::vector<std::string> render_rows(std::string_view text, bool planned) {
  std::vector<RowProgram> programs{RowProgram::parse(text)};
  if (auto hoisted = hoist_to_tables(programs[0], kMaxInputs)) {
    programs = std::move(hoisted->tables);
    programs.push_back(std::move(hoisted->rest));
  }
  std::vector<std::string> sources;
  for (const RowProgram& program : programs) {
    const Walks walks = usual_walks(program, [&](const Workload&) { return planned; });
    for (const Stage& stage : split_into_stages(program, walks))
      sources.push_back(cuda::render(stage).source);
  }
  return sources;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_exception<Error>(module, "ProgramError", PyExc_ValueError);

  py::class_<OpcodeInfo>(module, "Opcode")
      .def_readonly("name", &OpcodeInfo::name)
      .def_readonly("arity", &OpcodeInfo::arity)
      .def_readonly("gives_bool", &OpcodeInfo::gives_bool)
      .def_readonly("cost", &OpcodeInfo::cost)
      .def_readonly("onnx", &OpcodeInfo::onnx)
      .def("accepts", [](const OpcodeInfo& info, std::string_view type) {
        return contains(info.types, parse_type(type));
      });

  py::class_<Input>(module, "Input")
      .def_readonly("name", &Input::name)
      .def_property_readonly("on_host",
                             [](const Input& input) { return input.kind == Input::Kind::shape; });

  module.attr("SIGNATURES") = signatures();
  module.attr("OPCODES") = std::vector(std::begin(kOpcodes), std::end(kOpcodes));
  module.attr("PROGRAM_TYPES") = program_types();
  module.attr("DOMAIN") = kDomain;
  module.attr("OPSET_VERSION") = kOpsetVersion;
  module.attr("PROGRAM_VERSION") = kProgramVersion;
  module.attr("MAX_INSTRUCTIONS") = kMaxInstructions;
  module.attr("MAX_INPUTS") = kMaxInputs;
  module.attr("MAX_OUTPUTS") = kMaxOutputs;
  module.attr("MAX_REDUCTIONS") = kMaxReductions;
  module.attr("MAX_CHAIN_STEPS") = kMaxChainSteps;
  module.attr("MAX_SCATTER_RANK") = kMaxScatterRank;
  module.attr("MAX_PROGRAM_RANK") = cuda::kMaxRank;
  module.attr("MAX_ROW_SIZE") = kMaxRowSize;
  module.attr("MAX_MATRIX_SIZE") = kMaxMatrixSize;
  module.attr("MAX_ROW_RANK") = kMaxRowRank;
  module.attr("MAX_LOADS") = kMaxLoads;
  module.attr("MAX_SEGMENTS") = kMaxSegments;
  module.attr("MAX_SHAPE_INPUTS") = kMaxShapeInputs;
  module.attr("CUDA_ARCHITECTURES") = ORTWELD_CUDA_ARCHITECTURES;
  module.attr("CUDA_VERSION") = ORTWELD_CUDA_VERSION;
  module.attr("COMPILER") = ORTWELD_COMPILER;

  module.def("validate_program", [](std::string_view text) { Program::parse(text); });
  module.def("validate_node", validate_node);
  module.def("render_cuda",
             [](std::string_view text) { return cuda::render(Program::parse(text)); });
  module.def("render_cuda_rows", render_rows);
}
