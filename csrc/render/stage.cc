// Rendering starts at the stores, and asks each value for the elements that one register of each
// lane needs. A view only changes what is asked of its operand, so that slices and broadcasts cost
// nothing: they end up in a load's address, or find a register that is already there.
#include "render/stage.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/too_large.h"
#include "cuda/rows_abi.h"
#include "render/body.h"
#include "render/lanes.h"
#include "render/products.h"
#include "render/program.h"

namespace ortweld::cuda {
namespace {

// Beyond this, NVRTC would take minutes.
constexpr size_t kMaxNames = 1 << 15;
// What a lane loads before it is needed: shared rows once, and the others for each position in
// hand.
constexpr int kMaxHeldRegisters = 16, kMaxEarlyRegisters = 48;
// A stage whose loads and totals fit in this many registers leaves room for 1024 threads.
constexpr int kLightRegisters = 36;
// With products, rows up to this width leave room for 512 threads, and wider ones for 256.
constexpr int kLightWidth = 64;

class StageRenderer {
 public:
  StageRenderer(const Stage& stage, const StageVariant& variant)
      : stage_(stage),
        body_(stage.body),
        products_(body_, variant),
        longest_(variant.alignment == Alignment::packs ? 4 : 1),
        lanes_(has_products() ? kProductLanes : lanes_for(body_, longest_)) {
    text_.together = has_products() ? 2 : 1;
  }

  RenderedStage render() {
    require_room(!is_too_wide(stage_), "the rows are too wide to render");
    if (!has_products()) text_.run.add("turn_to(0);");
    for (size_t k = 0; k < body_.stores.size(); ++k) render_store(k);
    for (int k = 0; k < text_.together; ++k) {
      if (has_products()) text_.run.add("turn_to(", k, ");");
      text_.run.text += stores_[k].text;
    }
    text_.lookups = int(lookups_.size());

    RenderedStage result{.lanes = lanes_,
                         .partial_bytes = text_.totals * text_.total_bytes,
                         .shared_bytes = products_.shared_bytes,
                         .overflow_bytes = products_.overflow_bytes,
                         .has_products = has_products()};
    if (has_products()) {
      result.unroll = text_.together;
      result.threads = 256;
      text_.blocks = widest_row(body_) <= kLightWidth ? 2 : 1;
    } else {
      result.unroll = unroll();
      result.threads = 128;
      // The kernels wait on memory, so it pays to hold light ones' registers down for more warps.
      text_.blocks = registers(result.unroll) <= kLightRegisters ? 8 : 2;
    }
    result.source = assemble(stage_, text_, result);
    return result;
  }

 private:
  bool is_planned() const { return stage_.walk != kInOrder; }
  bool has_products() const { return !products_.types.empty(); }
  std::string_view wide(int id) const { return type_name(wide_type(body_[id].type)); }
  int registers(int unroll) const {
    return unroll * early_registers_ + held_registers_ + other_registers_;
  }
  int unroll() const {
    int count = 4;
    while (count > 1 && registers(count) > kLightRegisters) count /= 2;
    return is_planned() ? count : lesser(count, lanes_);
  }

  template <class... Parts>
  std::string define(int id, const Parts&... expression) {
    require_room(text_.names < kMaxNames, "the program is too long for rows this wide");
    const std::string name = text_.new_name('v');
    text_.run.add("const ", wide(id), " ", name, " = ", expression..., ";");
    return name;
  }

  std::string per_lane(const LaneMap& map) { return text_.per_lane(map, lanes_); }
  std::string in_lanes(const LaneMap& flags) { return concat("(", per_lane(flags), " != 0)"); }

  // The register in which each lane has its element of a value.
  std::string value(int id, const LaneMap& elements) {
    const std::tuple key{hand_, id, elements};
    if (const auto known = registers_.find(key); known != registers_.end()) return known->second;
    require_room(registers_.size() < 4 * kMaxNames, "the program is too long for rows this wide");
    return registers_[key] = compute(id, elements);
  }

