#include "runtime/scatter_loop.h"

#include "runtime/scatter_inputs.h"

namespace ortweld {
namespace {

// Whether a broadcast to `row` only repeats each element in place, as for a weight on each head.
bool is_per_head(Shape shape, Shape row) {
  if (shape.count() == row.count()) return true;
  while (!shape.empty() && !row.empty() && shape.back() == 1) {
    shape.pop_back();
    row.pop_back();
  }
  return shape.count() == 1 || shape.count() == row.count();
}

// The load whose elements a value repeats in place.
const RowInstruction* repeated_load(const RowProgram& program, int id, DType type) {
  constexpr int64_t kLongestInspected = 1 << 26;
  while (program[id].kind == Kind::view) {
    const RowInstruction& view = program[id];
    id = view.operands[0];
    const bool is_fill = program[id].shape.count() == 1;
    if (is_fill) continue;
    if (std::max(view.shape.count(), program[id].shape.count()) > kLongestInspected) return nullptr;
    if (!repeats_each_element(view, program[id].size())) return nullptr;
  }
  const RowInstruction& load = program[id];
  return load.kind == Kind::load && load.type == type && !load.at.repeats_rows() ? &load : nullptr;
}

// The loops round each product as the node that it stands for does.
const RowInstruction* rounded_product(const RowProgram& program, int id, DType type) {
  if (is_narrow(type)) {
    if (program[id].kind != Kind::cast || program[id].type != type) return nullptr;
    id = program[id].operands[0];
  }
  const RowInstruction& product = program[id];
  const bool multiplies = product.kind == Kind::apply && product.opcode == Opcode::mul;
  return multiplies && is_floating(type) ? &product : nullptr;
}

}  // namespace

std::optional<ScatterLoop> ScatterLoop::match(const RowProgram& program) {
  if (program.stores.size() != 1 || !program.stores[0].scatters()) return std::nullopt;
  const Store& store = program.stores[0];
  ScatterLoop loop;
  loop.scatter_ = store.scatter;
  loop.width_ = program[store.value].shape.count();
  loop.index_ = program[store.at.index].number;
  const auto take_source = [&](const RowInstruction& source) {
    loop.source_ = source;
    if (source.at.access == Access::indexed) loop.source_index_ = program[source.at.index].number;
    return loop;
  };

  if (const RowInstruction* source = repeated_load(program, store.value, store.type)) {
    const bool is_fill = source->is_shared() && source->shape.count() == 1;
    if (is_fill || source->shape.count() == loop.width_) return take_source(*source);
  }
  const RowInstruction* product = rounded_product(program, store.value, store.type);
  if (product == nullptr || store.scatter.reduction != Reduction::add) return std::nullopt;
  for (int side : {0, 1}) {
    const int factor = product->operands[1 - side];
    const RowInstruction* source = repeated_load(program, product->operands[side], store.type);
    const RowInstruction* scale = repeated_load(program, factor, store.type);
    if (source == nullptr || scale == nullptr || source->shape.count() != loop.width_) continue;
    const int64_t heads = scale->shape.count();
    const bool is_narrower = heads < loop.width_ || heads == 1;
    if (is_narrower && scale->at.access != Access::indexed &&
        is_per_head(program[factor].shape, product->shape)) {
      loop.scale_ = *scale;
      return take_source(*source);
    }
  }
  return std::nullopt;
}

void ScatterLoop::run(Context& context, Device& device, IndexPolicy policy, int64_t positions,
                      std::span<const Tensor> inputs, void* result) const {
  const RowTarget target = scatter_target(context, device, scatter_, inputs, width_, result);
  ScatterJob job{
      .type = scatter_.type,
      .reduction = scatter_.reduction,
      .rows = target.rows,
      .width = width_,
      .output = result,
      .data = target.start,
      .data_is_scalar = target.start_is_scalar,
      .destinations = row_destinations(row_index(inputs[index_]), positions, target.rows),
      .messages = messages(context, device, inputs),
      .plan = given_plan(scatter_, inputs, positions, target.rows),
      .policy = policy,
      .reset_value = target.reset_value,
      .reset = scatter_.reset,
      .divide_by_count = scatter_.divides};
  device.scatter(context, job);
}

Messages ScatterLoop::messages(Context& context, Device& device,
                               std::span<const Tensor> inputs) const {
  const Tensor& source = inputs[source_.number];
  Messages messages{source.data, width_, source.shape.count() / source_.shape.count()};
  if (source_.is_shared()) messages.source_stride = 0;
  if (source_.shape.count() < width_) {
    void* row = context.scratch(width_ * size_of(scatter_.type));
    device.copy(context, scatter_.type, source.data, {{width_}, {{0}}}, row);
    messages.source = row;
  }
  if (source_index_) {
    const RowIndex index = row_index(inputs[*source_index_]);
    messages.index = index.entries;
    if (index.length == 1) messages.index_stride = 0;
  }
  if (scale_) {
    const int64_t heads = scale_->shape.count();
    messages.scale = inputs[scale_->number].data;
    messages.scale_stride = scale_->is_shared() ? 0 : heads;
    messages.head_width = width_ / heads;
  }
  return messages;
}

}  // namespace ortweld
