// The kernel of Compute, and of every older op that is upgraded to it.
#include <algorithm>

#include "core/live_objects.h"
#include "ir/text.h"
#include "ops/scatter_kernel.h"
#include "runtime/program_runner.h"
#include "upgrade/upgrade.h"

namespace ortweld {
namespace {

// Where one of a program's inputs comes from.
struct Source {
  size_t position;
  DType type;
  bool is_sizes = false;
  size_t first_entry = 0;
  std::optional<size_t> entries = {};  // all the rest, if not given
};

std::vector<Source> sources_of(const NodeProgram& read, const Node& node) {
  const std::vector<int> ids = read.program.inputs();
  const std::vector<DType> types = node.input_types();
  require(ids.size() == read.positions.size(), "the node has ", read.positions.size(),
          " inputs, but its program has ", ids.size());
  std::vector<Source> sources;
  std::map<size_t, size_t> last_reader;  // by position
  for (size_t k = 0; k < ids.size(); ++k) {
    const size_t position = read.positions[k];
    Source source{position, types[position], read.program[ids[k]].kind == ir::Kind::sizes};
    if (source.is_sizes && last_reader.contains(position)) {
      Source& before = sources[last_reader[position]];
      before.entries = read.program[ids[last_reader[position]]].type.rank();
      source.first_entry = before.first_entry + *before.entries;
    }
    last_reader[position] = k;
    sources.push_back(source);
  }
  return sources;
}

passes::Storage storage_of(std::span<const Source> sources, const Node& node) {
  passes::Storage storage{.outputs = node.output_types()};
  for (const Source& source : sources) storage.inputs.push_back(source.type);
  return storage;
}

class ComputeKernel : public Kernel {
 public:
  ComputeKernel(NodeProgram read, const Node& node, Device& device)
      : sources_(sources_of(read, node)),
        output_types_(node.output_types()),
        runner_(std::move(read.program), storage_of(sources_, node), device, index_policy(node)) {}

  void run(Call& call) const override {
    std::vector<Tensor> inputs;
    inputs.reserve(sources_.size());
    for (const Source& source : sources_) inputs.push_back(fetch(call, source));
    runner_.run(call, inputs, [&](size_t k, const Shape& shape) {
      return call.output(k, output_types_[k], shape);
    });
  }

  bool has_few_keys() const { return runner_.has_few_keys(); }

 private:
  static Tensor fetch(Call& call, const Source& source) {
    Tensor tensor = call.input(source.position);
    require(tensor.type == source.type, "an input is ", tensor.type, ", not ", source.type);
    if (!source.is_sizes) return tensor;
    const size_t count = tensor.shape.count();
    const size_t end = source.entries ? source.first_entry + *source.entries : count;
    require(tensor.shape.rank() <= 1 && source.first_entry <= end && end <= count, "input ",
            source.position, " must be a vector of all the program's sizes");
    const auto* entries = static_cast<const int64_t*>(tensor.data);
    return {nullptr, tensor.type, Shape(entries + source.first_entry, entries + end)};
  }