  std::string compute(int id, const LaneMap& elements) {
    const RowInstruction& row = body_[id];
    switch (row.kind) {
      case Kind::constant:
        return define(id, constant_expression(row));
      case Kind::load:
        return load(id, elements);
      case Kind::view:
        return view(id, elements);
      case Kind::concat:
        return join(id, elements);
      case Kind::fold:
        return fetch_folded(id, elements);
      case Kind::matmul:
        return products_.types.contains(id) ? fetch_product(id, elements) : dot(id, elements);
      default:
        std::vector<std::string> operands;
        for (int operand : row.operands) operands.push_back(value(operand, elements));
        return define(id, expression(row, operands));
    }
  }

  std::string view(int id, const LaneMap& elements) {
    std::vector<int>& viewed = viewed_[id];
    if (viewed.empty()) viewed = viewed_elements(body_[id]);
    return value(body_[id].operands[0], elements.map([&](int element) { return viewed[element]; }));
  }

  // The choice by lane between what is known so far, which may be nothing, and a further register.
  std::string merge(int id, const std::string& known, const LaneMap& takes,
                    const std::string& other) {
    return known.empty() ? other : define(id, in_lanes(takes), " ? ", other, " : ", known);
  }

  std::string join(int id, const LaneMap& elements) {
    const RowInstruction& row = body_[id];
    const AroundAxis around = around_axis(row.shape, row.axis);
    const int line = around.length * around.inner;
    std::string result;
    int first = 0;
    for (int operand : row.operands) {
      const int length = body_[operand].size() / around.outer;
      const auto within = [&](int element) { return element % line - first; };
      const auto is_inside = [&](int element) {
        return 0 <= within(element) && within(element) < length;
      };
      if (const auto any = std::ranges::find_if(elements, is_inside); any != elements.end()) {
        const LaneMap piece = elements.map([&](int element) {
          if (!is_inside(element)) element = *any;
          return element / line * length + within(element);
        });
        result = merge(id, result, elements.map(is_inside), value(operand, piece));
      }
      first += length;
    }
    return result;
  }

  // A fold is computed in a layout of its own, from which lanes fetch what they lack.
  std::string fetch_folded(int id, const LaneMap& elements) {
    const RowInstruction& row = body_[id];
    const AroundAxis around = around_axis(body_[row.operands[0]].shape, row.axis);
    if (!fold_layouts_.contains(id)) fold_layouts_[id] = fold_layout(around, lanes_, longest_);
    const FoldLayout& layout = fold_layouts_[id];
    if (std::ranges::count(layout.results, elements) > 0)
      return fold(id, around, layout.group, elements);
    return fetch(id, elements, layout.results);
  }

  // `registers` are those that the value is computed in.
  std::string fetch(int id, const LaneMap& elements, std::span<const LaneMap> registers) {
    std::string result;
    for (const LaneMap& held : registers) {
      if (held.back() < std::ranges::min(elements) || held[0] > std::ranges::max(elements))
        continue;
      const LaneMap holders = elements.map(
          [&](int element) { return int(std::ranges::find(held, element) - held.begin()); });
      const LaneMap takes = holders.map([&](int lane) { return lane < lanes_; });
      if (std::ranges::count(takes, 1) == 0) continue;
      const std::string computed = value(id, held);
      result = merge(id, result, takes,
                     define(id, "shuffle(", computed, ", ", per_lane(holders), ", kLanes)"));
    }
    return result;
  }

