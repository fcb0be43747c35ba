// ScatterElements and ScatterND: works out from the shapes what kind of scatter this run is.
#include <algorithm>

#include "ops/scatter_kernel.h"
#include "runtime/scatter_inputs.h"

namespace ortweld {
namespace {

void require_same_type(const Tensor& data, const Tensor& updates) {
  require(data.type == updates.type, "data is ", data.type, ", but updates are ", updates.type);
}

class ScatterElements : public ScatterKernel {
 public:
  static constexpr Input kInputs[] = {{"data_shape", Input::Kind::shape},
                                      {"indices_shape", Input::Kind::shape},
                                      {.name = "data", .may_become_output = true},
                                      {"indices"},
                                      {"updates"}};

  ScatterElements(const Node& node, Device& device)
      : ScatterKernel(node, device),
        reduction_(choice<Reduction>(node, "reduction", kReductionNames)),
        axis_(node.integer("axis").value_or(0)),
        crop_(node.integer("crop").value_or(0) != 0) {}

  void run(Call& call) const override {
    const Tensor data = call.input(position_of(kInputs, "data"));
    const Tensor indices = call.input(position_of(kInputs, "indices"));
    const Tensor updates = call.input(position_of(kInputs, "updates"));
    const Shape shape = expanded(call, position_of(kInputs, "data_shape"), data.shape);
    const Shape space = expanded(call, position_of(kInputs, "indices_shape"), indices.shape);
    const int axis = int(normalize(axis_, shape.rank()));
    require(axis >= 0, "axis ", axis_, " is out of range for data of shape ", shape);
    require_same_type(data, updates);
    check_shapes(shape, space, updates.shape, axis);

    ScatterJob job = new_job(data, reduction_);
    Layout layout{space, {broadcast_strides(indices.shape, space.rank())}};
    const int rank = rank_without_rows(call, shape, indices, layout, axis);
    job.width = shape.count(rank);
    const Shape rows(shape.begin(), shape.begin() + rank);
    job.rows = rows.count();
    job.destinations = destinations_along(rows, index_array(indices), layout, axis);
    if (space.count() == 0) job.destinations.count = 0;
    job.messages.source = cropped(call, updates, space);
    job.messages.source_stride = job.width;
    bind_output(call, data, shape, job);
    device_.scatter(call, job);
  }

 private:
  void check_shapes(const Shape& shape, const Shape& space, const Shape& updates, int axis) const {
    bool matches = space.rank() == updates.rank();
    for (int d = 0; d < space.rank(); ++d) {
      matches = matches && (crop_ ? space[d] <= updates[d] : space[d] == updates[d]);
    }
    require(matches, "indices have the shape ", space, ", but updates ", updates);
    require_index_fits(space, shape, axis);
  }

  // Trailing dimensions that span the data, and along which the index is constant, move as rows.
  int rank_without_rows(Call& call, const Shape& shape, const Tensor& indices, const Layout& layout,
                        int axis) const {
    int spanning = shape.rank();
    while (spanning > axis + 1 && layout.sizes[spanning - 1] == shape[spanning - 1]) --spanning;
    int rank = shape.rank();
    while (rank > spanning && layout.strides[0][rank - 1] == 0) --rank;
    if (rank == spanning || layout.sizes.count() == 0) return rank;
    const int64_t run =
        indices.shape.count(std::max(spanning - shape.rank() + indices.shape.rank(), 0));
    const bool repeats =
        device_.repeats_along_rows(call, index_array(indices), indices.shape.count() / run, run);
    return repeats ? spanning : rank;
  }

  const void* cropped(Call& call, const Tensor& updates, const Shape& space) const {
    if (std::equal(space.begin() + 1, space.end(), updates.shape.begin() + 1)) return updates.data;
    void* corner = call.scratch(space.count() * size_of(updates.type));
    const Layout layout{space, {broadcast_strides(updates.shape, space.rank())}};
    device_.copy(call, updates.type, updates.data, layout.collapsed(), corner);
    return corner;
  }

  Reduction reduction_;
  int64_t axis_;
  bool crop_;
};

class ScatterND : public ScatterKernel {
 public:
  static constexpr Input kInputs[] = {{"data_shape", Input::Kind::shape},
                                      {.name = "data", .may_become_output = true},
                                      {"indices"},
                                      {"updates"}};

  ScatterND(const Node& node, Device& device)
      : ScatterKernel(node, device),
        reduction_(choice<Reduction>(node, "reduction", kReductionNames)) {}

  void run(Call& call) const override {
    const Tensor data = call.input(position_of(kInputs, "data"));
    const Tensor indices = call.input(position_of(kInputs, "indices"));
    const Tensor updates = call.input(position_of(kInputs, "updates"));
    const Shape shape = expanded(call, position_of(kInputs, "data_shape"), data.shape);
    require_same_type(data, updates);
    require(
        indices.shape.rank() > 0 && indices.shape.back() <= std::min(shape.rank(), kMaxScatterRank),
        "indices of shape ", indices.shape, " do not fit data of shape ", shape);
    const int components = int(indices.shape.back());
    const Shape rows(shape.begin(), shape.begin() + components);
    Shape expected(indices.shape.begin(), indices.shape.end() - 1);
    const int64_t count = expected.count();
    expected.insert(expected.size(), Shape(shape.begin() + components, shape.end()));
    require(updates.shape == expected, "updates have the shape ", updates.shape, ", not ",
            expected);

    ScatterJob job = new_job(data, reduction_);
    job.rows = rows.count();
    job.width = shape.count(components);
    job.destinations = row_destinations(indices, count, job.rows);
    job.destinations.components = components;
    job.destinations.index_strides[0] = components;
    for (int c = 0; c < components; ++c) {
      job.destinations.limits[c] = rows[c];
      job.destinations.steps[c] = rows.count(c + 1);
    }
    job.messages.source = updates.data;
    job.messages.source_stride = job.width;
    bind_output(call, data, shape, job);
    device_.scatter(call, job);
  }

 private:
  Reduction reduction_;
};

}  // namespace

const OpDefinition kScatterElements{"ScatterElements", ScatterElements::kInputs,
                                    create_kernel<ScatterElements>};
const OpDefinition kScatterND{"ScatterND", ScatterND::kInputs, create_kernel<ScatterND>};

}  // namespace ortweld
