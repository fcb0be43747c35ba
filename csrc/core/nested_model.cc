#include "core/nested_model.h"

#include <algorithm>
#include <map>

#include "core/lines.h"

namespace ortweld {
namespace {

using Bytes = std::string_view;

// One protobuf message, which may have the listed fields and no others.
class Message {
 public:
  Message(Bytes bytes, std::string_view what, std::initializer_list<uint64_t> allowed)
      : what_(what) {
    while (!bytes.empty()) {
      const uint64_t tag = varint(bytes), number = tag >> 3;
      require(std::ranges::count(allowed, number) != 0, "a nested ", what, " may not have field ",
              number);
      enum { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };
      switch (tag & 7) {
        case kVarint:
          numbers_[number] = varint(bytes);
          break;
        case kFixed64:
          take(bytes, 8);
          break;
        case kFixed32:
          take(bytes, 4);
          break;
        case kSized:
          fields_.emplace_back(number, take(bytes, varint(bytes)));
          break;
        default:
          malformed();
      }
    }
  }

  // Protobuf lets any field come twice, so a check has to see them all.
  std::vector<Bytes> all(uint64_t number) const {
    std::vector<Bytes> found;
    for (const auto& [each, bytes] : fields_) {
      if (each == number) found.push_back(bytes);
    }
    return found;
  }

  Bytes last(uint64_t number) const {
    const std::vector<Bytes> found = all(number);
    return found.empty() ? Bytes() : found.back();
  }

  // For a message, since protobuf would merge two.
  Bytes only(uint64_t number) const {
    const std::vector<Bytes> found = all(number);
    require(found.size() == 1, "a nested ", what_, " must have field ", number, " once");
    return found[0];
  }

  uint64_t number(uint64_t field) const {
    return numbers_.contains(field) ? numbers_.at(field) : 0;
  }

 private:
  [[noreturn]] static void malformed() { fail("a nested model is malformed"); }

  static Bytes take(Bytes& bytes, uint64_t size) {
    if (size > bytes.size()) malformed();
    const Bytes front = bytes.substr(0, size);
    bytes.remove_prefix(size);
    return front;
  }

  static uint64_t varint(Bytes& bytes) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint64_t byte = uint8_t(take(bytes, 1)[0]);
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    malformed();
  }

  std::string_view what_;
  std::vector<std::pair<uint64_t, Bytes>> fields_;
  std::map<uint64_t, uint64_t> numbers_;
};

// The numbers are those of onnx.proto.
class Inspection {
 public:
  // Gives its graph.
  Message model(Bytes bytes, size_t depth) {
    require(depth <= NestedModel::kMaxDepth, "models are nested more than ", NestedModel::kMaxDepth,
            " deep");
    require(++models_ <= NestedModel::kMaxModels, "more than ", NestedModel::kMaxModels,
            " models are nested");
    enum { kIrVersion = 1, kGraph = 7, kOpset = 8 };
    const Message model(bytes, "model", {kIrVersion, kGraph, kOpset});
    enum { kNode = 1, kName = 2, kInitializer = 5, kValueInfo = 13 };
    Message graph(model.only(kGraph), "graph",
                  {kNode, kName, kInitializer, kInput, kOutput, kValueInfo});
    for (Bytes each : graph.all(kInitializer)) tensor(each);
    for (Bytes each : graph.all(kNode)) node(each, depth);
    return graph;
  }

  static constexpr uint64_t kInput = 11, kOutput = 12;

 private:
  void node(Bytes bytes, size_t depth) {
    enum { kReads = 1, kMakes = 2, kName = 3, kOpType = 4, kAttribute = 5, kDomain = 7 };
    const Message node(bytes, "node", {kReads, kMakes, kName, kOpType, kAttribute, kDomain});
    const Bytes domain = node.last(kDomain), op_type = node.last(kOpType);
    const bool is_contrib = domain == "com.microsoft" && op_type != "EPContext";
    require(domain.empty() || domain == "ai.ortweld" || is_contrib, "a nested model may not have ",
            excerpt(op_type), " of the domain ", excerpt(domain));
    for (Bytes each : node.all(kAttribute)) attribute(each, depth);
  }

