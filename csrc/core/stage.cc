#include "core/stage.h"

#include <algorithm>
#include <map>
#include <set>

namespace ortweld {
namespace {

// With the loads, this bounds a CUDA kernel's arguments.
constexpr size_t kMaxKept = 16;

// What one stage computes, in the whole program's numbers.
struct Draft {
  int level, walk;
  std::map<int, Store> stores;  // by tensor
  std::set<int> values;         // those that it loads or computes
  std::set<int> fetched;        // those among them that an earlier stage keeps
};

class Splitter {
 public:
  Splitter(const RowProgram& program, const Walks& walks) : program_(program), walks_(walks) {}

  std::vector<Draft> split() {
    place_stores();
    std::ranges::stable_sort(drafts_, {}, &Draft::level);
    for (Draft& draft : drafts_) find_values(draft);
    return std::move(drafts_);
  }

 private:
  // A store can be made once the segments under it are complete.
  void place_stores() {
    std::vector<int> levels(program_.size());
    std::vector<bool> live(program_.size());
    for (const Store& store : program_.stores) live[store.value] = true;
    for (int id = program_.size() - 1; id >= 0; --id) {
      if (!live[id]) continue;
      for (int operand : program_[id].operands) live[operand] = true;
    }
    for (int id = 0; id < program_.size(); ++id) {
      const RowInstruction& row = program_[id];
      for (int operand : row.operands) levels[id] = std::max(levels[id], levels[operand]);
      if (row.kind != Kind::segment || !live[id]) continue;
      draft_for(levels[id], walks_[id]).stores[id] = {row.operands[0], row.scatter.type, row.at,
                                                      row.scatter};
      ++levels[id];
    }
    for (size_t k = 0; k < program_.stores.size(); ++k) {
      const Store& store = program_.stores[k];
      const int tensor = output_tensor(program_, k);
      if (store.scatters()) draft_for(levels[store.value], walks_[tensor]).stores[tensor] = store;
    }
    // The others ride along with a scatter if there is one.
    for (size_t k = 0; k < program_.stores.size(); ++k) {
      const Store& store = program_.stores[k];
      if (store.scatters()) continue;
      const auto host = std::ranges::find(drafts_, levels[store.value], &Draft::level);
      const int walk = host == drafts_.end() ? kInOrder : host->walk;
      draft_for(levels[store.value], walk).stores[output_tensor(program_, k)] = store;
    }
  }

  Draft& draft_for(int level, int walk) {
    for (Draft& draft : drafts_) {
      if (draft.level == level && draft.walk == walk) return draft;
    }
    return drafts_.emplace_back(Draft{level, walk});
  }

  void find_values(Draft& draft) {
    for (const auto& [tensor, store] : draft.stores) draft.values.insert(store.value);
    for (int id = program_.size() - 1; id >= 0; --id) {
      const RowInstruction& row = program_[id];
      if (!draft.values.contains(id) || row.kind == Kind::segment || fetch(draft, id)) continue;
      draft.values.insert(row.operands.begin(), row.operands.end());
    }
  }

  // Has an earlier stage keep the value for this one, if that beats computing it again.
  bool fetch(Draft& reader, int id) {
    const auto writer =
        std::ranges::find_if(drafts_, [&](const Draft& d) { return d.values.contains(id); });
    if (&*writer == &reader) return false;
    if (!kept_.contains(id) && (kept_.size() == kMaxKept || !is_worth_keeping(id, *writer)))
      return false;
    kept_.insert(id);
    Store& store =
        writer->stores.try_emplace(id, Store{id, wide_type(program_[id].type), {Access::slot}})
            .first->second;
    if (writer->walk == kInOrder || writer->walk != reader.walk) store.at.access = Access::position;
    reader.fetched.insert(id);
    return true;
  }

  // A kept value is written once and read once, and must not amount to a tensor of features.
  bool is_worth_keeping(int id, const Draft& writer) const {
    constexpr int kNarrowRow = 16;
    std::set<int> needed{id};
    int loaded = 0;
    for (int k = id; k >= 0; --k) {
      const RowInstruction& row = program_[k];
      if (!needed.contains(k) || row.kind == Kind::segment) continue;
      if (row.kind == Kind::load || writer.fetched.contains(k)) {
        if (!row.is_shared()) loaded += row.size();
      } else {
        needed.insert(row.operands.begin(), row.operands.end());
      }
    }
    const int size = program_[id].size();
    return loaded >= (size <= kNarrowRow ? 2 : 4) * size;
  }

  const RowProgram& program_;
  const Walks& walks_;
  std::vector<Draft> drafts_;
  std::set<int> kept_;
};

class StageBuilder {
 public:
  StageBuilder(const RowProgram& program, const Walks& walks, std::span<const Draft> drafts)
      : program_(program), walks_(walks), drafts_(drafts) {}

