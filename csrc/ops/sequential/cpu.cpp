// Runs a whole chain of small layers in one call, one block of samples at a time, so that the
// activations stay in the cache.
#include "layers.h"

namespace thundernna {
namespace sequential {
namespace {

constexpr int64_t kMinTaskSize = 200'000;  // Multiply-adds that amortize waking a thread.

std::vector<int> get_indices(const Layout& layout) {
  std::vector<int> indices(layout.get_element_count());
  layout.for_each(
      [&](int element, int c, int y, int x) { indices[element] = layout.get_index(c, y, x); });
  return indices;
}

// Calls copy(offset in [sample_count, features], offset in the block), a cache line at a time.
template <typename Block, typename Copy>
void transpose(const std::vector<int>& indices, int64_t sample_count, const Copy& copy) {
  const int64_t feature_count = indices.size();
  for (int64_t first = 0; first < feature_count; first += 16) {
    const int64_t end = std::min(first + 16, feature_count);
    for (int64_t lane = 0; lane < sample_count; ++lane) {
#pragma GCC unroll 4
      for (int64_t i = first; i < end; ++i) {
        copy(lane * feature_count + i, int64_t(indices[i]) * Block::kLaneCount + lane);
      }
    }
  }
}

template <typename Block>
void clear(float* data, const Layout& layout) {
  std::fill_n(data, int64_t(layout.get_padded_size()) * Block::kLaneCount, 0.0f);
}

template <typename Block>
void clear_border(float* data, const Layout& layout) {
  if (!layout.padding_y && !layout.padding_x) return;
  int64_t begin = 0;  // The border is everything between one row's end and the next row's start.
  auto clear_until = [&](int64_t end) {
    std::fill(data + begin * Block::kLaneCount, data + end * Block::kLaneCount, 0.0f);
    begin = end + layout.width;
  };
  for (int channel = 0; channel < layout.channels; ++channel) {
    for (int y = 0; y < layout.height; ++y) clear_until(layout.get_index(channel, y, 0));
  }
  clear_until(layout.get_padded_size());
}

template <typename Block, bool kIsBackward>
void run_pass(const Plan& plan, const Tensor& x, const Tensor& out, const OptionalTensor& masks) {
  constexpr int64_t kLanes = Block::kLaneCount;
  const int64_t sample_count = x.size(0), block_count = (sample_count + kLanes - 1) / kLanes;
  const Layout &first = plan.layers.front().input, &last = plan.layers.back().output;
  float* source = get_data<float>(x, sample_count * first.get_element_count(), x, "x");
  float* target = get_data<float>(out, sample_count * last.get_element_count(), x, "out");
  const int64_t mask_stride = plan.mask_count * kTileVectors;
  auto* all_masks =
      reinterpret_cast<Mask*>(get_data<int16_t>(masks, block_count * mask_stride, x, "masks"));
  if (kIsBackward) std::swap(source, target);
  const Layout& source_layout = kIsBackward ? last : first;
  const std::vector<int> source_indices = get_indices(source_layout);
  const std::vector<int> target_indices = get_indices(kIsBackward ? first : last);
  const int64_t buffer_size = plan.max_padded_size * kLanes;
  const int64_t column_size = kLanes == 1 ? 2 * plan.max_depth * kTileWidth : 0;
  const int64_t grain = std::max<int64_t>(kMinTaskSize / (plan.multiply_add_count * kLanes), 1);
  torch::stable::parallel_for(0, block_count, grain, [&](int64_t begin, int64_t end) {
    float* columns = get_scratch<Plan>(column_size + 2 * buffer_size);
    float *current = columns + column_size, *next = current + buffer_size;
    for (int64_t block = begin; block < end; ++block) {
      const int64_t lane_count = std::min(kLanes, sample_count - block * kLanes);
      Mask* block_masks = all_masks ? all_masks + block * mask_stride : nullptr;
      if (lane_count < kLanes) clear<Block>(current, source_layout);
      const float* from = source + block * kLanes * source_indices.size();
      transpose<Block>(source_indices, lane_count,
                       [=](int64_t i, int64_t j) { current[j] = from[i]; });
      for (size_t step = 0; step < plan.layers.size(); ++step, std::swap(current, next)) {
        const Layer& layer = plan.layers[kIsBackward ? plan.layers.size() - 1 - step : step];
        if constexpr (kIsBackward) {
          clear<Block>(next, layer.input);
          run_layer_backward<Block>(layer, current, next, block_masks, columns);
        } else {
          clear_border<Block>(current, layer.input);
          run_layer_forward<Block>(layer, current, next, block_masks, columns);
        }
      }
      float* to = target + block * kLanes * target_indices.size();
      transpose<Block>(target_indices, lane_count,
                       [=](int64_t i, int64_t j) { to[i] = current[j]; });
    }
  });
}

template <bool kIsBackward>
void dispatch_pass(const Plan& plan, int64_t block_size, const Tensor& x, const Tensor& out,
                   const OptionalTensor& masks) {
  if (block_size == 1) return run_pass<Single, kIsBackward>(plan, x, out, masks);
  STD_TORCH_CHECK(block_size == kTileWidth, "block_size must be 1 or ", kTileWidth, ", got ",
                  block_size);
  run_pass<Batched, kIsBackward>(plan, x, out, masks);
}

void run_forward(const Tensor& x, std::vector<int64_t> program, std::vector<double> eps,
                 std::vector<Tensor> tensors, int64_t block_size, const OptionalTensor& masks,
                 const Tensor& out) {
  dispatch_pass<false>(Plan(x, program, eps, tensors), block_size, x, out, masks);
}

void run_backward(const Tensor& grad, std::vector<int64_t> program, std::vector<double> eps,
                  std::vector<Tensor> tensors, int64_t block_size, const Tensor& masks,
                  const Tensor& grad_input) {
  prefer_huge_pages(grad_input);
  dispatch_pass<true>(Plan(grad_input, program, eps, tensors), block_size, grad_input, grad, masks);
}

}  // namespace
}  // namespace sequential

REGISTER_OPERATORS(
    {"sequential_forward(Tensor x, int[] program, float[] eps, Tensor[] tensors, "
     "int block_size, Tensor(a!)? masks, Tensor(b!) out) -> ()",
     TORCH_BOX(&sequential::run_forward)},
    {"sequential_backward(Tensor grad, int[] program, float[] eps, Tensor[] tensors, "
     "int block_size, Tensor masks, Tensor(a!) grad_input) -> ()",
     TORCH_BOX(&sequential::run_backward)})

}  // namespace thundernna