  void attribute(Bytes bytes, size_t depth) {
    enum { kName = 1, kReal, kInteger, kText, kTensor, kReals = 7, kIntegers, kTexts, kType = 20 };
    const Message attribute(
        bytes, "attribute",
        {kName, kReal, kInteger, kText, kTensor, kReals, kIntegers, kTexts, kType});
    for (Bytes each : attribute.all(kTensor)) tensor(each);
    const Bytes name = attribute.last(kName);
    const bool is_body = name == "body_model";
    if (!is_body && name != "then_model" && name != "else_model") return;
    // A CUDA graph holds a loop's body twice, so it counts twice.
    for (int copy = 0; copy < 1 + is_body; ++copy)
      model(tensor(attribute.only(kTensor)), depth + 1);
  }

  // Gives its data, which must be raw, and so not in a file.
  static Bytes tensor(Bytes bytes) {
    enum { kDims = 1, kType = 2, kName = 8, kRaw = 9 };
    return Message(bytes, "tensor", {kDims, kType, kName, kRaw}).last(kRaw);
  }

  size_t models_ = 0;
};

enum ValueField { kValueName = 1, kValueType = 2 };

Message value_of(Bytes bytes) { return Message(bytes, "value", {kValueName, kValueType}); }

// ORT holds a model to this. Asked for strings on a GPU, it would construct them in device memory.
bool is_declared_as(const Message& value, DType type) {
  enum { kTensorType = 1, kElementType = 1, kShape = 2 };
  const Message declared(value.only(kValueType), "type", {kTensorType});
  const Message tensor(declared.only(kTensorType), "type", {kElementType, kShape});
  return tensor.number(kElementType) == uint64_t(type);
}

int input_position(Bytes name, size_t input_count) {
  const size_t position = name.starts_with('x') ? parse_number<size_t>(name.substr(1)) : SIZE_MAX;
  require(position < input_count, "the node has no input for its model's ", excerpt(name));
  return int(position);
}

}  // namespace

NestedModel NestedModel::parse(std::string bytes, std::span<const DType> inputs,
                               std::span<const DType> outputs) {
  require(bytes.size() <= kMaxBytes, "a nested model has more than ", kMaxBytes, " bytes");
  NestedModel nested{std::move(bytes)};
  const Message graph = Inspection().model(nested.bytes, 1);
  for (Bytes input : graph.all(Inspection::kInput)) {
    nested.inputs.push_back(input_position(value_of(input).last(kValueName), inputs.size()));
  }
  const std::vector<Bytes> results = graph.all(Inspection::kOutput);
  require(results.size() == outputs.size(), "a nested model has ", results.size(),
          " outputs, but the node has ", outputs.size());
  for (size_t k = 0; k < results.size(); ++k) {
    const Message result = value_of(results[k]);
    const Bytes name = result.last(kValueName);
    const int source = name == concat('y', k) ? kComputed : input_position(name, inputs.size());
    require(source == kComputed ? is_declared_as(result, outputs[k]) : inputs[source] == outputs[k],
            "a nested model's output ", k, " is not ", outputs[k]);
    nested.sources.push_back(source);
  }
  return nested;
}

bool NestedModel::computes() const { return std::ranges::count(sources, kComputed) != 0; }

std::string with_node_names(std::string_view message, std::string_view names) {
  constexpr std::string_view kStem = "node_";
  constexpr size_t kLongestName = 200;
  std::string result(message);
  const size_t start = result.find(kStem);
  if (start == result.npos) return result;
  size_t line = 0;
  const auto [end, error] =
      std::from_chars(&result[start + kStem.size()], &result[result.size()], line);
  if (error != std::errc() || *end != '_') return result;
  for (; line > 0 && !names.empty(); --line) {
    names.remove_prefix(std::min(names.find('\n'), names.size() - 1) + 1);
  }
  if (names.empty()) return result;
  const std::string name = printable(names.substr(0, names.find('\n')), kLongestName);
  return result.replace(start, end + 1 - &result[start], name);
}

}  // namespace ortweld
