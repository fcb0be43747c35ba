// libFuzzer's entry point. Text is refused with an Error, or else everything after the parser
// copes.
#include "core/chain.h"
#include "core/hoisting.h"
#include "core/nested_model.h"
#include "core/schedule.h"
#include "core/table_hoisting.h"
#include "render/program.h"
#include "render/stage.h"

using namespace ortweld;

namespace {

void exercise(const Program& program) {
  cuda::render(program);
  std::vector<Tensor> inputs;
  for (DType type : program.input_types) {
    inputs.push_back({nullptr, type, Shape(inputs.size() % 3, int64_t(inputs.size() % 2 + 1))});
  }
  const ProgramShapes shapes = infer_shapes(program, inputs);
  if (!shapes.problem) schedule(program.given(values_to_hoist(program, shapes, 0)));
  std::vector<DType> outputs;
  for (int id : program.outputs)
    outputs.push_back(program[id].type == DType::f16 ? DType::f32 : program[id].type);
  schedule(program.adapt(program.input_types, outputs));
  for (int id = 0; id < program.size(); ++id) {
    if (program[id].kind == Kind::condition) schedule(program.decide(id, id % 2));
  }
}

void exercise(const RowProgram& program) {
  for (const RowInstruction& row : program.instructions) {
    if (row.kind != Kind::view) continue;
    const int size = program[row.operands[0]].size();
    for (int element : viewed_elements(row)) {
      if (element < 0 || element >= size) __builtin_trap();
    }
  }
  for (bool planned : {false, true}) {
    const Walks walks = usual_walks(program, [&](const Workload&) { return planned; });
    for (const Stage& stage : split_into_stages(program, walks)) {
      try {
        cuda::render(stage, {planned ? cuda::Alignment::packs : cuda::Alignment::elements});
      } catch (const Error&) {  // too long
      }
    }
  }
  if (const auto hoisted = hoist_to_tables(program, kMaxInputs)) {
    for (const RowProgram& table : hoisted->tables) exercise(table);
    exercise(hoisted->rest);
  }
}

template <class Parsed>
void parse_and_exercise(std::string_view text) {
  std::optional<Parsed> program;
  try {
    program = Parsed::parse(text);
  } catch (const Error&) {
    return;
  }
  exercise(*program);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  parse_and_exercise<Program>(text);
  parse_and_exercise<RowProgram>(text);
  try {
    Chain::parse(text, 3, [](int) { return "ortweld 1\n%0 = input f32\noutput %0"; });
  } catch (const Error&) {
  }
  try {
    const DType types[] = {DType::f32, DType::f32};
    NestedModel::parse(std::string(text), types, std::span(types, 1));
  } catch (const Error&) {
  }
  with_node_names(text, text);
  return 0;
}
