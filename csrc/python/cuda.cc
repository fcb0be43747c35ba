#include "nvrtc/compilation.h"
#include "passes/flat_kernel.h"
#include "passes/partition.h"
#include "passes/predication.h"
#include "passes/scan.h"
#include "passes/schedules.h"
#include "passes/steps.h"
#include "passes/table_hoisting.h"
#include "python/bindings.h"
#include "render/program.h"
#include "render/selection.h"
#include "render/stage.h"

namespace py = pybind11;

namespace ortweld {
namespace {

// The parts that a run with many positions has.
std::vector<RowProgram> parts_of(const passes::Kernel& kernel) {
  if (!std::holds_alternative<RowProgram>(kernel.code)) return {};
  const RowProgram& whole = std::get<RowProgram>(kernel.code);
  std::optional<HoistedProgram> hoisted = hoist_to_tables(whole, int(kernel.inputs.size()));
  if (!hoisted) return {whole};
  hoisted->tables.push_back(hoisted->rest);
  return hoisted->tables;
}

std::vector<std::string> render_cuda(const ir::Program& program, bool planned) {
  const passes::Schedule schedule = passes::choose_schedule(program);
  if (schedule == passes::Schedule::flat) return {cuda::render(*passes::flat_kernel(program))};
  if (schedule == passes::Schedule::scan)
    return {cuda::render(passes::likely_kernel(program).stage).source};
  std::vector<std::string> sources;
  if (schedule == passes::Schedule::moves) {
    const std::optional<passes::Part> select = passes::predicated(program);
    return select ? render_cuda(select->program, planned) : sources;
  }
  if (schedule == passes::Schedule::matrices) {
    for (const passes::Steps& side :
         passes::cut_into_steps(program, passes::plain_storage(program), false).sides) {
      for (const passes::Step& step : side.steps) {
        if (step.kernel) sources.push_back(cuda::render(*step.kernel));
      }
    }
    return sources;
  }
  const passes::Specialized specialized = passes::specialize_ahead(program);
  const passes::Pipeline pipeline = passes::partition(specialized, passes::plain_storage(program));
  for (const passes::Kernel& kernel : pipeline.kernels) {
    if (const auto* flat = std::get_if<Program>(&kernel.code)) {
      sources.push_back(cuda::render(*flat));
      continue;
    }
    if (const auto* code = std::get_if<passes::SelectionCode>(&kernel.code)) {
      for (const cuda::SelectionTile tile : {cuda::kLargeTile, cuda::kSmallTile})
        sources.push_back(cuda::render(code->selection, tile));
    }
    for (const RowProgram& part : parts_of(kernel)) {
      const Walks walks = usual_walks(part, [&](const Workload&) { return planned; });
      for (const Stage& stage : split_into_stages(part, walks)) {
        sources.push_back(cuda::render(stage).source);
      }
    }
  }
  return sources;
}

struct PendingCode {
  std::shared_ptr<cuda::Compilation> compilation;

  py::bytes wait() const {
    const std::string* code;
    {
      const py::gil_scoped_release other_threads_may_run;
      code = &cuda::wait_for_code(compilation);
    }
    return *code;
  }
};

PendingCode compile_cuda(std::string source, int capability, int reserve) {
  return {cuda::start_compiling(std::move(source), capability, reserve)};
}

}  // namespace

void bind_cuda(py::module_& module) {
  module.def("render_cuda", &render_cuda, py::arg("program"), py::arg("planned") = true);
  py::class_<PendingCode>(module, "PendingCode").def("wait", &PendingCode::wait);
  module.def("compile_cuda", &compile_cuda, py::arg("source"), py::arg("capability"),
             py::arg("reserve") = 0);
}

}  // namespace ortweld
