// Rendering starts at the stores, and asks each value for the elements that one register of each
// lane needs. A view only changes what is asked of its operand, so that slices and broadcasts cost
// nothing: they end up in a load's address, or find a register that is already there.
#include "render/stage.h"

#include <algorithm>
#include <map>

#include "cuda/rows_abi.h"
#include "render/lanes.h"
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

struct Lines {
  template <class... Parts>
  void add(const Parts&... parts) {
    text += concat(parts..., '\n');
  }

  std::string text;
};

class StageRenderer {
 public:
  StageRenderer(const Stage& stage, Alignment alignment)
      : stage_(stage),
        body_(stage.body),
        longest_(alignment == Alignment::packs ? 4 : 1),
        lanes_(lanes_for(body_, longest_)) {}

  RenderedStage render() {
    for (const RowInstruction& row : body_.instructions)
      require(row.size() <= kMaxRowSize, "the rows are too wide to render");
    for (size_t k = 0; k < body_.stores.size(); ++k) render_store(k);
    int unroll = 4;
    while (unroll > 1 && registers(unroll) > kLightRegisters) unroll /= 2;
    if (!is_planned()) unroll = lesser(unroll, lanes_);
    return {assemble(unroll), lanes_, unroll, totals_ * total_bytes_};
  }

 private:
  bool is_planned() const { return stage_.walk != kInOrder; }
  std::string_view wide(int id) const { return type_name(wide_type(body_[id].type)); }
  int registers(int unroll) const {
    return unroll * early_registers_ + held_registers_ + other_registers_;
  }
  std::string new_name(char prefix) { return concat(prefix, names_++); }

  template <class... Parts>
  std::string define(int id, const Parts&... expression) {
    require(names_ < kMaxNames, "the program is too long for rows this wide");
    const std::string name = new_name('v');
    run_.add("const ", wide(id), " ", name, " = ", expression..., ";");
    return name;
  }

  // An expression that gives each lane its number. Maps that differ by a constant share a member.
  std::string per_lane(const LaneMap& map) {
    if (map.is_constant()) return concat(map[0]);
    const LaneMap steps = map.map([&](int number) { return number - map[0]; });
    std::string& name = lane_members_[steps];
    if (name.empty()) {
      name = new_name('m');
      const int run =
          int(std::ranges::find_if(steps, [](int step) { return step != 0; }) - steps.begin());
      if (steps == LaneMap::of(lanes_, [&](int lane) { return lane / run * steps[run]; })) {
        members_.add("const int ", name, " = int(unsigned(lane) / ", run, ") * ", steps[run], ";");
      } else {
        tables_.add("__device__ const short table_", name, "[] = {");
        for (int step : steps) tables_.text += concat(step, ",");
        tables_.add("};");
        members_.add("const int ", name, " = table_", name, "[lane];");
      }
    }
    return concat("(", name, " + ", map[0], ")");
  }

  std::string in_lanes(const LaneMap& flags) { return concat("(", per_lane(flags), " != 0)"); }

