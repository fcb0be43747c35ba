#include <algorithm>

#include "core/scatter_job.h"
#include "ir/text.h"

namespace ortweld::ir {
namespace {

// Takes the text before the separator, and the separator.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(part.size() + 1, text.size()));
  return part;
}

Size parse_size(std::string_view text, Builder& builder) {
  if (text == "?") return Size::unknown();
  Size size;
  do {
    const std::string_view part = take_until(text, '*');
    const bool is_number = !part.empty() && part[0] >= '0' && part[0] <= '9';
    size = size * (is_number ? Size(parse_number<int64_t>(part)) : builder.size(part));
  } while (!text.empty());
  return size;
}

uint64_t parse_constant(std::string_view word, DType type) {
  return visit_type(type, [&](auto tag) -> uint64_t {
    using T = decltype(tag);
    if constexpr (kFloating<Wide<T>>) {
      return bit_cast<BitsOf<Wide<T>>>(op::cast<T>(parse_number<double>(word)));
    } else {
      const T number = parse_number<T>(word);
      require(!kSame<T, Bool> || number <= 1, "a bool is 0 or 1");
      return bit_cast<BitsOf<T>>(number);
    }
  });
}

void parse_name(std::string_view name, Instruction& instruction) {
  if (const auto* kind = std::ranges::find(kKindNames, name); kind != std::end(kKindNames)) {
    instruction.kind = Kind(kind - kKindNames);
    return;
  }
  instruction.kind = Kind::apply;
  instruction.opcode = parse_opcode(name);
}

void parse_scatter_mode(Words& words, int defined, Instruction& instruction) {
  ScatterMode& mode = instruction.scatter;
  mode.reduction = Reduction(parse_choice(words.next(), kReductionNames, "reduction"));
  mode.broadcasts_index = words.accept("broadcast");
  mode.divides = words.accept("divide");
  mode.counts_index = mode.divides && words.accept("once");
  if (words.accept("reset")) {
    mode.reset = Reduction(parse_choice(words.next(), kReductionNames, "reset"));
    instruction.operands.push_back(words.value(defined));
  }
  mode.has_plan = words.accept("plan");
  if (mode.has_plan) {
    instruction.operands.push_back(words.value(defined));
    instruction.operands.push_back(words.value(defined));
  }
}

void parse_attributes(Words& words, int defined, Instruction& instruction) {
  const auto parse_axis = [&] { instruction.axes.push_back(parse_number<int>(words.next())); };
  switch (instruction.kind) {
    case Kind::constant:
      instruction.bits = parse_constant(words.next(), instruction.type.element);
      break;
    case Kind::cast:
      instruction.saturate = words.accept("saturate");
      break;
    case Kind::select:
      if (words.empty()) break;
      instruction.strategy = Strategy(parse_choice(words.next(), kStrategyNames, "strategy"));
      break;
    case Kind::transpose:
      while (!words.empty()) parse_axis();
      break;
    case Kind::slice:
      parse_axis();
      instruction.range.start = parse_number<int64_t>(words.next());
      instruction.range.count = parse_number<int64_t>(words.next());
      if (!words.empty()) instruction.range.step = parse_number<int64_t>(words.next());
      break;
    case Kind::concat:
    case Kind::gather:
      if (!words.empty()) parse_axis();
      break;
    case Kind::reshape:
    case Kind::unsqueeze:
    case Kind::crop:
    case Kind::conv:
    case Kind::sample:
    case Kind::topk:
    case Kind::argtopk:
      while (!words.empty()) instruction.numbers.push_back(parse_number<int64_t>(words.next()));
      break;
    case Kind::dot:
      if (instruction.operands.size() == 2 && words.accept("by")) {
        instruction.operands.push_back(words.value(defined));
      }
      break;
    case Kind::scatter:
      parse_scatter_mode(words, defined, instruction);
      if (words.accept("axis")) parse_axis();
      break;
    case Kind::reduce:
      instruction.fold = Fold(parse_choice(words.next(), kFoldNames, "reduction"));
      if (!words.empty()) parse_axis();
      break;
    case Kind::take:
    case Kind::window:
    case Kind::compact:
      parse_axis();
      if (instruction.kind == Kind::window)
        instruction.numbers = {parse_number<int64_t>(words.next())};
      break;
    case Kind::state:
      if (words.accept("while")) instruction.flags = {"while"};
      break;
    case Kind::scan:
      parse_axis();
      break;
    case Kind::item:
      parse_axis();
      while (!words.empty()) instruction.numbers.push_back(parse_number<int64_t>(words.next()));
      break;
    case Kind::stack:
      parse_axis();
      if (words.accept("reverse")) instruction.flags = {"reverse"};
      break;
    default:
      break;
  }
  while (instruction.is_move() && !words.empty()) instruction.flags.emplace(words.next());
}

}  // namespace

Opcode parse_opcode(std::string_view name) {
  const auto* info = std::ranges::find(kOpcodes, name, &OpcodeInfo::name);
  if (info == std::end(kOpcodes)) fail("unknown instruction ", excerpt(name));
  return Opcode(info - kOpcodes);
}

Type parse_value_type(std::string_view word, Builder& builder) {
  const size_t bracket = word.find('[');
  Type type{parse_type(word.substr(0, bracket))};
  if (bracket == word.npos) return type;
  if (word.back() != ']') fail("expected a type such as f32[N,16], not ", excerpt(word));
  type.is_open = false;
  std::string_view rest = word.substr(bracket + 1, word.size() - bracket - 2);
  while (!rest.empty()) {
    if (rest == "...") {
      type.is_open = true;
      break;
    }
    require(type.rank() < kMaxRank, "more than ", kMaxRank, " dimensions");
    type.sizes.push_back(parse_size(take_until(rest, ','), builder));
  }
  return type;
}

Instruction parse_instruction(std::string_view name, Type type, Words& words, int defined) {
  Instruction instruction{.type = std::move(type)};
  parse_name(name, instruction);
  while (words.peek().starts_with('%')) instruction.operands.push_back(words.value(defined));
  parse_attributes(words, defined, instruction);
  return instruction;
}

Program parse_program(std::string_view text, int version, Builder& builder,
                      const std::function<Instruction(Words&, int)>& parse_definition) {
  std::vector<int> outputs;
  const auto parse_line = [&](Words& words) {
    require(outputs.empty(), "'output' must be the last line");
    const int defined = builder.program().size();
    if (words.accept("output")) {
      do outputs.push_back(words.value(defined));
      while (!words.empty());
      return;
    }
    require(defined < kMaxLength, "more than ", kMaxLength, " instructions");
    words.definition(defined);
    builder.append(parse_definition(words, defined));
  };
  try {
    parse_lines(text, version, parse_line);
    return builder.finish(outputs);
  } catch (const Error& error) {
    fail("bad program: ", error.what());
  }
}

Program parse(std::string_view text) {
  Builder builder;
  return parse_program(text, kVersion, builder, [&](Words& words, int defined) {
    const std::string_view name = words.next();
    return parse_instruction(name, parse_value_type(words.next(), builder), words, defined);
  });
}

}  // namespace ortweld::ir
