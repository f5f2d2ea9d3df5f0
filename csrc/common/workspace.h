// Temporary arrays for row kernels that make many passes over one row.
#pragma once

#include <vector>

#include "common/rows.h"

namespace thundernna {

// `size` uninitialized elements for each row. A CPU thread reuses one buffer, which stays in cache.
template <typename R>
struct Workspace {
  R* data;
  int64_t size;

  KERNEL_INLINE R* get_row(int64_t row) const {
#ifdef __CUDACC__
    return data + row * size;
#else
    static thread_local std::vector<R> buffer;
    if (int64_t(buffer.size()) < size) buffer.resize(size);
    return buffer.data();
#endif
  }
};

// `launch_rows` for a kernel with a `workspace` member of `array_count` arrays of `row_size`.
// `like` must have the dtype of the workspace.
template <typename Kernel>
void launch_rows_with_workspace(const Tensor& like, int64_t row_count, int64_t row_size,
                                int64_t array_count, Kernel kernel) {
  if (row_count == 0) return;
  kernel.workspace.size = array_count * row_size;
#ifdef __CUDACC__
  const int64_t element_count = row_count * kernel.workspace.size, stride = 1;
  const Tensor storage = allocate(like, 1, &element_count, &stride);
  kernel.workspace.data = static_cast<decltype(kernel.workspace.data)>(storage.data_ptr());
#endif
  launch_rows(like, row_count, row_size, kernel);
}

}  // namespace thundernna
