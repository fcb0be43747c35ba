#include "runtime/move_runner.h"

#include <algorithm>

#include "core/moves.h"
#include "runtime/scatter_inputs.h"

namespace ortweld {
namespace {

Shape axes_between(const Shape& shape, int first, int end) {
  require(end <= shape.rank(), "a tensor of the shape ", shape, " has fewer than ", end, " axes");
  return Shape(shape.begin() + first, shape.begin() + end);
}

// The shape with other sizes in place of its axes from `first` to `end`.
Shape with_axes(Shape shape, int first, int end, const Shape& sizes) {
  shape.replace(first, end, sizes);
  return shape;
}

// The flags of a mask, at the same coordinates in another shape. Their order stays as it was.
std::vector<Bool> moved_flags(const std::vector<Bool>& flags, const Shape& from, const Shape& to,
                              bool clips) {
  std::vector<Bool> moved(to.count());
  for (int64_t position = 0; position < std::ssize(flags); ++position) {
    bool is_kept = flags[position] != 0;
    int64_t place = 0;
    for (int axis = 0; is_kept && axis < from.rank(); ++axis) {
      const int64_t coordinate = position / from.count(axis + 1) % from[axis];
      is_kept = coordinate < to[axis];
      if (!is_kept && !clips) fail_on_index(coordinate, to[axis]);
      place = place * to[axis] + coordinate;
    }
    if (is_kept) moved[place] = 1;
  }
  return moved;
}

}  // namespace

// The state of one run.
class MoveRunner::Run {
 public:
  Run(const MoveRunner& runner, Context& context, std::span<const Tensor> inputs,
      const Allocate& allocate)
      : runner_(runner), context_(context), allocate_(allocate), tensors_(program_.size()) {
    auto input = inputs.begin();
    for (int id : program_.inputs()) tensors_[id] = *input++;
  }

  // The select's inputs, if it is faster, and each element would come from the right ones.
  std::optional<std::vector<Tensor>> inputs_for(const passes::Part& select) const {
    std::vector<Tensor> inputs{tensors_[select.sources[0]], tensors_[select.sources[1]]};
    const Shape mask = inputs[0].shape;
    const Shape whole = inputs[1].shape;
    if (mask.rank() == 0 || mask.rank() > whole.rank()) return std::nullopt;
    inputs[0].shape.resize(whole.rank(), 1);
    const Shape row = with_axes(whole, 0, mask.rank(), {1});
    std::optional<Shape> found = Shape{};
    bool has_rows = false;
    for (int id : std::span(select.sources).subspan(2)) {
      const bool is_compact = program_[id].kind == ir::Kind::compact;
      inputs.push_back(tensors_[is_compact ? program_[id].operands[0] : id]);
      Shape shape = inputs.back().shape;
      if (is_compact) {
        if (shape.rank() != whole.rank() || axes_between(shape, 0, mask.rank()) != mask)
          return std::nullopt;
        shape = with_axes(shape, 0, mask.rank(), {1});
      }
      has_rows |= is_compact;
      if (found) found = broadcast(*found, shape);
    }
    if (!has_rows || found != row || axes_between(whole, 0, mask.rank()) != mask)
      return std::nullopt;
    const Bool* flags = static_cast<const Bool*>(inputs[0].data);
    if (mover().is_sparse(flags, mask.count(), row.count())) return std::nullopt;
    return inputs;
  }

  void move_all() {
    for (int id = 0; id < program_.size(); ++id) {
      if (program_[id].kind == ir::Kind::compact) compact(id);
      if (program_[id].kind == ir::Kind::masked_scatter) masked_scatter(id);
      if (program_[id].kind == ir::Kind::window) read_windows(id);
      if (program_[id].kind == ir::Kind::take) take(id);
      if (program_[id].kind == ir::Kind::update_slice) update_slice(id);
    }
  }

 private:
  const Tensor& operand(int id, int k) const { return tensors_[program_[id].operands[k]]; }
  bool has(int id, const std::string& flag) const { return program_[id].flags.contains(flag); }

  const Tensor& place(int id, DType type, const Shape& shape) {
    const auto output = std::ranges::find(program_.outputs, id);
    if (output != program_.outputs.end())
      return tensors_[id] = allocate_(output - program_.outputs.begin(), shape);
    return tensors_[id] = {context_.scratch(shape.count() * size_of(type)), type, shape};
  }

  // Moves share the selection of a mask that each takes in the same way.
  const TruePositions& select(int id, const Shape& space, std::optional<int64_t> bound) {
    const int mask = program_[id].operands.back();
    const bool fits = tensors_[mask].shape == space;
    const bool broadcasts = !fits && has(id, "broadcast");
    const bool clips = !fits && has(id, "clip");
    const std::tuple key(mask, space, bound, broadcasts, clips);
    if (!selections_.contains(key)) {
      const Bool* flags = fitted(tensors_[mask], space, broadcasts, clips);
      selections_[key] = mover().select(context_, device_, flags, space.count(), bound);
    }
    return selections_.at(key);
  }