  std::vector<Source> sources_;
  std::vector<DType> output_types_;
  ProgramRunner runner_;
};

// ORT can keep only a fixed input on the host, so the sizes come first.
constexpr Input kComputeInputs[] = {{"sizes", Input::Kind::shape},
                                    {"inputs", Input::Kind::variadic}};

NodeProgram read_program(const Node& node) {
  NodeProgram read{ir::parse(node.required_text("program"))};
  size_t count = 0;
  for (int id : read.program.inputs()) {
    read.positions.push_back(read.program[id].kind == ir::Kind::sizes ? 0 : ++count);
  }
  const size_t given = node.input_types(1).size();
  require(count == given, "the node has ", given, " inputs after its sizes, but its program has ",
          count);
  return read;
}

// ORT goes by an op's name in giving an output the memory of an input that nothing reads again.
constexpr Input kInPlaceInputs[] = {kComputeInputs[0], {"inputs", Input::Kind::variadic, true}};

// Any other reader of the start or of the scatter might find the start overwritten.
NodeProgram read_in_place_program(const Node& node) {
  NodeProgram read = read_program(node);
  const ir::Program& program = read.program;
  const auto readers = [&](int id) {
    int64_t count = std::ranges::count(program.outputs, id);
    for (const ir::Instruction& each : program.instructions)
      count += std::ranges::count(each.operands, id);
    return count;
  };
  const auto first =
      std::ranges::find(program.instructions, ir::Kind::input, &ir::Instruction::kind);
  const int start = int(first - program.instructions.begin()), result = program.outputs[0];
  const ir::Kind kind = program[result].kind;
  const bool scatters = kind == ir::Kind::scatter || kind == ir::Kind::masked_scatter ||
                        kind == ir::Kind::update_slice;
  const bool updates = scatters && program[result].operands[0] == start;
  require(
      updates && readers(start) == 1 && readers(result) == 1,
      "the first output must be a scatter into the first input, and nothing else may read them");
  return read;
}

// All its inputs are on the host, so each `sizes` has one of its own.
NodeProgram read_cpu_program(const Node& node) {
  return with_inputs_in_order(ir::parse(node.required_text("program")), node);
}

template <NodeProgram (*kRead)(const Node&)>
std::unique_ptr<Kernel> create_from(const Node& node, Device& device) {
  return std::make_unique<ComputeKernel>(kRead(node), node, device);
}

class SharedKernel : public Kernel {
 public:
  explicit SharedKernel(std::shared_ptr<const Kernel> shared) : shared_(std::move(shared)) {}

  void run(Call& call) const override { shared_->run(call); }

 private:
  std::shared_ptr<const Kernel> shared_;
};

// For a reader that looks at no attribute but the program.
template <NodeProgram (*kRead)(const Node&)>
std::unique_ptr<Kernel> create_shared(const Node& node, Device& device) {
  if (!device.is_shared()) return create_from<kRead>(node, device);
  auto key = std::make_tuple(uintptr_t(kRead), uintptr_t(&device), node.required_text("program"),
                             node.input_types(), node.output_types(), index_policy(node));
  const auto make = [&] { return std::make_shared<ComputeKernel>(kRead(node), node, device); };
  std::shared_ptr kernel = LiveObjects<decltype(key), const ComputeKernel>::find_or_make(key, make);
  // Nodes of many widths would push each other's keys out of one cache.
  if (!kernel->has_few_keys() && kernel.use_count() > 1) kernel = make();
  return std::make_unique<SharedKernel>(std::move(kernel));
}

}  // namespace

const OpDefinition kCompute{"Compute", kComputeInputs, create_shared<read_program>};
const OpDefinition kComputeInPlace{"ComputeInPlace", kInPlaceInputs,
                                   create_shared<read_in_place_program>};
const OpDefinition kCpuCompute{.name = "CpuCompute",
                               .inputs = kAnyInputs,
                               .create = create_shared<read_cpu_program>,
                               .is_cpu_only = true};
const OpDefinition kFused{"Fused", kAnyInputs, create_from<upgrade::fused>};
const OpDefinition kRows{"Rows", upgrade::kRowsInputs, create_from<upgrade::rows>};
const OpDefinition kAggregate{"Aggregate", upgrade::kAggregateInputs,
                              create_from<upgrade::aggregate>};
const OpDefinition kSegmentSoftmax{"SegmentSoftmax", upgrade::kSoftmaxInputs,
                                   create_from<upgrade::segment_softmax>};
const OpDefinition kDense{"Dense", kAnyInputs, create_from<upgrade::chain>};
const OpDefinition kTiled{.name = "Tiled",
                          .inputs = kAnyInputs,
                          .create = create_from<upgrade::chain>,
                          .is_cpu_only = true};
const OpDefinition kConditional{"Conditional", kAnyInputs, create_from<upgrade::conditional>};

}  // namespace ortweld
