// A stage becomes source in three steps. render/mapping.h makes the choices. The stores here ask
// render/values.h for what they need. Last, the code is set in the frame of cuda/rows_prelude.cuh.
#include "render/stage.h"

#include <algorithm>

#include "core/too_large.h"
#include "render/program.h"
#include "render/values.h"

namespace ortweld::cuda {
namespace {

// A stage whose loads and totals fit in this many registers leaves room for 1024 threads.
constexpr int kLightRegisters = 36;

std::string reduction_name(Reduction reduction) {
  return concat("Reduction::", kReductionNames[int(reduction)]);
}

// The code of a thread that has so many positions in flight.
class StageWriter {
 public:
  StageWriter(const Stage& stage, const Mapping& mapping, int positions)
      : stage_(stage), mapping_(mapping), positions_(positions) {
    // Stores of one width go side by side, since they tend to need the same elements. But a product
    // is computed whole, so those of all the stores would be in registers at once.
    std::map<int, std::vector<int>> groups;
    for (int k = 0; k < std::ssize(body_.stores); ++k)
      groups[mapping.has_products() ? body_.stores[k].value : width_of(k)].push_back(k);
    code_.top.lines.add("turn_to(p[0]);");
    for (const auto& [key, stores] : groups) write_stores(stores);
    for (int position = 1; position < positions; ++position) {
      code_.top.lines.add("turn_to(p[", position, "]);");
      code_.top.lines.text += later_updates_[position].text;
    }
  }

  // Whether it would have few registers, and be short, with `factor` times the positions.
  bool is_light(int factor) const {
    const int registers = factor * values_.early_registers + values_.held_registers +
                          values_.late_registers + total_registers_;
    return registers <= kLightRegisters && (factor == 1 || factor * code_.top.size <= kShortKernel);
  }

  // `blocks` is how many a multiprocessor should have room for.
  RenderedStage finish(int threads, int blocks) const {
    const bool is_planned = stage_.walk != kInOrder;
    const std::pair<const char*, size_t> constants[] = {
        {"kLanes", mapping_.lanes},
        {"kPositions", positions_},
        {"kThreads", threads},
        {"kWidestRow", widest_row(body_)},
        {"kIndices", stage_.indices.size()},
        {"kSources", stage_.sources.size()},
        {"kTargets", stage_.targets.size()},
        {"kImages", body_.images.size()},
        {"kLookups", values_.lookups.size()},
        {"kTotals", totals_},
        {"kTotalBytes", total_bytes_},
        {"kIsPlanned", is_planned},
        {"kIsScan", stage_.is_scan},
        {"kHasCondition", stage_.condition.has_value()},
        {"kCondition", stage_.condition.value_or(0)},
        {"kUsesPosition", values_.uses_position},
        {"kHasProducts", mapping_.has_products()}};
    Lines all{0};
    for (const auto& [name, number] : constants)
      all.add("constexpr int ", name, " = ", number, ";");
    const auto repeats_rows = [](const RowInstruction& row) { return row.at.repeats_rows(); };
    all.add("using Int = ", is_planned ? "int" : "long long", ";");
    all.add("using Row = ", std::ranges::any_of(body_.instructions, repeats_rows) ? "Int" : "int",
            ";");
    all.add("#include \"cuda/rows_prelude.cuh\"");
    all.add(code_.globals.text, "struct Body {\n  const Arguments& a;\n  const int lane;");
    all.text += code_.members.text;
    const auto method = [&](std::string_view signature, const std::string& statements) {
      all.add("  ORTWELD_INLINE void ", signature, " {\n", statements, "  }");
    };
    method("look_up(Place& p) const", values_.look_up.text);
    method("run(const Place* p, auto turn_to)", code_.start.text + code_.top.lines.text);
    method("for_each_total(auto visit)", visits_.text);
    all.add("};");

    const auto kernel = [&](const char* name, int least_blocks, const std::string& statements) {
      all.add("extern \"C\" __global__ void __launch_bounds__(kThreads, ", least_blocks, ") ", name,
              "(const __grid_constant__ Arguments a) {\n", statements, "}");
    };
    kernel(kWalkKernel, blocks, copy_matrices(true) + "  walk<Body>(a);\n");
    if (is_planned) kernel(kJoinKernel, 4, joins_.text);
    if (mapping_.overflow_bytes > 0) kernel(kPackKernel, 1, copy_matrices(false));
    const int partial_bytes = mapping_.lanes * totals_ * total_bytes_;
    return {std::move(all.text),
            mapping_.lanes,
            positions_,
            totals_,
            partial_bytes,
            threads,
            mapping_.shared_bytes,
            mapping_.overflow_bytes,
            mapping_.has_products()};
  }

 private:
  int width_of(int k) const { return body_[body_.stores[k].value].size(); }
  bool has_totals(int k) const { return body_.stores[k].at.access == Access::owner; }

  std::string copy_matrices(bool to_shared) const {
    std::map<std::string, int> sources;  // by type, which says where the copy lies
    for (const auto& [id, matrix] : mapping_.matrices) {
      if (matrix.is_shared == to_shared) sources[matrix.type] = matrix.source;
    }
    Lines lines{1};
    for (const auto& [type, source] : sources)
      lines.add(type, to_shared ? "::share" : "::pack", "(a.header, a.sources[", source, "]);");
    return lines.text;
  }