  std::string fold(int id, AroundAxis around, int group, const LaneMap& results) {
    const RowInstruction& row = body_[id];
    const std::string kind = concat("Fold::", kFoldNames[int(row.fold)]);
    const std::string folder = concat("Folder<", kind, ", ", wide(id), ">::");
    std::string total;
    for (const Slice& slice : deal(around.length, group, around.inner == 1 ? longest_ : 1)) {
      std::string part;
      for (int k = 0; k < slice.length; ++k) {
        const std::string term = value(
            row.operands[0], LaneMap::of(lanes_, [&](int lane) {
              const int outer = results[lane] / around.inner, step = slice.firsts[lane % group] + k;
              return (outer * around.length + step) * around.inner + results[lane] % around.inner;
            }));
        part = part.empty() ? term : define(id, folder, "combine(", part, ", ", term, ")");
      }
      if (!slice.owns.is_constant()) {
        const LaneMap owns =
            LaneMap::of(lanes_, [&](int lane) { return slice.owns[lane % group]; });
        part = define(id, in_lanes(owns), " ? ", part, " : ", folder, "identity()");
      }
      total = total.empty() ? part : define(id, folder, "combine(", total, ", ", part, ")");
    }
    total = define(id, "fold_lanes<", kind, ", ", group, ">(", total, ")");
    return row.fold == Fold::mean ? define(id, total, " / ", around.length) : total;
  }

  std::string dot(int id, const LaneMap& elements) {
    const int rows = body_[id].operands[0], matrix = body_[id].operands[1];
    const int depth = int(body_[matrix].shape[0]), width = int(body_[matrix].shape[1]);
    std::string sum = "0.0f";
    for (int k = 0; k < depth; ++k) {
      const std::string a = value(rows, elements.map([&](int e) { return e / width * depth + k; }));
      const std::string b =
          value(matrix, elements.map([&](int e) { return k * width + e % width; }));
      sum = define(id, "fmaf(", a, ", ", b, ", ", sum, ")");
    }
    return sum;
  }

  // What the lanes hold in register k of a product's line, which is one row of the row. A lane that
  // is past the line's end gets `spare`.
  LaneMap in_product(int line, int length, int k, int spare = INT32_MAX) const {
    return LaneMap::of(lanes_, [&](int lane) {
      const int column = k / 4 * kProductBlock + 4 * lane + k % 4;
      return column < length ? line * length + column : spare;
    });
  }

  std::string fetch_product(int id, const LaneMap& elements) {
    const int width = int(body_[id].shape.back());
    std::vector<LaneMap> registers;
    for (int element : std::set(elements.begin(), elements.end())) {
      const int line = element / width, column = element % width;
      const int block = column / kProductBlock;
      const LaneMap held = in_product(line, width, 4 * block + column % 4);
      if (!multiplied_.contains({id, line, block})) multiply(id, line, block);
      if (held == elements) return registers_.at({hand_, id, held});
      if (std::ranges::count(registers, held) == 0) registers.push_back(held);
    }
    return fetch(id, elements, registers);
  }

  // Computes a block of a product, and its neighbours, for both positions. The narrower of the
  // operand and the result stays in registers while the other passes through.
  void multiply(int id, int line, int block) {
    const int rows = body_[id].operands[0], matrix = body_[id].operands[1];
    const int depth = int(body_[matrix].shape[0]), width = int(body_[matrix].shape[1]);
    const int blocks = int(ceil_div(width, kProductBlock)), step = width <= depth ? blocks : 2;
    const int first = block / step * step, count = lesser(step, blocks - first);
    const std::string sums = text_.new_name('s'), &type = products_.types.at(id);
    const std::string source = concat("a.sources[", body_[matrix].number, "]");
    if (shared_.insert(type + source).second) {
      if (products_.overflowing.contains(id)) {
        text_.pack.add(type, "::pack(a.header, ", source, ");");
      } else {
        text_.share.add(type, "::share<kThreads>(a.header, ", source, ");");
      }
    }
    const int asking = hand_;
    text_.run.add("Pair ", sums, "[", count, "] = {};");
    for (int d = 0; d * kProductBlock < depth; ++d) {
      std::string operands;
      for (hand_ = 0; hand_ < text_.together; ++hand_) {
        for (int k = 0; k < 4; ++k) {
          const LaneMap held = in_product(line, depth, 4 * d + k, -1);
          const LaneMap is_inside = held.map([](int element) { return element >= 0; });
          const int spare = held[0] >= 0 ? held[0] : line * depth;
          const std::string operand = value(rows, in_product(line, depth, 4 * d + k, spare));
          operands += concat(in_lanes(is_inside), " ? ", operand, " : 0.0f,");
        }
      }
      text_.names += 8 * count;
      text_.run.add(type, "::multiply(a.header, ", sums, ", ", first, ", ", d, ", {", operands,
                    "});");
    }
    for (int k = 0; k < 4 * count; ++k) {
      multiplied_.insert({id, line, first + k / 4});
      for (int hand : {0, 1}) {
        registers_.try_emplace({hand, id, in_product(line, width, 4 * first + k)},
                               concat(sums, "[", k / 4, "].of[", hand, "][", k % 4, "]"));
      }
    }
    hand_ = asking;
    if (width > kLightWidth) forget_loads();
  }

