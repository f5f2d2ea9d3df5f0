// The host side of `activate`.
#pragma once

#include <utility>

#include "common/tensors.h"
#include "element.h"

namespace thundernna {

// Each device's library defines this.
template <typename T, Activation kKind, bool kIsBackward>
void launch_activation(const ActivationArguments& arguments, const Tensor& like);

// The tensors are contiguous [..., C]. With `grad`, `out` becomes the input gradient.
inline void apply_activation(const Tensor& x, const OptionalTensor& affine, int64_t kind,
                             const OptionalTensor& grad, const Tensor& out) {
  const int64_t element_count = x.numel(), channel_count = affine ? affine->numel() / 2 : 16;
  STD_TORCH_CHECK(kind >= 0 && kind < int(Activation::kCount), "unknown activation ", kind);
  STD_TORCH_CHECK(
      channel_count > 0 && channel_count % 16 == 0 && element_count % channel_count == 0,
      "activate needs a multiple of 16 channels, got ", element_count, " elements of ",
      channel_count, " channels");
  auto check_alignment = [](const auto* data) {
    STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(data) % 16 == 0, "tensors must be 16-byte aligned");
    return data;
  };
  prefer_huge_pages(out);
  auto run = [&]<typename T, int... kKinds>(T, std::integer_sequence<int, kKinds...>) {
    using Launch = void (*)(const ActivationArguments&, const Tensor&);
    const Launch launches[2][sizeof...(kKinds)] = {
        {launch_activation<T, Activation(kKinds), false>...},
        {launch_activation<T, Activation(kKinds), true>...}};
    T* result = get_data<T>(out, element_count, x, "out");
    check_alignment(result);
    launches[grad.has_value()][kind](
        {check_alignment(get_data<T>(x, element_count, x, "x")),
         check_alignment(get_data<T>(grad, element_count, x, "grad")),
         check_alignment(get_data<float>(affine, 2 * channel_count, x, "affine")), result,
         element_count, channel_count},
        x);
  };
  constexpr auto kAllKinds = std::make_integer_sequence<int, int(Activation::kCount)>();
  if (x.scalar_type() == ScalarType::Half) return run(Half{}, kAllKinds);
  if (x.scalar_type() == ScalarType::BFloat16) return run(BFloat16{}, kAllKinds);
  run(float{}, kAllKinds);
}

REGISTER_OPERATORS(
    {"activate(Tensor x, Tensor? affine, int kind, Tensor? grad, Tensor(a!) out) -> ()",
     TORCH_BOX(&apply_activation)})

}  // namespace thundernna
