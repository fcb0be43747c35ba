// The C functions behind src/ortweld/_native.py, which declares the same structures. They change
// with the package, and are for no other caller.
#include "core/table_hoisting.h"
#include "python/tables.h"
#include "python/validation.h"
#include "render/program.h"
#include "render/stage.h"
#ifdef ORTWELD_WITH_CUDA
#include "cuda/compiler.h"
#endif

using namespace ortweld;

struct Text {
  const char* data;
  size_t size;

  operator std::string_view() const { return {data, size}; }
};

struct Attribute {
  Text name;
  char kind;  // 'i', 'f' or 's' says which member holds the value
  int64_t integer;
  float real;
  Text text;
};

struct Reply {
  enum Status { kDone, kRefused, kOutOfMemory, kFailed };
  const char* text;  // the result or the error, until this thread's next call
  Status status;
};

namespace {

template <class Action>
Reply reply(Action&& action) {
  thread_local std::string text;
  try {
    text = action();
    return {text.c_str(), Reply::kDone};
  } catch (const std::bad_alloc&) {
    return {"out of memory", Reply::kOutOfMemory};
  } catch (const std::exception& error) {
    text = error.what();
    return {text.c_str(), dynamic_cast<const Error*>(&error) ? Reply::kRefused : Reply::kFailed};
  }
}

Attributes::mapped_type value_of(const Attribute& attribute) {
  if (attribute.kind == 'i') return attribute.integer;
  if (attribute.kind == 'f') return attribute.real;
  if (attribute.kind == 's') return std::string(attribute.text);
  return std::monostate();
}

}  // namespace

#define ORTWELD_EXPORT extern "C" __attribute__((visibility("default")))

ORTWELD_EXPORT Reply ortweld_tables() { return reply(tables_as_json); }

ORTWELD_EXPORT Reply ortweld_validate_program(Text program) {
  return reply([&] {
    Program::parse(program);
    return "";
  });
}

// `types` has the inputs' and then the outputs'. An input that is left out has -1.
ORTWELD_EXPORT Reply ortweld_validate_node(Text op_type, const Attribute* attributes,
                                           const int* types, int attribute_count, int input_count,
                                           int output_count) {
  return reply([&] {
    Attributes values;
    for (const Attribute& attribute : std::span(attributes, attribute_count)) {
      values[std::string(attribute.name)] = value_of(attribute);
    }
    std::vector<std::optional<int>> inputs(input_count);
    for (int k = 0; k < input_count; ++k) {
      if (types[k] >= 0) inputs[k] = types[k];
    }
    const int* outputs = types + input_count;
    validate_node(op_type, values, inputs, {outputs, outputs + output_count});
    return "";
  });
}

ORTWELD_EXPORT Reply ortweld_render_cuda(Text program) {
  return reply([&] { return cuda::render(Program::parse(program)); });
}

// A form feed ends each stage's source.
ORTWELD_EXPORT Reply ortweld_render_cuda_rows(Text text, int planned) {
  return reply([&] {
    std::vector<RowProgram> programs{RowProgram::parse(text)};
    // The stages that a run with many positions has.
    if (auto hoisted = hoist_to_tables(programs[0], kMaxInputs)) {
      programs = std::move(hoisted->tables);
      programs.push_back(std::move(hoisted->rest));
    }
    std::string sources;
    for (const RowProgram& program : programs) {
      const auto walks = usual_walks(program, [&](const Workload&) { return planned != 0; });
      for (const Stage& stage : split_into_stages(program, walks)) {
        sources += cuda::render(stage).source + '\f';
      }
    }
    return sources;
  });
}

#ifdef ORTWELD_WITH_CUDA
ORTWELD_EXPORT Reply ortweld_compile_cuda(Text source, int capability) {
  return reply([&] { return cuda::code_for(std::string(source), capability); });
}
#endif