  // A residual is read again from the cache, rather than kept in registers through a network.
  void forget_loads() {
    packs_.clear();
    std::erase_if(registers_,
                  [&](const auto& entry) { return body_[get<1>(entry.first)].kind == Kind::load; });
    text_.run.add("forget_memory();");
  }

  // The row that a position addresses in `tensor`, a source or a target.
  std::string row_of(const Addressing& at, const std::string& tensor) {
    const std::string place = concat("p[", hand_, "]"), position = place + ".position";
    if (at.access == Access::shared || at.access == Access::matrix) return "0";
    if (at.access == Access::owner) return place + ".owner";
    if (at.access == Access::slot) return place + ".slot";
    if (at.access != Access::indexed) {
      text_.uses_position = true;
      if (at.access == Access::position)
        return concat("lesser(", position, ", Int(", tensor, ".rows - 1))");
      const std::string step = at.access == Access::cyclic ? concat(" % Int(", tensor, ".rows)")
                                                           : concat(" / Int(", tensor, ".repeats)");
      return concat("(", position, " < 0 ? -1 : ", position, step, ")");
    }
    const auto [lookup, is_new] =
        lookups_.try_emplace(tensor, concat(".rows[", lookups_.size(), "]"));
    if (is_new) {
      text_.look_up.add("p", lookup->second, " = find_row(a.indices[", at.index, "], p.position, ",
                        tensor, ".rows, a.header.report);");
    }
    return place + lookup->second;
  }

  // Loads the longest packs in which all lanes want the same place. Their neighbours are usually
  // wanted next; if not, the compiler drops them.
  std::string load(int id, const LaneMap& elements) {
    int length = pack_length(body_[id].size(), longest_);
    while (!elements.map([&](int element) { return element % length; }).is_constant()) length /= 2;
    const int place = elements[0] % length;
    const LaneMap firsts = elements.map([&](int element) { return element - place; });
    std::string& pack = packs_[{body_[id].is_shared() ? 0 : hand_, id, length, firsts}];
    if (pack.empty()) pack = load_pack(body_[id], length, firsts);
    return define(id, "widen(", pack, "[", place, "])");
  }

  std::string load_pack(const RowInstruction& row, int length, const LaneMap& firsts) {
    const std::string source = concat("a.sources[", row.number, "]"), name = text_.new_name('p');
    const std::string form = concat("<", type_name(row.type), ", ", length, ">");
    const std::string which = row_of(row.at, source), column = per_lane(firsts);
    const std::string call =
        concat("load_pack", form, "(", source, ", ", which, ", ", row.size(), ", ", column, ")");
    const int size = int(ceil_div(length * size_of(row.type), 4));
    const bool is_shared = row.is_shared();
    if (has_products()) {
      // Few warps fit beside a product's registers, too few to hide the wait for memory.
      if (!is_shared && prefetched_.insert(which + source).second) {
        text_.load.add("prefetch_row<", row.size() * size_of(row.type), ">(", source, ", ", which,
                       ", lane);");
      }
    } else if (is_shared && held_registers_ < kMaxHeldRegisters) {
      held_registers_ += size;
      text_.members.add("const Pack", form, " ", name, " = ", call, ";");
      return name;
    } else if (!is_shared && early_registers_ < kMaxEarlyRegisters) {
      early_registers_ += size;
      text_.loaded.add("Pack", form, " ", name, ";");
      text_.load.add("loaded->", name, " = ", call, ";");
      return "loaded->" + name;
    }
    other_registers_ += size;
    text_.run.add("const auto ", name, " = ", call, ";");
    return name;
  }

