// Launches CUDA kernels on a tensor's device and on that device's current stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "common/tensors.h"

namespace thundernna {

constexpr int kThreads = 256, kWarp = 32;
constexpr int64_t kMaxRows = 65535;  // CUDA's limit on gridDim.y.

template <typename... Parameters, typename... Arguments>
void launch_grid(const Tensor& like, void (*kernel)(Parameters...), dim3 grid, int thread_count,
                 const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0) return;
  const torch::stable::accelerator::DeviceGuard guard(like.get_device_index());
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(like.get_device_index(), &stream));
  kernel<<<grid, thread_count, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  const cudaError_t error = cudaGetLastError();
  STD_TORCH_CHECK(error == cudaSuccess, "the kernel launch failed: ", cudaGetErrorString(error),
                  ". Reinstall thundernna_ext with an nvcc that this GPU and driver support");
}

// `blocks` blocks of kThreads for each row. The kernel strides over the rows by gridDim.y.
template <typename... Parameters, typename... Arguments>
void launch(const Tensor& like, void (*kernel)(Parameters...), int64_t blocks, int64_t rows,
            const Arguments&... arguments) {
  launch_grid(like, kernel, dim3(blocks, std::min(rows, kMaxRows)), kThreads, arguments...);
}

inline int64_t count_blocks(int64_t thread_count) {
  return (thread_count + kThreads - 1) / kThreads;
}

KERNEL_INLINE int64_t get_thread_index() {
  return int64_t(blockIdx.x) * kThreads + threadIdx.x;
}

}  // namespace thundernna
