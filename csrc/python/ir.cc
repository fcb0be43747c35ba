#include <pybind11/operators.h>

#include "ir/text.h"
#include "passes/partition.h"
#include "passes/plans.h"
#include "passes/scan.h"
#include "passes/schedules.h"
#include "python/bindings.h"

namespace py = pybind11;
using namespace py::literals;

namespace ortweld {
namespace {

using Dimensions = std::vector<std::vector<int64_t>>;

// Types cross as ONNX's numbers, and the members of other enums by their names in the text.
template <class Enum>
Enum named(std::string_view name, std::span<const std::string_view> names) {
  return Enum(parse_choice(name, names, "name"));
}

passes::Specialized specialize(const ir::Program& program, const Dimensions& dimensions) {
  require(dimensions.size() == program.inputs().size(), "each input needs a shape");
  std::vector<Shape> shapes;
  for (const std::vector<int64_t>& sizes : dimensions)
    shapes.emplace_back(sizes.begin(), sizes.end());
  const passes::Schedule schedule = passes::choose_schedule(program);
  require(schedule != passes::Schedule::matrices, "the matrix schedule has no key");
  require(schedule != passes::Schedule::moves, "the schedule of moves has no key");
  require(schedule != passes::Schedule::scan, "a scan is specialized for each iteration");
  return passes::specialize(program, shapes);
}

std::string show_kernels(const ir::Program& program, const Dimensions& dimensions, bool fuses) {
  const passes::Fusion fusion = fuses ? passes::Fusion::rows : passes::Fusion::none;
  const passes::Specialized specialized = specialize(program, dimensions);
  const passes::Pipeline pipeline =
      passes::partition(specialized, passes::plain_storage(program), fusion);
  return passes::print(pipeline, specialized.program.size_names);
}

// Whether a size that the program leaves open would be part of its key.
bool is_compiled_for_each_size(const ir::Program& program) {
  if (program.has(ir::Kind::scan))
    return passes::likely_kernel(program).pipeline.solver.has_fixed();
  if (passes::choose_schedule(program) != passes::Schedule::rows) return false;
  passes::Specialized specialized = passes::specialize_ahead(program);
  return passes::partition(std::move(specialized), passes::plain_storage(program))
      .solver.has_fixed();
}

void bind_program(py::module_& module) {
  using ir::Instruction, ir::ScatterMode;
  py::class_<ir::Size>(module, "Size")
      .def(py::init([](std::optional<int64_t> number) {
        require(number.value_or(0) >= 0, "a size cannot be negative");
        return number ? ir::Size(*number) : ir::Size::unknown();
      }))
      .def_property_readonly("number",
                             [](const ir::Size& self) {
                               return self.is_number() ? std::optional(self.factor) : std::nullopt;
                             })
      .def(py::self == py::self)
      .def(py::self * py::self);

  py::class_<ScatterMode>(module, "ScatterMode")
      .def(py::init([](std::string_view reduction, bool broadcasts_index, bool divides,
                       bool counts_index, std::optional<std::string_view> reset) {
             ScatterMode mode{named<Reduction>(reduction, kReductionNames), broadcasts_index,
                              divides, divides && counts_index};
             if (reset) mode.reset = named<Reduction>(*reset, kReductionNames);
             return mode;
           }),
           "reduction"_a, "broadcasts_index"_a, "divides"_a, "counts_index"_a, "reset"_a)
      .def_property_readonly(
          "reduction", [](const ScatterMode& mode) { return kReductionNames[int(mode.reduction)]; })
      .def_property_readonly("reset",
                             [](const ScatterMode& mode) {
                               return mode.reset ? std::optional(kReductionNames[int(*mode.reset)])
                                                 : std::nullopt;
                             })
      .def_readonly("divides", &ScatterMode::divides)
      .def_readonly("counts_index", &ScatterMode::counts_index)
      .def_readonly("has_plan", &ScatterMode::has_plan);

  py::class_<Instruction>(module, "Instruction")
      .def_property_readonly("name", &Instruction::name)
      .def_property_readonly("dtype",
                             [](const Instruction& self) { return int(self.type.element); })
      .def_property_readonly("sizes", [](const Instruction& self) { return self.type.sizes; })
      .def_property_readonly("fold",
                             [](const Instruction& self) { return kFoldNames[int(self.fold)]; })
      .def_property_readonly("range",
                             [](const Instruction& self) {
                               return std::tuple(self.range.start, self.range.count,
                                                 self.range.step);
                             })
      .def_readonly("operands", &Instruction::operands)
      .def_readonly("axes", &Instruction::axes)
      .def_readonly("numbers", &Instruction::numbers)
      .def_readonly("flags", &Instruction::flags)
      .def_readonly("bits", &Instruction::bits)
      .def_readonly("scatter", &Instruction::scatter);

  py::class_<ir::Program>(module, "Program")
      .def_static("parse", &ir::parse)
      .def("__str__", &ir::print)
      .def("is_compiled_for_each_size", &is_compiled_for_each_size)
      .def("with_plan", &passes::with_plan)
      .def_property_readonly("instructions",
                             [](const ir::Program& self) { return self.instructions; })
      .def_readonly("outputs", &ir::Program::outputs)
      .def("specialized", [](const ir::Program& self,
                             const Dimensions& shapes) { return specialize(self, shapes).program; })
      .def("show_kernels", &show_kernels, "shapes"_a, "fuses"_a = true);
}

void bind_builder(py::module_& module) {
  using ir::Builder;
  py::class_<Builder>(module, "Builder")
      .def(py::init())
      .def("__len__", [](const Builder& self) { return self.program().size(); })
      .def("dtype", [](const Builder& self, int value) { return int(self.type(value).element); })
      .def("size", &Builder::size)
      .def("input",
           [](Builder& self, int dtype, std::optional<ir::Sizes> sizes) {
             return self.input({DType(dtype), sizes.value_or(ir::Sizes{}), !sizes});
           })
      .def("sizes",
           [](Builder& self, std::optional<ir::Sizes> sizes) {
             return self.sizes(sizes.value_or(ir::Sizes{}), !sizes);
           })
      .def("constant", [](Builder& self, int dtype,
                          double number) { return self.constant(DType(dtype), number); })
      .def("integer", [](Builder& self, int dtype,
                         int64_t number) { return self.integer(DType(dtype), number); })
      .def("apply",
           [](Builder& self, std::string_view opcode, const py::args& operands) {
             return self.apply(ir::parse_opcode(opcode), operands.cast<std::vector<int>>());
           })
      .def(
          "cast",
          [](Builder& self, int value, int dtype, bool saturate) {
            return self.cast(value, DType(dtype), saturate);
          },
          "value"_a, "dtype"_a, "saturate"_a = false)
      .def("select",
           [](Builder& self, int condition, int a, int b, std::string_view strategy) {
             return self.select(condition, a, b, named<Strategy>(strategy, kStrategyNames));
           })
      .def("condition", &Builder::condition)
      .def("reshape", &Builder::reshape)
      .def("reshape_like", &Builder::reshape_like)
      .def("claim", &Builder::claim)
      .def("broadcast", &Builder::broadcast)
      .def("broadcast_with", &Builder::broadcast_with)
      .def("transpose", &Builder::transpose)
      .def("slice", [](Builder& self, int value, int axis, int64_t start, int64_t count,
                       int64_t step) { return self.slice(value, axis, {start, count, step}); })
      .def("concat", &Builder::concat)
      .def("gather", &Builder::gather, "table"_a, "index"_a, "axis"_a = 0)
      .def("scatter", &Builder::scatter)
      .def("reduce",
           [](Builder& self, int value, std::string_view fold, std::optional<int> axis) {
             return self.reduce(value, named<Fold>(fold, kFoldNames), axis);
           })
      .def("dot", &Builder::dot)
      .def("grouped_dot", &Builder::grouped_dot)
      .def("scan", &Builder::scan)
      .def("state",
           [](Builder& self, int scan, int initial, std::optional<ir::Sizes> sizes,
              bool is_condition) {
             const ir::Type type{self.type(initial).element, sizes.value_or(ir::Sizes{}), !sizes};
             return self.state(scan, initial, type, is_condition);
           })
      .def("item", &Builder::item)
      .def("last", &Builder::last)
      .def("stack", &Builder::stack)
      .def("emit",
           [](Builder& self, std::string_view name, std::vector<int> operands,
              std::vector<int64_t> numbers) {
             // Any other kind would lack its attributes.
             constexpr std::string_view kNames[] = {"reshape", "unsqueeze", "crop",   "concat",
                                                    "softmax", "conv",      "sample", "topk",
                                                    "argtopk", "nonzero"};
             parse_choice(name, kNames, "instruction");
             return self.emit(named<ir::Kind>(name, ir::kKindNames), operands, numbers);
           })
      .def("move",
           [](Builder& self, std::string_view name, std::vector<int> operands,
              std::vector<int> axes, std::vector<int64_t> numbers, std::set<std::string> flags) {
             ir::Instruction move{named<ir::Kind>(name, ir::kKindNames),
                                  {self.type(operands.at(0)).element},
                                  operands,
                                  axes,
                                  numbers};
             require(move.is_move(), "it is no move");
             if (flags.contains("number")) move.type.element = DType::i64;
             move.flags = std::move(flags);
             return self.add(std::move(move));
           })
      .def("finish", &Builder::finish);
}

}  // namespace

void bind_ir(py::module_& module) {
  bind_program(module);
  bind_builder(module);
}

}  // namespace ortweld
