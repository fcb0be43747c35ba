#include "ops/rows_runner.h"

#include <algorithm>
#include <set>

#include "ops/row_inputs.h"
#include "ops/scatter_kernel.h"

namespace ortweld {
namespace {

// An index instruction, and the number of rows that it chooses among.
using Choice = std::pair<int, int64_t>;

// The state of one run.
class Run {
 public:
  Run(const RowProgram& program, Device& device, IndexPolicy policy, Context& context,
      std::span<const Tensor> inputs)
      : program_(program),
        device_(device),
        policy_(policy),
        context_(context),
        inputs_(inputs),
        scatters_(scatters_of(program)),
        indices_(program.size()),
        tensors_(output_tensor(program, program.stores.size())),
        count_(count_positions(program, inputs)) {
    for (int id = 0; id < program.size(); ++id) {
      const RowInstruction& row = program[id];
      if (row.kind == Kind::index) indices_[id] = index_in(row, inputs[row.number]);
      if (row.kind == Kind::load)
        tensors_[id] = {inputs[row.number].data, inputs[row.number].shape.count() / row.size()};
    }
  }

  void bind_results(const ResultShape& result_shape, const Allocate& allocate) {
    for (const ScatterUse& use : scatters_) {
      const Shape shape = result_shape(use.scatter);
      require_table(shape, use.width, "a scatter's result");
      const int store = use.tensor - output_tensor(program_, 0);
      void* data = store >= 0 ? allocate(store, shape).data
                              : context_.scratch(shape.count() * size_of(use.scatter.type));
      bind_scatter(use, data, shape);
    }
    for (size_t k = 0; k < program_.stores.size(); ++k) {
      const Store& store = program_.stores[k];
      if (!store.scatters())
        tensors_[output_tensor(program_, k)] = {allocate(k, shape_of(store)).data, count_};
    }
  }

  // If one scatter wants a plan, all that can share it do.
  Walks choose_walks() {
    for (const ScatterUse& use : scatters_) {
      const Choice choice{use.index, tensors_[use.tensor].rows};
      if (walk_for(choice) != kInOrder) continue;
      const Plan given = given_plan(choice);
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
    StageJob job{.count = count_, .policy = policy_};
    if (stage.walk != kInOrder) {
      job.plan = plan_for(stage.walk);
      job.owner_cache = &owner_caches_[stage.walk];
      job.owners = indices_[plans_[stage.walk].first.first];
      job.rows = plans_[stage.walk].first.second;
    }
    std::vector<RowIndex> indices;
    for (int id : stage.indices) indices.push_back(indices_[id]);
    std::vector<RowSource> sources;
    for (int id : stage.sources) sources.push_back({tensors_[id].data, tensors_[id].rows});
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
  void bind_scatter(const ScatterUse& use, void* data, const Shape& shape) {
    const Tensor& start = inputs_[use.scatter.start];
    RowTarget& target = tensors_[use.tensor] = {data, shape[0], start.data};
    target.start_is_scalar = start.shape.count() == 1;
    if (!target.start_is_scalar && start.shape.count() != shape.count()) {
      const Shape* operand = &start.shape;
      device_.copy(context_, start.type, start.data, broadcast_layout(shape, {&operand, 1}), data);
      target.start = data;
    }
    if (use.scatter.reset_value) {
      const Tensor& value = inputs_[*use.scatter.reset_value];
      require(value.shape.count() == 1, "the reset value must be one ", start.type, " value");
      target.reset_value = value.data;
    }
  }

  Shape shape_of(const Store& store) const {
    Shape shape{count_};
    if (store.like) {
      shape = inputs_[*store.like].shape;
      require(shape.rank() >= store.like_rank, "input ", *store.like, " has too few dimensions");
      shape.resize(store.like_rank);
      require(shape.count() == count_, "cannot lay out ", count_, " positions as ", shape);
    }
    const Shape& row = program_[store.value].shape;
    shape.insert(shape.end(), row.begin(), row.end());
    return shape;
  }

  int walk_for(Choice choice) const {
    const auto found = std::ranges::find(plans_, choice, &std::pair<Choice, Plan>::first);
    return found == plans_.end() ? kInOrder : int(found - plans_.begin());
  }

  Plan given_plan(Choice choice) const {
    const auto& numbers = program_[choice.first].plan;
    if (!numbers) return {};
    return plan_in(inputs_[(*numbers)[0]], inputs_[(*numbers)[1]], count_, choice.second);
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
  const int64_t count_;
  std::vector<std::pair<Choice, Plan>> plans_;  // by walk; a plan is made when it is first needed
  std::map<int, const int32_t*> owner_caches_;  // by walk
  std::set<Choice> checked_;
};

}  // namespace

void RowsRunner::prepare() const {
  stages_for(usual_walks(program_, [&](Workload workload) {
    workload.deterministic = policy_.deterministic;
    return device_.prefers_plan(workload);
  }));
}

void RowsRunner::run(Context& context, std::span<const Tensor> inputs,
                     const ResultShape& result_shape, const Allocate& allocate) const {
  Run run(program_, device_, policy_, context, inputs);
  run.bind_results(result_shape, allocate);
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
