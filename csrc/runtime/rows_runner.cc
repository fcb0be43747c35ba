#include "runtime/rows_runner.h"

#include <algorithm>
#include <set>

#include "runtime/scatter_inputs.h"
#include "runtime/strided_inputs.h"

namespace ortweld {
namespace {

// An index instruction, and the number of rows that it chooses among.
using Choice = std::pair<int, int64_t>;

// The state of one run.
class Run {
 public:
  Run(const RowProgram& program, Device& device, IndexPolicy policy, Context& context,
      int64_t positions, std::span<const Tensor> inputs)
      : program_(program),
        device_(device),
        policy_(policy),
        context_(context),
        inputs_(inputs),
        scatters_(scatters_of(program)),
        indices_(program.size()),
        tensors_(output_tensor(program, program.stores.size())),
        count_(positions) {
    for (int id = 0; id < program.size(); ++id) {
      const RowInstruction& row = program[id];
      if (row.kind == Kind::index) indices_[id] = row_index(inputs[row.number]);
      if (row.kind != Kind::load) continue;
      tensors_[id] = {inputs[row.number].data, inputs[row.number].shape.count() / row.size()};
      if (row.at.access == Access::indexed) require_table(tensors_[id], "a gathered input");
    }
    for (const ImageSource& source : program.images)
      images_.push_back(locate_images(context, device, source, inputs, positions));
  }

  void bind_results(std::span<void* const> results) {
    const int first = output_tensor(program_, 0);
    for (size_t k = 0; k < results.size(); ++k) tensors_[first + k] = {results[k], count_};
    for (const ScatterUse& use : scatters_) {
      const int64_t bytes = inputs_[use.scatter.shape].shape.count() * size_of(use.scatter.type);
      void* data = use.tensor >= first ? results[use.tensor - first] : context_.scratch(bytes);
      tensors_[use.tensor] =
          scatter_target(context_, device_, use.scatter, inputs_, use.width, data);
      require_table(tensors_[use.tensor], "a scatter's result");
    }
  }

  // If one scatter wants a plan, all that can share it do.
  Walks choose_walks() {
    for (const ScatterUse& use : scatters_) {
      const Choice choice{use.index, tensors_[use.tensor].rows};
      if (walk_for(choice) != kInOrder) continue;
      const Plan given = given_plan(use.scatter, inputs_, count_, choice.second);
      const Workload workload{
          use.scatter.type,         use.scatter.reduction, count_, choice.second, use.width,
          given.offsets != nullptr, policy_.deterministic};
      if (use.scatter.needs_owner() || device_.prefers_plan(workload))
        plans_.emplace_back(choice, given);
    }
    Walks walks(tensors_.size(), kInOrder);
    for (int id = 0; id < program_.size(); ++id)
      walks[id] = walk_for({program_[id].at.index, tensors_[id].rows});
    for (const ScatterUse& use : scatters_)
      walks[use.tensor] = walk_for({use.index, tensors_[use.tensor].rows});
    return walks;
  }

  void issue(const Stage& stage, const StageExecutable& executable) {
    StageJob job{.count = count_, .policy = policy_, .images = images_};
    if (stage.walk != kInOrder) {
      job.plan = plan_for(stage.walk);
      job.owner_cache = &owner_caches_[stage.walk];
      job.owners = indices_[plans_[stage.walk].first.first];
      job.rows = plans_[stage.walk].first.second;
    }
    std::vector<RowIndex> indices;
    for (int id : stage.indices) indices.push_back(indices_[id]);
    std::vector<RowSource> sources;
    for (int id : stage.sources) {
      const int64_t rows = tensors_[id].rows;
      sources.push_back({tensors_[id].data, rows, count_ / greater<int64_t>(rows, 1)});
    }
    std::vector<RowTarget> targets;
    for (size_t k = 0; k < stage.targets.size(); ++k) targets.push_back(prepare_target(stage, k));
    if (count_ == 0 && job.rows == 0) return;

    const std::vector<IndexRange> unchecked = take_unchecked(stage);
    job.indices = indices;
    job.sources = sources;
    job.targets = targets;
    job.unchecked = unchecked;
    executable.run(context_, job);
  }

