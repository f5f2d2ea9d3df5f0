// `random_uniform`: float32 numbers in [-1, 1], each a hash of its row's key and its column. So
// they depend neither on the batch nor on the device.
#include "common/random.h"
#include "common/rows.h"

namespace thundernna {
namespace {

constexpr int64_t kNumbersPerRow = 4096;

struct UniformKernel {
  const int64_t* keys;
  float* numbers;
  int64_t size, segment_count;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const int64_t sample = row / segment_count, begin = row % segment_count * kNumbersPerRow;
    const UniformStream stream(keys[sample]);
    float* destination = numbers + sample * size;
    group.for_each(begin, begin + kNumbersPerRow < size ? begin + kNumbersPerRow : size,
                   [=](int64_t i) { destination[i] = stream.draw(i); });
  }
};

Tensor random_uniform(const Tensor& keys, int64_t size) {
  const int64_t count = keys.numel(), sizes[] = {count, size}, strides[] = {size, 1};
  const Tensor numbers = allocate(keys, 2, sizes, strides, aoti_torch_dtype_float32());
  const int64_t segment_count = (size + kNumbersPerRow - 1) / kNumbersPerRow;
  launch_rows(keys, count * segment_count, std::min(size, kNumbersPerRow),
              UniformKernel{get_data<int64_t>(keys, count, keys, "keys"),
                            static_cast<float*>(numbers.data_ptr()), size, segment_count});
  return numbers;
}

}  // namespace

REGISTER_OPERATORS({"random_uniform(Tensor keys, int size) -> Tensor", TORCH_BOX(&random_uniform)})

}  // namespace thundernna
