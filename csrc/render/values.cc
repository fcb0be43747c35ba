#include "render/values.h"

#include <algorithm>
#include <set>

#include "core/too_large.h"
#include "render/program.h"

namespace ortweld::cuda {
namespace {

// What a lane loads before it is needed: shared rows once, and the others for each position.
constexpr int kMaxHeldRegisters = 16, kMaxEarlyRegisters = 48;
// With loops, a product up to this wide is computed at once, and stays in registers.
constexpr int kMaxResidentWidth = 128;
// Of the recursion, which takes up to 2.5 KB of stack for each instruction.
constexpr int kMaxDepth = 1024;
constexpr int kNoElement = INT32_MAX;

// The same request, outside the loops that it does not vary in.
Request hoisted(Request request) {
  LaneMap& elements = request.elements;
  while (Block* outer = request.block->outer) {
    if (!std::equal(elements.begin() + outer->slots, elements.end(), elements.begin())) break;
    elements.resize(outer->slots);
    request.block = outer;
  }
  return request;
}

// What the lanes hold in register k of a product with `width` columns, counted from `starts`.
LaneMap product_register(const LaneMap& starts, int width, int k) {
  return LaneMap::of(int(starts.size()), [&](int slot) {
    const int offset = k / 4 * kProductBlock + slot % kProductLanes * 4 + k % 4;
    return starts[slot] % width + offset < width ? starts[slot] + offset : kNoElement;
  });
}

}  // namespace

std::string ValueWriter::value(int id, Request request) {
  request = hoisted(std::move(request));
  auto& values = request.block->values;
  const std::tuple key{request.position, id, request.elements};
  if (const auto known = values.find(key); known != values.end()) return known->second;
  count_work(*request.block);
  require_room(++depth_ <= kMaxDepth, "more than ", kMaxDepth, " instructions follow one another");
  const std::string name = compute(id, request);
  --depth_;
  return values[key] = name;
}

// A loop over two pieces of a concat would compute both in each iteration.
bool ValueWriter::shares_loop(int id, const Block& block, int step,
                              const std::function<int(int, int)>& element) const {
  const auto pieces_at = [&](int at) {
    std::set<uint32_t> pieces;
    for (int slot = 0; slot < block.slots; ++slot)
      pieces.insert(mapping_.pieces[id][element(at, slot)]);
    return pieces;
  };
  return mapping_.has_loops && pieces_at(step - 1) == pieces_at(step);
}

void ValueWriter::count_work(const Block& block) {
  slots_ += greater(block.slots, 4 * kWarp);
  require_room(slots_ <= kMaxSlots, kTooLong);
}

std::string ValueWriter::compute(int id, const Request& request) {
  const RowInstruction& row = body_[id];
  switch (row.kind) {
    case Kind::constant:
      return define(id, *request.block, constant_expression(row));
    case Kind::load:
      return row.operands.empty() ? load(id, request) : load_by_index(id, request);
    case Kind::view:
    case Kind::concat:
      return move(id, request);
    case Kind::fold:
      return fetch_fold(id, request);
    case Kind::sample:
      return sample(id, request);
    case Kind::matmul:
      return mapping_.matrices.contains(id) ? fetch_product(id, request) : fetch_fold(id, request);
    default:
      std::vector<std::string> operands;
      for (int operand : row.operands) operands.push_back(value(operand, request));
      return define(id, *request.block, expression(row, operands));
  }
}

std::string ValueWriter::define(int id, Block& block, const std::string& expression) {
  const std::string name = code_.new_name('v');
  const std::string_view type = type_name(wide_type(body_[id].type));
  const int size = 1 + body_[id].cost() / 2;
  code_.add(block, size, concat(type, " ", name, " = ", expression, ";"));
  return name;
}

// The choice by lane between what is known so far, which may be nothing, and a further register.
std::string ValueWriter::merge(int id, Block& block, const std::string& known, const LaneMap& takes,
                               const std::string& other) {
  if (known.empty() || std::ranges::count(takes, 0) == 0) return other;
  return define(id, block, concat(code_.condition(block, takes), " ? ", other, " : ", known));
}

std::string ValueWriter::move(int id, const Request& request) {
  const std::vector<Origin>& origins = mapping_.origins[id];
  const LaneMap& elements = request.elements;
  std::string result;
  for (int operand : std::set(body_[id].operands.begin(), body_[id].operands.end())) {
    const auto is_inside = [&](int element) { return origins[element].operand == operand; };
    const auto any = std::ranges::find_if(elements, is_inside);
    if (any == elements.end()) continue;
    const LaneMap piece =
        elements.map([&](int e) { return origins[is_inside(e) ? e : *any].element; });
    const std::string moved = value(operand, request.with(piece));
    result = merge(id, *request.block, result, elements.map(is_inside), moved);
  }
  return result;
}

// Picks elements from the `registers` that a value is computed in, outside all loops.
std::string ValueWriter::fetch(int id, const Request& request, std::span<const LaneMap> registers) {
  const LaneMap& elements = request.elements;
  Block& block = *request.block;
  const auto [lowest, highest] = std::ranges::minmax(elements);
  std::string result;
  for (const LaneMap& held : registers) {
    if (held.back() < lowest || held[0] > highest) continue;
    count_work(block);
    const LaneMap holders = elements.map(
        [&](int element) { return int(std::ranges::find(held, element) - held.begin()); });
    const LaneMap takes = holders.map([&](int lane) { return lane < mapping_.lanes; });
    if (std::ranges::count(takes, 1) == 0) continue;
    const LaneMap has = LaneMap::of(
        block.slots, [&](int slot) { return held[slot % mapping_.lanes] == elements[slot]; });
    std::string found = value(id, {&code_.top, request.position, held});
    if (has != takes)
      found = define(id, block,
                     concat("shuffle(", found, ", ", code_.number(block, holders), ", kLanes)"));
    result = merge(id, block, result, takes, found);
  }
  return result;
}

std::string ValueWriter::fetch_fold(int id, const Request& request) {
  if (!mapping_.folds.contains(id)) return fold(id, request, 1);
  const FoldLayout& layout = mapping_.folds.at(id);
  if (std::ranges::count(layout.results, request.elements) > 0)
    return fold(id, request, layout.group);
  return fetch(id, request, layout.results);
}

// Each `group` of adjacent lanes wants one result, and shares its terms out.
std::string ValueWriter::fold(int id, const Request& request, int group) {
  const RowInstruction& row = body_[id];
  if (row.kind == Kind::matmul) return dot(id, request);
  const int operand = row.operands[0];
  const AroundAxis around = around_axis(body_[operand].shape, row.axis);
  const Distribution terms =
      distribute(around.length, group, around.inner == 1 ? mapping_.longest_pack : 1);
  const auto first_term = [&](int step, int slot) {
    const int result = request.elements[slot];
    const int along = result / around.inner * around.length + terms.first(step, slot % group);
    return along * around.inner + result % around.inner;
  };
  // A few terms stay in the loop around them, which may need the same values.
  const auto continues = [&](int step) {
    return terms.steps() >= 8 / terms.length &&
           shares_loop(operand, *request.block, step, first_term);
  };

  Instruction combine{.kind = Kind::apply, .type = row.type, .opcode = Opcode::add};
  if (row.fold == Fold::max) combine.opcode = Opcode::max;
  if (row.fold == Fold::min) combine.opcode = Opcode::min;
  const std::string reduction = concat("Reduction::", info_of(combine.opcode).name);
  const std::string identity =
      concat("identity<", type_name(wide_type(row.type)), ">(", reduction, ")");
  std::string total = define(id, *request.block, identity);
  code_.for_each_step(*request.block, terms.steps(), continues, [&](const Steps& steps) {
    const Request firsts{&steps.block, request.position, steps.map(first_term)};
    std::string part;
    for (int k = 0; k < terms.length; ++k) {
      const std::string term = value(operand, firsts.shifted(k));
      part = k == 0 ? term : define(id, steps.block, expression(combine, std::array{part, term}));
    }
    const LaneMap owns =
        steps.map([&](int step, int slot) { return terms.owns(step, slot % group); });
    part = merge(id, steps.block, identity, owns, part);
    code_.add(steps.block, 1,
              concat(total, " = ", expression(combine, std::array{total, part}), ";"));
  });
  if (group > 1)
    total =
        define(id, *request.block, concat("fold_lanes<", reduction, ", ", group, ">(", total, ")"));
  return row.fold == Fold::mean ? define(id, *request.block, concat(total, " / ", around.length))
                                : total;
}

std::string ValueWriter::dot(int id, const Request& request) {
  const int rows = body_[id].operands[0];
  const int matrix = body_[id].operands[1];
  const int depth = int(body_[matrix].shape[0]);
  const int width = int(body_[matrix].shape[1]);
  std::string sum = "0.0f";
  for (int k = 0; k < depth; ++k) {
    const auto in_rows = [&](int element) { return element / width * depth + k; };
    const auto in_matrix = [&](int element) { return k * width + element % width; };
    const std::string a = value(rows, request.with(request.elements.map(in_rows)));
    const std::string b = value(matrix, request.with(request.elements.map(in_matrix)));
    sum = define(id, *request.block, concat("fmaf(", a, ", ", b, ", ", sum, ")"));
  }
  return sum;
}

// A point's taps are found once, for all the channels that a lane wants of it.
std::string ValueWriter::sample(int id, const Request& request) {
  constexpr int kSizeOfTaps = 24, kTaps = 0;  // no pack has this length
  const RowInstruction& row = body_[id];
  const std::string images = concat("a.images[", row.number, "]");
  std::string& image = pointers_[{images, request.position}];
  if (image.empty()) {
    uses_position = true;
    image = code_.new_name('r');
    code_.start.add("const float* ", image, " = ", images, ".at(greater<Int>(p[", request.position,
                    "].position, 0));");
  }
  const int channels = row.size() / body_[row.operands[0]].size();
  const Request points =
      hoisted(request.with(request.elements.map([&](int element) { return element / channels; })));
  const std::string x = value(row.operands[0], points);
  const std::string y = value(row.operands[1], points);
  std::string& taps = points.block->packs[{request.position, id, kTaps, points.elements}];
  if (taps.empty()) {
    const auto [is_nearest, padding, aligns_corners] = row.sampling;
    taps = code_.new_name('t');
    late_registers += 8;
    code_.add(
        *points.block, kSizeOfTaps,
        concat("const Taps ", taps, " = find_taps(", x, ", ", y, ", ", images, ".height, ", images,
               ".width, {", is_nearest, ", Padding(", int(padding), "), ", aligns_corners, "});"));
  }
  const LaneMap planes = request.elements.map([&](int element) { return element % channels; });
  return define(id, *request.block,
                concat(taps, ".sample(", image, " + (", code_.number(*request.block, planes),
                       ") * ", images, ".planes.row_stride, ", images, ".planes.column_stride)"));
}

// The narrower of a product's operand and its result stays in registers, while the other passes
// through a block or two at a time.
std::string ValueWriter::fetch_product(int id, const Request& request) {
  const Shape& matrix = body_[body_[id].operands[1]].shape;
  const int width = int(matrix[1]);
  const bool is_resident = width <= matrix[0] || (mapping_.has_loops && width <= kMaxResidentWidth);
  const LaneMap& elements = request.elements;
  if (!is_resident && request.block->outer != nullptr) {
    const LaneMap starts = LaneMap::of(request.block->slots, [&](int slot) {
      const int first = elements[slot - slot % kProductLanes];
      return first - first % width % kProductBlock;
    });
    if (elements == product_register(starts, width, elements[0] % width % 4)) {
      multiply(id, *request.block, starts, 1, false);
      return value(id, request);
    }
  }

  const int span = is_resident ? width : 2 * kProductBlock;
  std::set<LaneMap> registers;
  for (int element : std::set(elements.begin(), elements.end())) {
    const int column = element % width % span;
    const LaneMap starts(kProductLanes, element - column);
    const LaneMap held = product_register(starts, width, column / kProductBlock * 4 + column % 4);
    if (!code_.top.values.contains({request.position, id, held})) {
      const int columns = lesser(span, width - starts[0] % width);
      multiply(id, code_.top, starts, int(ceil_div(columns, kProductBlock)), is_resident);
    }
    registers.insert(held);
  }
  return fetch(id, request, std::vector(registers.begin(), registers.end()));
}

// Computes `count` blocks of a product from the elements `starts` on, for both positions.
void ValueWriter::multiply(int id, Block& block, const LaneMap& starts, int count, bool loops) {
  const int rows = body_[id].operands[0];
  const int depth = int(body_[rows].shape.back());
  const int width = int(body_[id].shape.back());
  const auto column = [&](int step, int slot) {
    return step * kProductBlock + slot % kProductLanes * 4;
  };
  // A lane that is past the end asks for some other element, and passes 0 in its place.
  const auto operand_at = [&](int step, int slot, int k = 0) {
    const int wanted = column(step, slot) + k;
    const int spare = lesser(column(step, 0) + k, depth - 1);
    return starts[slot] / width * depth + (wanted < depth ? wanted : spare);
  };
  const auto continues = [&](int step) {
    const bool is_full = (step + 1) * kProductBlock <= depth;
    return loops && is_full && shares_loop(rows, block, step, operand_at);
  };
  const std::string sums = code_.new_name('s');
  const LaneMap firsts = starts.map([&](int start) { return start % width / kProductBlock; });
  const std::string call = concat(mapping_.matrices.at(id).type, "::multiply(a.header, ", sums,
                                  ", ", code_.number(block, firsts), ", ");
  const auto write = [&](const Steps& steps) {
    std::string operands;
    for (int position = 0; position < positions_; ++position) {
      for (int k = 0; k < 4; ++k) {
        const auto element = [&](int step, int slot) { return operand_at(step, slot, k); };
        const auto is_inside = [&](int step, int slot) { return column(step, slot) + k < depth; };
        const std::string operand = value(rows, {&steps.block, position, steps.map(element)});
        operands += merge(id, steps.block, "0.0f", steps.map(is_inside), operand) + ", ";
      }
    }
    const LaneMap depths = steps.map([](int step, int) { return step; });
    code_.add(steps.block, 8 * count,
              concat(call, code_.number(steps.block, depths), ", {", operands, "});"));
  };
  code_.add(block, 1, concat("Pair ", sums, "[", count, "] = {};"));
  code_.for_each_step(block, int(ceil_div(depth, kProductBlock)), continues, write);
  for (int k = 0; k < 4 * count; ++k) {
    for (int position = 0; position < positions_; ++position) {
      block.values[{position, id, product_register(starts, width, k)}] =
          concat(sums, "[", k / 4, "].of[", position, "].values[", k % 4, "]");
    }
  }
  if (width > kLightWidth) forget_loads();
}

// A residual is read again from the cache, rather than kept in registers through a network.
void ValueWriter::forget_loads() {
  code_.top.packs.clear();
  std::erase_if(code_.top.values,
                [&](const auto& entry) { return body_[get<1>(entry.first)].kind == Kind::load; });
}

// Loads the longest packs in which all lanes want the same place, since their neighbours are
// usually wanted next.
std::string ValueWriter::load(int id, const Request& request) {
  const RowInstruction& row = body_[id];
  const LaneMap& elements = request.elements;
  int length = pack_length(row.size(), lesser(mapping_.longest_pack, 16 / size_of(row.type)));
  while (!elements.map([&](int element) { return element % length; }).is_constant()) length /= 2;
  const int place = elements[0] % length;
  const LaneMap firsts = elements.map([&](int element) { return element - place; });
  std::string& pack =
      request.block->packs[{row.is_shared() ? 0 : request.position, id, length, firsts}];
  if (pack.empty()) pack = load_pack(row, request.with(firsts), length);
  return concat(pack, ".values[", place, "]", is_narrow(row.type) ? ".widen()" : "");
}

std::string ValueWriter::load_by_index(int id, const Request& request) {
  const RowInstruction& row = body_[id];
  const int width = body_.source_width(row);
  const LaneMap entries = request.elements.map([&](int element) { return element / width; });
  const LaneMap columns = request.elements.map([&](int element) { return element % width; });
  const std::string source = concat("a.sources[", row.number, "]");
  const std::string number = concat("checked_row(", value(row.operands[0], request.with(entries)),
                                    ", p[0].position, ", source, ".rows, a.header.report)");
  return define(id, *request.block,
                concat("widen(row_of<", type_name(row.type), ", ", width, ">(", source, ", ",
                       number, ")[", code_.number(*request.block, columns), "])"));
}

std::string ValueWriter::load_pack(const RowInstruction& row, const Request& firsts, int length) {
  const std::string source = concat("a.sources[", row.number, "]");
  // Few warps fit beside a product's registers, too few to hide the wait for memory.
  const bool prefetches =
      mapping_.has_products() && !row.is_shared() && !pointers_.contains({source, firsts.position});
  const std::string pointer =
      row.is_shared() ? concat("static_cast<const ", type_name(row.type), "*>(", source, ".data)")
                      : row_pointer(source, row.type, row.size(), row.at, firsts.position);
  if (prefetches) code_.start.add("prefetch_row<", row.size(), ">(", pointer, ", lane);");
  const std::string name = code_.new_name('p');
  const std::string statement =
      concat("const Pack<", type_name(row.type), ", ", length, "> ", name, " = load_pack<", length,
             ">(", pointer, " + ", code_.number(*firsts.block, firsts.elements), ");");
  const int registers = int(ceil_div(length * size_of(row.type), 4));
  const bool may_move = firsts.block->outer == nullptr && !mapping_.has_products();
  if (may_move && row.is_shared() && held_registers < kMaxHeldRegisters) {
    held_registers += registers;
    code_.members.add(statement);
  } else if (may_move && !row.is_shared() && early_registers < kMaxEarlyRegisters) {
    early_registers += registers;
    code_.start.add(statement);
  } else {
    late_registers += registers;
    code_.add(*firsts.block, 2, statement);
  }
  return name;
}

std::string ValueWriter::row_pointer(const std::string& tensor, DType type, int width,
                                     const Addressing& at, int position) {
  std::string& name = pointers_[{tensor, position}];
  if (!name.empty()) return name;
  name = code_.new_name('r');
  code_.start.add("auto* ", name, " = row_of<", type_name(type), ", ", width, ">(", tensor, ", ",
                  row_number(tensor, at, position), ");");
  return name;
}

std::string ValueWriter::row_number(const std::string& tensor, const Addressing& at, int position) {
  const std::string place = concat("p[", position, "]");
  if (at.access == Access::owner) return place + ".owner";
  if (at.access == Access::slot) return place + ".slot";
  if (at.access == Access::position) {
    uses_position = true;
    return concat("lesser(", place, ".position, Int(", tensor, ".rows - 1))");
  }
  const auto [lookup, is_new] = lookups.try_emplace(tensor, lookups.size());
  const std::string row = concat(".rows[", lookup->second, "]");
  if (is_new && at.access == Access::indexed) {
    look_up.add("p", row, " = find_row(a.indices[", at.index, "], p.position, ", tensor,
                ".rows, a.header.report);");
  } else if (is_new) {
    const std::string step = at.access == Access::cyclic ? concat(" % Int(", tensor, ".rows)")
                                                         : concat(" / Int(", tensor, ".repeats)");
    look_up.add("p", row, " = p.position < 0 ? -1 : p.position", step, ";");
  }
  return place + row;
}

}  // namespace ortweld::cuda