  // Nothing makes a tensor as large as the mask that indexes it, though it all but always is.
  const Bool* fitted(Tensor mask, const Shape& space, bool broadcasts, bool clips) {
    if (broadcasts && mask.shape != space) {
      const std::optional<Shape> both = broadcast(mask.shape, space);
      require(both.has_value(), "cannot broadcast a mask of ", mask.shape, " with ", space);
      const Shape* source = &mask.shape;
      void* flags = context_.scratch(both->count());
      device_.copy(context_, mask.type, mask.data, broadcast_layout(*both, {&source, 1}), flags);
      mask = {flags, mask.type, *both};
    }
    if (mask.shape == space) return static_cast<const Bool*>(mask.data);
    std::vector<Bool> flags(mask.shape.count());
    if (!flags.empty()) device_.transfer(context_, mask.data, flags.data(), std::ssize(flags));
    flags = moved_flags(flags, mask.shape, space, clips);
    Bool* moved = context_.scratch_array<Bool>(std::ssize(flags));
    if (!flags.empty()) device_.transfer(context_, flags.data(), moved, std::ssize(flags));
    return moved;
  }

  void compact(int id) {
    const Tensor& source = operand(id, 0);
    const int axis = program_[id].index_axis();
    const int end = axis + operand(id, 1).shape.rank();
    std::optional<int64_t> bound;
    const int64_t length = operand(id, 1).shape.count();
    if (has(id, "optional") && !waits_) waits_ = runner_.should_wait(context_, length);
    if (has(id, "pad") && !waits_.value_or(false)) bound = length;
    const TruePositions& kept = select(id, axes_between(source.shape, axis, end), bound);
    CompactJob job{DType::i64, 1, 1};
    Shape shape{kept.count};
    if (!has(id, "number")) {
      job = {source.type, axes_between(source.shape, 0, axis).count(), source.shape.count(end),
             source.data};
      shape = with_axes(source.shape, axis, end, shape);
    }
    job.output = place(id, job.type, shape).data;
    job.marks_padding = has(id, "pad");
    if (shape.count() > 0) mover().compact(context_, kept, job);
  }

  void compute(int id) {
    std::vector<Tensor> inputs;
    for (int source : runner_.parts_.at(id).sources) inputs.push_back(tensors_[source]);
    runner_.runner_for(id).run(context_, inputs, [&](size_t, const Shape& shape) {
      return place(id, runner_.stored_[id], shape);
    });
  }

  void masked_scatter(int id) {
    if (runner_.parts_.contains(program_[id].operands[1])) compute(program_[id].operands[1]);
    const Tensor& start = operand(id, 0);
    const Tensor& source = operand(id, 1);
    const int rank = operand(id, 2).shape.rank();
    const Shape space = axes_between(start.shape, 0, rank);
    const int64_t width = start.shape.count(rank);
    const Tensor& result = place(id, start.type, start.shape);
    if (width == 0) return;
    // It needs no count, but can share the selection of the compacts that its source comes from.
    std::optional<int64_t> bound;
    if (runner_.parts_.empty()) bound = space.count();
    const TruePositions& kept = select(id, space, bound);
    if (kept.length == 0) return;
    mover().masked_scatter(context_, kept,
                           {start.type, width, source.shape.count() / width, start.data,
                            source.data, result.data, runner_.policy_});
  }

  void read_windows(int id) {
    const Tensor& table = operand(id, 0);
    const Tensor& starts = operand(id, 1);
    const int axis = program_[id].index_axis();
    WindowJob job{.type = table.type, .table = table.data, .policy = runner_.policy_};
    job.outer = axes_between(table.shape, 0, axis).count();
    job.length = axes_between(table.shape, axis, axis + 1)[0];
    job.inner = table.shape.count(axis + 1);
    job.count = starts.shape.count();
    job.width = program_[id].numbers[0];
    job.starts = {starts.data, starts.type == DType::i64};
    if (has(id, "clamp")) job.bounds = Bounds::clamp;
    if (has(id, "wrap")) job.bounds = Bounds::wrap;
    Shape windows = starts.shape;
    windows.push_back(job.width);
    const Tensor& result = place(id, table.type, with_axes(table.shape, axis, axis + 1, windows));
    job.output = result.data;
    if (result.shape.count() > 0) mover().read_windows(context_, job);
  }

  void take(int id) {
    const Tensor& table = operand(id, 0);
    const Tensor& index = operand(id, 1);
    const int axis = program_[id].index_axis();
    const std::optional<Shape> space = broadcast(index.shape, operand(id, 2).shape);
    require(space.has_value(), "cannot expand ", index.shape, " to ", operand(id, 2).shape);
    const int64_t count = space->count();
    require_index_fits(*space, table.shape, axis);
    void* output = place(id, table.type, *space).data;
    if (count == 0) return;
    const Layout layout{*space, {broadcast_strides(index.shape, space->rank())}};
    const IndexArray entries{index.data, index.type == DType::i64};
    const Destinations sources = destinations_along(table.shape, entries, layout, axis);
    mover().take(context_, {table.type, sources, table.data, output, runner_.policy_});
  }