  // The register in which each lane has its element of a value.
  std::string value(int id, const LaneMap& elements) {
    const std::pair key{id, elements};
    if (const auto known = registers_.find(key); known != registers_.end()) return known->second;
    require(registers_.size() < 4 * kMaxNames, "the program is too long for rows this wide");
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
    std::string result;
    for (const LaneMap& held : layout.results) {
      if (held.back() < std::ranges::min(elements) || held[0] > std::ranges::max(elements))
        continue;
      const LaneMap holders = elements.map(
          [&](int element) { return int(std::ranges::find(held, element) - held.begin()); });
      const LaneMap takes = holders.map([&](int lane) { return lane < lanes_; });
      if (std::ranges::count(takes, 1) == 0) continue;
      const std::string folded = value(id, held);
      result = merge(id, result, takes,
                     define(id, "shuffle(", folded, ", ", per_lane(holders), ", kLanes)"));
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

  // The row that a position addresses in `tensor`, a source or a target.
  std::string row_of(const Addressing& at, const std::string& tensor) {
    if (at.access == Access::shared) return "0";
    if (at.access == Access::owner) return "p.owner";
    if (at.access == Access::slot) return "p.slot";
    if (at.access == Access::position) {
      uses_position_ = true;
      if (at.every > 1) return concat("(p.position < 0 ? -1 : p.position / ", at.every, ")");
      return concat("lesser(p.position, Int(", tensor, ".rows - 1))");
    }
    const auto [lookup, is_new] =
        lookups_.try_emplace(tensor, concat("p.rows[", lookups_.size(), "]"));
    if (is_new) {
      look_up_.add(lookup->second, " = find_row(a.indices[", at.index, "], p.position, ", tensor,
                   ".rows, a.header.report);");
    }
    return lookup->second;
  }

  // Loads the longest packs in which all lanes want the same place. Their neighbours are usually
  // wanted next; if not, the compiler drops them.
  std::string load(int id, const LaneMap& elements) {
    int length = pack_length(body_[id].size(), longest_);
    while (!elements.map([&](int element) { return element % length; }).is_constant()) length /= 2;
    const int place = elements[0] % length;
    const LaneMap firsts = elements.map([&](int element) { return element - place; });
    std::string& pack = packs_[{id, length, firsts}];
    if (pack.empty()) pack = load_pack(body_[id], length, firsts);
    return define(id, "widen(", pack, "[", place, "])");
  }

  std::string load_pack(const RowInstruction& row, int length, const LaneMap& firsts) {
    const std::string source = concat("a.sources[", row.number, "]"), name = new_name('p');
    const std::string form = concat("<", type_name(row.type), ", ", length, ">");
    const std::string which = row_of(row.at, source), column = per_lane(firsts);
    const std::string call =
        concat("load_pack", form, "(", source, ", ", which, ", ", row.size(), ", ", column, ")");
    const int size = int(ceil_div(length * size_of(row.type), 4));
    const bool is_shared = row.at.access == Access::shared;
    if (is_shared && held_registers_ < kMaxHeldRegisters) {
      held_registers_ += size;
      members_.add("const Pack", form, " ", name, " = ", call, ";");
      return name;
    }
    if (!is_shared && early_registers_ < kMaxEarlyRegisters) {
      early_registers_ += size;
      loaded_.add("Pack", form, " ", name, ";");
      load_.add("loaded.", name, " = ", call, ";");
      return "loaded." + name;
    }
    other_registers_ += size;
    run_.add("const auto ", name, " = ", call, ";");
    return name;
  }

  void render_store(size_t k) {
    const Store& store = body_.stores[k];
    const int width = body_[store.value].size();
    const std::string target = concat("a.targets[", k, "]");
    const std::string reduction =
        concat("Reduction::", kReductionNames[int(store.scatter.reduction)]);
    for (const Slice& slice : deal(width, lanes_, longest_)) {
      std::string values = concat("Pack<", wide(store.value), ", ", slice.length, ">{");
      for (int j = 0; j < slice.length; ++j) values += value(store.value, slice.element(j)) + ",";
      values.back() = '}';
      const std::string column = per_lane(slice.firsts), writes = in_lanes(slice.owns);
      if (store.at.access == Access::owner) {
        const std::string name = new_name('t');
        members_.add("Total<", type_name(store.type), ", ", slice.length, ", ", reduction,
                     ", Reduction::", kReductionNames[int(store.scatter.reset)], ", ",
                     store.scatter.divides, "> ", name, "{", width, ", ", column, ", ", writes,
                     "};");
        const int bytes = slice.length * size_of(wide_type(store.type));
        total_bytes_ = greater(total_bytes_, bytes);
        other_registers_ += bytes / 4;
        for_totals_.add("visit(", name, ", ", target, ", ", totals_++, ");");
        stores_.add("if (p.slot >= 0) ", name, ".add(", values, ");");
        continue;
      }
      const std::string function = store.scatters()
                                       ? concat("scatter_pack<", reduction, ">")
                                       : concat("store_pack<", type_name(store.type), ">");
      stores_.add("if ", writes, " ", function, "(", target, ", ", row_of(store.at, target), ", ",
                  width, ", ", column, ", ", values, ");");
    }
  }

  std::string assemble(int unroll) const {
    Lines all;
    all.add("#include \"cuda/rows_prelude.cuh\"");
    all.add("using namespace ortweld;");
    all.add("using namespace ortweld::cuda;");
    all.add(tables_.text, "struct Arguments {");
    all.add("StageHeader header;");
    all.add("RowIndex indices[", greater<size_t>(stage_.indices.size(), 1), "];");
    all.add("RowSource sources[", greater<size_t>(stage_.sources.size(), 1), "];");
    all.add("RowTarget targets[", stage_.targets.size(), "];");
    all.add("};");
    all.add("struct Body {");
    all.add("static constexpr int kLanes = ", lanes_, ", kUnroll = ", unroll,
            ", kLookups = ", lookups_.size(), ";");
    all.add("static constexpr int kTotals = ", totals_, ", kTotalBytes = ", total_bytes_, ";");
    all.add("static constexpr bool kPlanned = ", is_planned(), ", kUsesPosition = ", uses_position_,
            ";");
    all.add("using Int = ", is_planned() ? "int32_t" : "int64_t", ";");
    all.add("using Place = ortweld::cuda::Place<Int, kLookups>;");
    all.add("const Arguments& a;");
    all.add("const int lane;");
    all.add(members_.text, "struct Loaded {", loaded_.text, "};");
    const auto method = [&](std::string_view signature, const std::string& statements) {
      all.add("ORTWELD_INLINE void ", signature, " {");
      all.add(statements, "}");
    };
    method("look_up(Place& p) const", look_up_.text);
    method("load(const Place& p, Loaded& loaded) const", load_.text);
    method("run(const Place& p, const Loaded& loaded)", run_.text + stores_.text);
    all.add("template <class Visit>");
    method("for_totals(Visit visit)", for_totals_.text);
    all.add("};");

    // The kernels wait on memory, so it pays to hold light ones' registers down for more warps.
    const int blocks = (registers(unroll) <= kLightRegisters ? 1024 : 256) / kStageThreads;
    const auto entry = [&](const char* name) {
      all.add("extern \"C\" __global__ void __launch_bounds__(kStageThreads, ", blocks, ") ", name,
              "(const __grid_constant__ Arguments a) { Worker<Body>(a).", name, "(); }");
    };
    entry(is_planned() ? kPlanKernel : kInOrderKernel);
    if (is_planned()) entry(kJoinKernel);
    return std::move(all.text);
  }

  const Stage& stage_;
  const RowProgram& body_;
  const int longest_, lanes_;

  Lines tables_, members_, loaded_, look_up_, load_, run_, stores_, for_totals_;
  size_t names_ = 0;
  int held_registers_ = 0, early_registers_ = 0, other_registers_ = 0;
  int totals_ = 0, total_bytes_ = 0;
  bool uses_position_ = false;

  std::map<std::pair<int, LaneMap>, std::string> registers_;
  std::map<std::tuple<int, int, LaneMap>, std::string> packs_;
  std::map<LaneMap, std::string> lane_members_;
  std::map<std::string, std::string> lookups_;  // by tensor
  std::map<int, std::vector<int>> viewed_;
  std::map<int, FoldLayout> fold_layouts_;
};

}  // namespace

RenderedStage render(const Stage& stage, Alignment alignment) {
  return StageRenderer(stage, alignment).render();
}

}  // namespace ortweld::cuda