 private:
  static void require_table(const RowTarget& table, std::string_view what) {
    require(is_plannable(0, table.rows), what, " has more than ", kMaxPlanSize, " rows");
  }

  int walk_for(Choice choice) const {
    const auto found = std::ranges::find(plans_, choice, &std::pair<Choice, Plan>::first);
    return found == plans_.end() ? kInOrder : int(found - plans_.begin());
  }

  Plan plan_for(int walk) {
    auto& [choice, plan] = plans_[walk];
    if (plan.offsets != nullptr) return plan;
    const auto [id, rows] = choice;
    plan =
        make_plan(context_, device_, row_destinations(indices_[id], count_, rows), rows, policy_);
    checked_.insert(choice);
    return plan;
  }

  RowTarget prepare_target(const Stage& stage, size_t k) {
    const Store& store = stage.body.stores[k];
    const int64_t width = stage.body[store.value].size();
    RowTarget& target = tensors_[stage.targets[k]];
    const bool is_kept = !store.scatters() && stage.targets[k] < program_.size();
    if (is_kept)
      target = {context_.scratch(Shape{count_, width}.count() * size_of(store.type)), count_};
    if (store.at.access == Access::indexed && target.start != target.data) {
      const Layout layout{{target.rows * width}, {{target.start_is_scalar ? 0 : 1}}};
      device_.copy(context_, store.type, target.start, layout, target.data);
    }
    return target;
  }

  std::vector<IndexRange> take_unchecked(const Stage& stage) {
    std::vector<IndexRange> ranges;
    const auto take = [&](const Addressing& at, int tensor) {
      if (at.access != Access::indexed || count_ == 0) return;
      const Choice choice{stage.indices[at.index], tensors_[tensor].rows};
      if (checked_.insert(choice).second) ranges.push_back({indices_[choice.first], choice.second});
    };
    for (const RowInstruction& row : stage.body.instructions) {
      if (row.kind == Kind::load) take(row.at, stage.sources[row.number]);
    }
    for (size_t k = 0; k < stage.targets.size(); ++k)
      take(stage.body.stores[k].at, stage.targets[k]);
    return ranges;
  }

  const RowProgram& program_;
  Device& device_;
  IndexPolicy policy_;
  Context& context_;
  std::span<const Tensor> inputs_;
  std::vector<ScatterUse> scatters_;
  std::vector<RowIndex> indices_;  // by instruction
  std::vector<RowTarget> tensors_;
  std::vector<Images> images_;
  const int64_t count_;
  std::vector<std::pair<Choice, Plan>> plans_;  // by walk; a plan is made when it is first needed
  std::map<int, const int32_t*> owner_caches_;  // by walk
  std::set<Choice> checked_;
};

}  // namespace

void RowsRunner::prepare() const {
  for (bool is_small : {true, false}) {
    stages_for(usual_walks(program_, [&](Workload workload) {
      if (is_small) workload = {workload.type, workload.reduction, 1, 1, workload.width};
      workload.deterministic = policy_.deterministic;
      return device_.prefers_plan(workload);
    }));
  }
}

void RowsRunner::run(Context& context, int64_t positions, std::span<const Tensor> inputs,
                     std::span<void* const> results) const {
  Run run(program_, device_, policy_, context, positions, inputs);
  run.bind_results(results);
  for (const auto& [stage, executable] : stages_for(run.choose_walks()))
    run.issue(stage, *executable);
}

std::span<const RowsRunner::CompiledStage> RowsRunner::stages_for(const Walks& walks) const {
  const std::lock_guard lock(mutex_);
  if (const auto known = stages_.find(walks); known != stages_.end()) return known->second;
  std::vector<CompiledStage> compiled;
  for (const Stage& stage : split_into_stages(program_, walks))
    compiled.push_back({stage, device_.compile(stage)});
  return stages_[walks] = std::move(compiled);
}

}  // namespace ortweld