  void render_store(size_t k) {
    const Store& store = body_.stores[k];
    const int width = body_[store.value].size();
    const std::string target = concat("a.targets[", k, "]");
    const std::string reduction =
        concat("Reduction::", kReductionNames[int(store.scatter.reduction)]);
    for (const Slice& slice : deal(width, lanes_, longest_)) {
      const std::string column = per_lane(slice.firsts), writes = in_lanes(slice.owns);
      const std::string total =
          store.at.access == Access::owner ? declare_total(k, reduction, slice) : "";
      for (hand_ = 0; hand_ < text_.together; ++hand_) {
        std::string values = concat("Pack<", wide(store.value), ", ", slice.length, ">{");
        for (int j = 0; j < slice.length; ++j) values += value(store.value, slice.element(j)) + ",";
        values.back() = '}';
        if (!total.empty()) {
          stores_[hand_].add("if (p[", hand_, "].slot >= 0) ", total, ".add(", values, ");");
          continue;
        }
        const std::string function = store.scatters()
                                         ? concat("scatter_pack<", reduction, ">")
                                         : concat("store_pack<", type_name(store.type), ">");
        stores_[hand_].add("if ", writes, " ", function, "(", target, ", ",
                           row_of(store.at, target), ", ", width, ", ", column, ", ", values, ");");
      }
    }
  }

  std::string declare_total(size_t k, const std::string& reduction, const Slice& slice) {
    const Store& store = body_.stores[k];
    const std::string name = text_.new_name('t');
    const std::string column = per_lane(slice.firsts), writes = in_lanes(slice.owns);
    text_.members.add("Total<", type_name(store.type), ", ", slice.length, ", ", reduction,
                      ", Reduction::", kReductionNames[int(store.scatter.reset)], ", ",
                      store.scatter.divides, "> ", name, "{", body_[store.value].size(), ", ",
                      column, ", ", writes, "};");
    const int bytes = slice.length * size_of(wide_type(store.type));
    text_.total_bytes = greater(text_.total_bytes, bytes);
    other_registers_ += bytes / 4;
    text_.for_totals.add("visit(", name, ", a.targets[", k, "], ", text_.totals++, ");");
    return name;
  }

  const Stage& stage_;
  const RowProgram& body_;
  const Products products_;
  const int longest_, lanes_;

  BodyText text_;
  Lines stores_[2];  // by position in hand
  int hand_ = 0;     // which of those is being rendered
  int held_registers_ = 0, early_registers_ = 0, other_registers_ = 0;

  std::map<std::tuple<int, int, LaneMap>, std::string> registers_;
  std::map<std::tuple<int, int, int, LaneMap>, std::string> packs_;
  std::set<std::array<int, 3>> multiplied_;
  std::set<std::string> shared_, prefetched_;
  std::map<std::string, std::string> lookups_;  // by tensor
  std::map<int, std::vector<int>> viewed_;
  std::map<int, FoldLayout> fold_layouts_;
};

}  // namespace

bool is_too_wide(const Stage& stage) { return widest_row(stage.body) > kMaxRowSize; }

RenderedStage render(const Stage& stage, const StageVariant& variant) {
  return StageRenderer(stage, variant).render();
}

}  // namespace ortweld::cuda