  void write_stores(std::span<const int> stores) {
    const Distribution row = distribute(width_of(stores[0]), mapping_.lanes, mapping_.longest_pack);
    for (int k : stores) {
      if (has_totals(k)) declare_totals(k, row);
    }
    const auto first = [&](int step, int lane) { return row.first(step, lane); };
    // Totals stay in registers, which a loop cannot index. And a last step that leaves lanes idle
    // would spoil a loop's addresses.
    const auto continues = [&](int step) {
      const auto loops = [&](int k) {
        return !has_totals(k) && values_.shares_loop(body_.stores[k].value, code_.top, step, first);
      };
      return row.owns(step, row.lanes - 1) && std::ranges::all_of(stores, loops);
    };
    code_.for_each_step(code_.top, row.steps(), continues, [&](const Steps& steps) {
      for (int position = 0; position < positions_; ++position) {
        for (int k : stores) write_store(k, row, steps, {&steps.block, position, steps.map(first)});
      }
    });
  }

  // Of the pack that each lane has from the elements `firsts` on.
  void write_store(int k, const Distribution& row, const Steps& steps, const Request& firsts) {
    const Store& store = body_.stores[k];
    const int position = firsts.position;
    std::string pack = concat("Pack<", type_name(wide_type(store.type)), ", ", row.length, ">{");
    for (int j = 0; j < row.length; ++j)
      pack += (j > 0 ? ", " : "") + values_.value(store.value, firsts.shifted(j));
    pack += '}';
    if (has_totals(k)) {
      // They hold the row of one position at a time.
      Lines& lines = position == 0 ? code_.top.lines : later_updates_[position];
      return lines.add("t", k, "_", steps.first, ".add(", pack, ", p[", position, "].slot >= 0);");
    }
    const std::string target = concat("a.targets[", k, "]");
    const std::string pointer =
        values_.row_pointer(target, store.type, width_of(k), store.at, position);
    const std::string address = pointer + " + " + code_.number(steps.block, firsts.elements);
    // Lanes that repeat a pack store it too, which needs no branch. But only its owner may add it.
    std::string call = "store_pack(";
    if (store.scatters()) {
      const LaneMap owns = steps.map([&](int step, int lane) { return row.owns(step, lane); });
      call = concat("apply(", reduction_name(store.scatter.reduction), ", ");
      if (!owns.is_constant())
        call = concat("if (", code_.condition(steps.block, owns), ") ", call);
    }
    code_.add(steps.block, 4, concat(call, address, ", ", pack, ");"));
  }

  void declare_totals(int k, const Distribution& row) {
    const Store& store = body_.stores[k];
    const Scatter& scatter = store.scatter;
    code_.globals.add("using Total", k, " = Total<", type_name(store.type), ", ", row.length, ", ",
                      row.packs, ", ", row.repeats, ", ", reduction_name(scatter.reduction), ", ",
                      scatter.reset_value.has_value(), ", ", reduction_name(scatter.reset), ", ",
                      scatter.divides, ", ", k, ", ", totals_, ">;");
    joins_.add("if (const unsigned step = blockIdx.y - ", totals_, "; step < ", row.steps(), ")");
    joins_.add("  join_total<Total", k, ">(a, step);");
    for (int step = 0; step < row.steps(); ++step) {
      code_.members.add("Total", k, " t", k, "_", step, "{a, ", step, ", lane};");
      visits_.add("visit(t", k, "_", step, ");");
    }
    const int bytes = row.length * size_of(wide_type(store.type));
    totals_ += row.steps();
    total_bytes_ = greater(total_bytes_, bytes);
    total_registers_ += row.steps() * bytes / 4;
    require_room(totals_ <= kMaxStatements, kTooLong);
  }

  const Stage& stage_;
  const RowProgram& body_ = stage_.body;
  const Mapping& mapping_;
  const int positions_;
  Code code_{mapping_.lanes};
  ValueWriter values_{body_, mapping_, code_, positions_};
  std::map<int, Lines> later_updates_;  // of the totals, by position
  Lines visits_, joins_{1};
  int totals_ = 0, total_bytes_ = 0, total_registers_ = 0;
};

}  // namespace

bool is_too_wide(const Stage& stage) {
  return widest_row(stage.body) > (stage.is_scan ? kMaxScanRowSize : kMaxRowSize);
}

RenderedStage render(const Stage& stage, const StageVariant& variant) {
  require_room(!is_too_wide(stage), "the rows are too wide to render");
  int64_t elements = 0;
  for (const RowInstruction& row : stage.body.instructions) elements += row.size();
  require_room(elements <= kMaxSlots, kTooLong);
  const Mapping mapping(stage, variant);
  // A scan has few positions, which small blocks spread over the multiprocessors.
  if (stage.is_scan)
    return StageWriter(stage, mapping, 1).finish(greater(mapping.lanes, 2 * kWarp), 1);
  if (mapping.has_products()) {
    // Two blocks halve a thread's registers, in vain unless the matrices of both fit.
    const bool fits_twice = 2 * mapping.shared_bytes <= variant.shared_bytes;
    const int blocks = fits_twice && widest_row(stage.body) <= kLightWidth ? 2 : 1;
    return StageWriter(stage, mapping, 2).finish(256, blocks);
  }
  const StageWriter single(stage, mapping, 1);
  if (mapping.has_loops || !single.is_light(1)) return single.finish(128, 2);

  // The kernels wait on memory, so a light one has several positions in flight, and is held to few
  // registers for more warps. Without a plan, a warp has 32 positions at most.
  int positions = stage.walk == kInOrder ? lesser(mapping.lanes, 4) : 4;
  while (!single.is_light(positions)) positions /= 2;
  return StageWriter(stage, mapping, positions).finish(128, 8);
}

}  // namespace ortweld::cuda
