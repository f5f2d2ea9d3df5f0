// The host side of `step`: check the tensors, lay out a Plan, hand it to a device's kernels.
#pragma once

#include <numeric>
#include <vector>

#include "common/enums.h"
#include "common/tensors.h"
#include "plan.h"

namespace thundernna {

// Each device's library defines these.
void launch_linf(const Plan& plan, const Tensor& x);
void launch_l2(const Plan& plan, const Tensor& x);

inline PerSample create_per_sample(const OptionalTensor& each, double value, const Tensor& x,
                                   const char* name) {
  if (!each) return {value, nullptr, ScalarType::Double, 0};
  check_device(*each, x, name);
  STD_TORCH_CHECK(x.dim() > 0 && each->dim() == 1 && each->size(0) == x.size(0), name,
                  " needs one value per sample, got ", each->numel());
  dispatch(each->scalar_type(), [](auto) {});
  return {0, each->data_ptr(), each->scalar_type(), each->stride(0)};
}

inline const char* get_end_address(const Tensor& tensor) {
  int64_t last = 0;
  auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return static_cast<const char*>(tensor.data_ptr()) + (last + 1) * tensor.element_size();
}

// Writing over an input is safe only element for element.
inline void check_overlap(const Tensor& out, const Tensor& input, const char* name) {
  bool same = out.data_ptr() == input.data_ptr() && out.strides().equals(input.strides()) &&
              out.element_size() == input.element_size();
  STD_TORCH_CHECK(
      same || get_end_address(out) <= input.data_ptr() || get_end_address(input) <= out.data_ptr(),
      "out partly overlaps ", name, ": pass that tensor itself or a separate one");
}

// Sorts the dimensions by the output's strides and merges those that every operand runs through.
inline void build_plan(Plan& plan, const Tensor* const (&tensors)[5], bool by_sample) {
  Operand* operands[] = {&plan.out, &plan.x, &plan.grad, &plan.origin, &plan.mask};
  const char* names[] = {"out", "x", "grad", "origin", "mask"};
  const Tensor &out = *tensors[0], &x = *tensors[1];
  const int count = tensors[4] ? 5 : 4;
  const int64_t* strides[5];
  auto sizes = x.sizes();
  for (int i = 0; i < count; ++i) {
    STD_TORCH_CHECK(tensors[i]->sizes().equals(sizes), names[i], " must have the shape of x");
    check_device(*tensors[i], x, names[i]);
    if (i > 0) check_overlap(out, *tensors[i], names[i]);
    strides[i] = tensors[i]->strides().data();
    *operands[i] = {tensors[i]->data_ptr(), tensors[i]->scalar_type(), true,
                    by_sample ? strides[i][0] : 0};
  }
  std::vector<int> order;
  for (int dim = 0; dim < int(sizes.size()); ++dim) {
    STD_TORCH_CHECK(sizes[dim] == 1 || strides[0][dim] != 0,
                    "out is expanded, so its elements share memory: pass out.clone()");
    if (sizes[dim] > 1 && !(by_sample && dim == 0)) order.push_back(dim);
  }
  std::ranges::sort(order, {}, [&](int dim) { return strides[0][dim]; });
  plan.samples = by_sample ? sizes[0] : 1;
  plan.inner = 1;
  for (int dim : order) {
    int last = plan.dims - 1;
    bool merges = last >= 0;
    for (int i = 0; i < count; ++i) {
      merges = merges && strides[i][dim] == operands[i]->strides[last] * plan.sizes[last];
      operands[i]->dense &= strides[i][dim] == plan.inner;
    }
    if (merges) {
      plan.sizes[last] *= sizes[dim];
    } else {
      STD_TORCH_CHECK(plan.dims < kMaxDims, "too many strided dimensions: use .contiguous()");
      for (int i = 0; i < count; ++i) operands[i]->strides[plan.dims] = strides[i][dim];
      plan.sizes[plan.dims++] = sizes[dim];
    }
    plan.inner *= sizes[dim];
  }
  if (plan.dims == 0) plan.sizes[plan.dims++] = 1;
}

inline void step_into(const Tensor& x, const Tensor& grad, const OptionalTensor& origin,
                      const OptionalTensor& mask, const OptionalTensor& sample_eps,
                      const OptionalTensor& sample_step_size, const OptionalTensor& sample_scale,
                      double eps, double step_size, double scale, double low, double high,
                      int64_t norm, const Tensor& out) {
  if (x.numel() == 0) return;
  const bool l2 = Norm(norm) == Norm::l2;
  Plan plan{};
  plan.eps = create_per_sample(sample_eps, eps, x, "eps");
  plan.step_size = create_per_sample(sample_step_size, step_size, x, "step_size");
  plan.scale = create_per_sample(sample_scale, scale, x, "scale");
  build_plan(plan, {&out, &x, &grad, origin ? &*origin : &x, mask ? &*mask : nullptr},
             x.dim() > 0 && (l2 || sample_eps || sample_step_size || sample_scale));
  STD_TORCH_CHECK(plan.out.dtype == plan.x.dtype && plan.origin.dtype == plan.x.dtype,
                  "out and origin must have the dtype of x");
  STD_TORCH_CHECK(!mask || plan.mask.dtype == ScalarType::Bool, "mask must be boolean");
  dispatch(plan.grad.dtype, [](auto) {});
  dispatch(plan.x.dtype, [&]<typename T>(T) {
    plan.low = 0 - round_down<T>(-low);
    plan.high = 0 + round_down<T>(high);
  });
  STD_TORCH_CHECK(plan.low <= plan.high, "no ", plan.x.dtype, " lies between the bounds ", low,
                  " and ", high, ": widen them");
  l2 ? launch_l2(plan, x) : launch_linf(plan, x);
}

inline Tensor step(const Tensor& x, const Tensor& grad, const OptionalTensor& origin,
                   const OptionalTensor& mask, const OptionalTensor& sample_eps,
                   const OptionalTensor& sample_step_size, const OptionalTensor& sample_scale,
                   double eps, double step_size, double scale, double low, double high,
                   int64_t norm) {
  Tensor out = torch::stable::empty_like(x);
  prefer_huge_pages(out);
  step_into(x, grad, origin, mask, sample_eps, sample_step_size, sample_scale, eps, step_size,
            scale, low, high, norm, out);
  return out;
}

// A tensor in `sample_*` holds one value per sample and replaces the float of the same name.
#define STEP_ARGUMENTS                                                                        \
  "Tensor x, Tensor grad, Tensor? origin, Tensor? mask, Tensor? sample_eps, "                 \
  "Tensor? sample_step_size, Tensor? sample_scale, float eps, float step_size, float scale, " \
  "float low, float high, int norm"

REGISTER_OPERATORS({"step(" STEP_ARGUMENTS ") -> Tensor", TORCH_BOX(&step)},
                   {"step_into(" STEP_ARGUMENTS ", Tensor(a!) out) -> ()", TORCH_BOX(&step_into)})

}  // namespace thundernna