  void update_slice(int id) {
    const Tensor& start = operand(id, 0);
    const Tensor& updates = operand(id, 1);
    const Tensor& corner = operand(id, 2);
    const int64_t count = corner.shape.count();
    require(count > 0 && count <= kMaxScatterRank, "a corner has ", count, " coordinates");
    UpdateJob job{.type = start.type, .rank = int(count), .policy = runner_.policy_};
    const Shape block = axes_between(updates.shape, 0, job.rank);
    std::ranges::copy(block, job.block);
    std::ranges::copy(axes_between(start.shape, 0, job.rank), job.sizes);
    require(with_axes(start.shape, 0, job.rank, block) == updates.shape, "updates of the shape ",
            updates.shape, " do not fit ", start.shape);
    for (const std::string& flag : program_[id].flags)
      job.reduction = Reduction(std::ranges::find(kReductionNames, flag) - kReductionNames);
    job.inner = start.shape.count(job.rank);
    job.corner = static_cast<const int64_t*>(corner.data);
    job.updates = updates.data;
    job.output = place(id, start.type, start.shape).data;
    if (job.output != start.data)
      device_.copy(context_, start.type, start.data, {{start.shape.count()}, {{1}}}, job.output);
    if (updates.shape.count() > 0) mover().update_slice(context_, job);
  }

  const Mover& mover() const { return device_.mover(); }

  const MoveRunner& runner_;
  const ir::Program& program_ = runner_.program_;
  Device& device_ = runner_.device_;
  Context& context_;
  const Allocate& allocate_;
  std::vector<Tensor> tensors_;  // by instruction
  std::optional<bool> waits_;    // for the count, although the compacts could be padded
  std::map<std::tuple<int, Shape, std::optional<int64_t>, bool, bool>, TruePositions> selections_;
};

MoveRunner::MoveRunner(ir::Program program, const passes::Storage& storage, Device& device,
                       IndexPolicy policy)
    : program_(std::move(program)), stored_(program_.size()), device_(device), policy_(policy) {
  auto input = storage.inputs.begin();
  for (int id : program_.inputs()) stored_[id] = *input++;
  for (int id = 0; id < program_.size(); ++id) {
    const ir::Instruction& move = program_[id];
    if (!move.is_move()) continue;
    stored_[id] = move.flags.contains("number") ? DType::i64 : stored_[move.operands[0]];
    const bool has_source = move.kind == ir::Kind::masked_scatter;
    for (size_t k = 0; k < move.operands.size(); ++k) {
      const int operand = move.operands[k];
      if (program_[operand].is_input()) continue;
      require(has_source && k == 1, "operand ", k + 1, " of ", move.name(), " must be an input");
      if (program_[operand].is_move()) continue;
      require(parts_.empty(), "a program of moves computes at most one source");
      require(
          std::ranges::count(program_.instructions, ir::Kind::sizes, &ir::Instruction::kind) == 0,
          "a program of moves that computes a source takes no sizes");
      stored_[operand] = stored_[id];
      parts_.emplace(operand, passes::part_between_moves(program_, operand));
    }
    const bool has_updates = has_source || move.kind == ir::Kind::update_slice;
    require(!has_updates || stored_[move.operands[1]] == stored_[id],
            "updates must be stored like their start");
  }
  for (size_t k = 0; k < program_.outputs.size(); ++k) {
    const int id = program_.outputs[k];
    require(program_[id].is_move() && std::ranges::count(program_.outputs, id) == 1,
            "each output of a program of moves must be a move of its own");
    require(storage.outputs[k] == stored_[id], "a move's result must be stored like its operand");
  }
  select_ = passes::predicated(program_);
  if (select_)
    select_runner_.emplace(select_->program, storage_of(*select_, program_.outputs[0]), device,
                           policy);
}

passes::Storage MoveRunner::storage_of(const passes::Part& part, int result) const {
  passes::Storage storage{.outputs = {stored_[result]}};
  for (int id : part.sources) storage.inputs.push_back(stored_[id]);
  return storage;
}

// A long mask may be sparse, and its padding then costs many times a wait. But ORT may capture the
// run after this one, and cannot allocate then. So a mask longer than any before is padded.
bool MoveRunner::should_wait(Context& context, int64_t length) const {
  constexpr int64_t kLongMask = 1 << 19;
  if (length < kLongMask || !policy_.check) return false;
  if (device_.mover().is_capturing(context)) is_captured_ = true;
  if (length <= longest_padded_) return !is_captured_;
  longest_padded_ = length;
  return false;
}

const ProgramRunner& MoveRunner::runner_for(int id) const {
  const passes::Part& part = parts_.at(id);
  const std::lock_guard lock(mutex_);
  return part_runners_.try_emplace(id, part.program, storage_of(part, id), device_, policy_)
      .first->second;
}

void MoveRunner::run(Context& context, std::span<const Tensor> inputs,
                     const Allocate& allocate) const {
  Run run(*this, context, inputs, allocate);
  if (const auto aligned = select_ ? run.inputs_for(*select_) : std::nullopt)
    return select_runner_->run(context, *aligned, allocate);
  run.move_all();
}

}  // namespace ortweld
