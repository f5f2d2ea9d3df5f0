// Iterates over part of a row in SIMD registers. Dense operands are read in place; strided, masked
// or differently typed ones, and a row's last few elements, go through tiles that stay in L1.
#pragma once

#include "common/cpu_lanes.h"
#include "plan.h"

namespace thundernna {

constexpr int64_t kTile = 1024;

// Calls visit(position in the tile, offset in the operand) for `count` elements from `first`.
template <typename Visit>
void visit_offsets(const Plan& plan, const Operand& operand, int64_t sample, int64_t first,
                   int64_t count, const Visit& visit) {
  int64_t digits[kMaxDims], element_offset = plan.offset(operand, sample, first);
  for (int dim = 0; dim < plan.dims; ++dim) {
    digits[dim] = first % plan.sizes[dim];
    first /= plan.sizes[dim];
  }
  const int64_t stride = operand.strides[0];
  for (int64_t done = 0; done < count;) {
    const int64_t run = std::min(count - done, plan.sizes[0] - digits[0]);
    for (int64_t i = 0; i < run; ++i) visit(done + i, element_offset + i * stride);
    done += run;
    element_offset -= digits[0] * stride;
    digits[0] = 0;
    for (int dim = 1; dim < plan.dims; ++dim) {
      element_offset += operand.strides[dim];
      if (++digits[dim] < plan.sizes[dim]) break;
      element_offset -= operand.strides[dim] * plan.sizes[dim];
      digits[dim] = 0;
    }
  }
}

template <typename T>
struct RowIterator {
  using L = Lanes<T>;
  using V = typename L::Value;
  const Plan& plan;
  int64_t sample;

  // Calls body(x, grad, origin) on each register, and stores what it returns, if anything.
  template <typename Body>
  void operator()(int64_t first, int64_t last, const Body& body) const {
    const bool own_grad = plan.grad.dtype == Format<T>::kDtype && !plan.mask.data;
    const bool in_place =
        own_grad && plan.x.dense && plan.grad.dense && plan.origin.dense && plan.out.dense;
    while (first < last) {
      int64_t count = in_place ? last - first : std::min(kTile, last - first);
      if (count > L::kWidth) count -= count % L::kWidth;
      own_grad ? process_span<T>(first, count, body) : process_span<Real<T>>(first, count, body);
      first += count;
    }
  }

 private:
  template <typename E>
  E* get_direct_pointer(const Operand& operand, int64_t first, int64_t count) const {
    if (!operand.dense || operand.dtype != Format<E>::kDtype || count < L::kWidth) return nullptr;
    return static_cast<E*>(operand.data) + plan.offset(operand, sample, first);
  }

  template <typename E>
  const E* load_input(const Operand& operand, int64_t first, int64_t count, E* tile,
                      bool masked = false) const {
    if (const E* data = get_direct_pointer<E>(operand, first, count); data && !masked) return data;
    std::fill_n(tile, L::kWidth, E(0));
    dispatch(operand.dtype, [&]<typename Stored>(Stored) {
      const Stored* data = static_cast<const Stored*>(operand.data);
      visit_offsets(plan, operand, sample, first, count,
                    [=](int64_t i, int64_t element_offset) { tile[i] = E(data[element_offset]); });
    });
    if (masked) {
      const uint8_t* mask = static_cast<const uint8_t*>(plan.mask.data);
      visit_offsets(plan, plan.mask, sample, first, count, [=](int64_t i, int64_t element_offset) {
        tile[i] = mask[element_offset] ? tile[i] : E(0);
      });
    }
    return tile;
  }

  template <typename G, typename Body>
  void process_span(int64_t first, int64_t count, const Body& body) const {
    constexpr bool kStores = !std::is_void_v<decltype(body(V{}, V{}, V{}))>;
    alignas(64) T x_tile[kTile], origin_tile[kTile], out_tile[kTile];
    alignas(64) G grad_tile[kTile];
    const T* xs = load_input(plan.x, first, count, x_tile);
    const T* origins = load_input(plan.origin, first, count, origin_tile);
    const G* grads = load_input(plan.grad, first, count, grad_tile, plan.mask.data != nullptr);
    T* const target = get_direct_pointer<T>(plan.out, first, count);
    T* const outs = target ? target : out_tile;
    const Body local = body;  // A copy that the stores cannot alias stays in registers.
    for (int64_t i = 0; i < count; i += L::kWidth) {
      V x, grad, origin;
      L::load(xs + i, &x), Lanes<G>::load(grads + i, &grad), L::load(origins + i, &origin);
      if constexpr (kStores) {
        const V result = local(x, grad, origin);
        L::store(outs + i, &result);
      } else {
        local(x, grad, origin);
      }
    }
    if (kStores && !target) {
      T* data = static_cast<T*>(plan.out.data);
      visit_offsets(plan, plan.out, sample, first, count,
                    [=](int64_t i, int64_t element_offset) { data[element_offset] = outs[i]; });
    }
  }
};

}  // namespace thundernna
