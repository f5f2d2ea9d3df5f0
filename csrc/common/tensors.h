// Host-side helpers over the stable tensor API.
#pragma once

#include <sys/mman.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>

#include "common/formats.h"

namespace thundernna {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline void check_device(const Tensor& tensor, const Tensor& x, const char* name) {
  STD_TORCH_CHECK(
      tensor.get_device_index() == x.get_device_index() && tensor.is_cpu() == x.is_cpu(), name,
      " is on another device than x: move it with .to(x.device)");
}

// The data of a contiguous tensor with dtype T and `count` elements on the device of `like`.
template <typename T>
T* get_data(const Tensor& tensor, int64_t count, const Tensor& like, const char* name) {
  constexpr ScalarType kDtype = torch::headeronly::CppTypeToScalarType<T>::value;
  check_device(tensor, like, name);
  STD_TORCH_CHECK(
      tensor.scalar_type() == kDtype && tensor.numel() == count && tensor.is_contiguous(), name,
      " must be a contiguous ", kDtype, " tensor of ", count, " elements, got ", tensor.numel(),
      " of ", tensor.scalar_type());
  return static_cast<T*>(tensor.data_ptr());
}

// Null for an absent tensor.
template <typename T>
T* get_data(const OptionalTensor& tensor, int64_t count, const Tensor& like, const char* name) {
  return tensor ? get_data<T>(*tensor, count, like, name) : nullptr;
}

// An empty tensor on the device of `like`, by default with its dtype.
inline Tensor allocate(const Tensor& like, int64_t dims, const int64_t* sizes,
                       const int64_t* strides, int32_t dtype = -1) {
  int32_t device;
  if (dtype < 0) TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(dims, sizes, strides, dtype, device,
                                                  like.get_device_index(), &handle));
  return Tensor(handle);
}

// Faulting a large new tensor in by 4 KiB pages takes several times as long as the step itself.
inline void prefer_huge_pages(const Tensor& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  uintptr_t bytes = fresh.numel() * fresh.element_size();
  if (bytes < 4 * kPage || !fresh.is_cpu()) return;
  uintptr_t data = reinterpret_cast<uintptr_t>(fresh.data_ptr());
  uintptr_t first = (data + kPage - 1) & -kPage, last = (data + bytes) & -kPage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

struct Operator {
  std::string schema;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);

  std::string get_name() const { return schema.substr(0, schema.find('(')); }
};

#ifdef __CUDACC__
#define DEVICE_KEY CUDA
#define DEFINE_SCHEMAS
#else
#define DEVICE_KEY CPU
#define DEFINE_SCHEMAS                                                          \
  STABLE_TORCH_LIBRARY_FRAGMENT(thundernna, library) {                          \
    for (const Operator& entry : kOperators) library.def(entry.schema.c_str()); \
  }
#endif

#define REGISTER_IN_NAMESPACE(device, id, ...)                \
  namespace registration_##id {                               \
    static const Operator kOperators[] = {__VA_ARGS__};       \
    STABLE_TORCH_LIBRARY_IMPL(thundernna, device, library) {  \
      for (const Operator& entry : kOperators)                \
        library.impl(entry.get_name().c_str(), entry.kernel); \
    }                                                         \
    DEFINE_SCHEMAS                                            \
  }
#define EXPAND_AND_REGISTER(...) REGISTER_IN_NAMESPACE(__VA_ARGS__)

// Takes {schema, TORCH_BOX(&function)} pairs. The CPU library also defines the schemas.
#define REGISTER_OPERATORS(...) EXPAND_AND_REGISTER(DEVICE_KEY, __COUNTER__, __VA_ARGS__)

}  // namespace thundernna