  Stage build(const Draft& draft) {
    stage_.walk = draft.walk;
    stage_.body.images = program_.images;
    for (int id : draft.values) {
      const RowInstruction& row = program_[id];
      if (draft.fetched.contains(id)) {
        new_ids_[id] = append_load(id, wide_type(row.type), place_of_kept(id));
      } else if (row.kind == Kind::segment) {
        new_ids_[id] = append_load(id, row.scatter.type, row.at);
      } else if (row.kind == Kind::load) {
        new_ids_[id] = append_load(id, row.type, row.at);
      } else {
        new_ids_[id] = append_computation(row);
      }
    }
    for (auto [tensor, store] : draft.stores) {
      store.value = new_ids_.at(store.value);
      store.at = resolve(store.at, tensor);
      stage_.body.stores.push_back(store);
      stage_.targets.push_back(tensor);
    }
    return std::move(stage_);
  }

 private:
  Addressing place_of_kept(int id) const {
    const auto keeps = [&](const Draft& draft) { return draft.stores.contains(id); };
    return std::ranges::find_if(drafts_, keeps)->stores.at(id).at;
  }

  Addressing resolve(Addressing at, int tensor) {
    if (at.access != Access::indexed) return at;
    if (stage_.walk != kInOrder && walks_[tensor] == stage_.walk) return {Access::owner};
    std::vector<int>& indices = stage_.indices;
    if (std::ranges::count(indices, at.index) == 0) indices.push_back(at.index);
    return {Access::indexed, int(std::ranges::find(indices, at.index) - indices.begin())};
  }

  int append(RowInstruction row) {
    stage_.body.instructions.push_back(std::move(row));
    return stage_.body.size() - 1;
  }

  int append_load(int id, DType type, Addressing at) {
    Instruction load{.kind = Kind::load, .type = type, .number = int(stage_.sources.size())};
    stage_.sources.push_back(id);
    if (at.access == Access::computed) load.operands = {new_ids_.at(program_[id].operands[0])};
    return append({load, program_[id].shape, resolve(at, id)});
  }

  int append_computation(RowInstruction row) {
    const bool is_elementwise = row.kind == Kind::apply || row.kind == Kind::select;
    for (int& operand : row.operands) {
      operand = is_elementwise ? expanded(operand, row.shape) : new_ids_.at(operand);
    }
    return append(std::move(row));
  }

  int expanded(int id, const Shape& shape) {
    const RowInstruction& row = program_[id];
    if (row.shape.count() == shape.count()) return new_ids_.at(id);
    const auto [known, is_new] = expansions_.try_emplace({id, shape});
    if (is_new) {
      RowInstruction view;
      view.kind = Kind::view;
      view.type = row.type;
      view.operands = {new_ids_.at(id)};
      view.shape = shape;
      view.strides = broadcast_strides(row.shape, shape.rank());
      known->second = append(std::move(view));
    }
    return known->second;
  }

  const RowProgram& program_;
  const Walks& walks_;
  std::span<const Draft> drafts_;
  Stage stage_;
  std::map<int, int> new_ids_;
  std::map<std::pair<int, Shape>, int> expansions_;
};

}  // namespace

std::vector<ScatterUse> scatters_of(const RowProgram& program) {
  std::vector<ScatterUse> uses;
  for (int id = 0; id < program.size(); ++id) {
    const RowInstruction& row = program[id];
    if (row.kind == Kind::segment) uses.push_back({id, row.at.index, row.size(), row.scatter});
  }
  for (size_t k = 0; k < program.stores.size(); ++k) {
    const Store& store = program.stores[k];
    if (!store.scatters()) continue;
    uses.push_back(
        {output_tensor(program, k), store.at.index, program[store.value].size(), store.scatter});
  }
  return uses;
}

Walks usual_walks(const RowProgram& program,
                  const std::function<bool(const Workload&)>& prefers_plan) {
  constexpr int64_t kCount = 1 << 20, kRows = 1 << 16;
  const std::vector<ScatterUse> uses = scatters_of(program);
  std::map<int, int> walk_of_index;
  for (const auto& [tensor, index, width, scatter] : uses) {
    const Workload workload{scatter.type, scatter.reduction,        kCount, kRows,
                            width,        scatter.plan.has_value(), false};
    if (scatter.needs_owner() || prefers_plan(workload))
      walk_of_index.emplace(index, walk_of_index.size());
  }
  Walks walks(output_tensor(program, program.stores.size()), kInOrder);
  for (const auto& [index, walk] : walk_of_index) {
    for (int id = 0; id < program.size(); ++id) {
      if (program[id].at.index == index) walks[id] = walk;
    }
    for (const ScatterUse& use : uses) {
      if (use.index == index) walks[use.tensor] = walk;
    }
  }
  return walks;
}

std::vector<Stage> split_into_stages(const RowProgram& program, const Walks& walks) {
  const std::vector<Draft> drafts = Splitter(program, walks).split();
  std::vector<Stage> stages;
  for (const Draft& draft : drafts)
    stages.push_back(StageBuilder(program, walks, drafts).build(draft));
  return stages;
}

}  // namespace ortweld
