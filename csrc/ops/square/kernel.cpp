// One query of Square Attack: accepts or reverts the last proposal, then writes the next one.
// ops/square.py documents the arguments.
#include "common/element.h"
#include "common/rows.h"
#include "ops/square/window.h"

namespace thundernna::square {
namespace {

template <typename T>
struct Arguments {
  T *x, *x_accepted;
  double* accepted_loss;
  const void* loss;
  ScalarType loss_dtype;
  const T *origin, *low, *high;
  const bool *mask, *active_mask;
  const double* eps;
  const int64_t *iteration, *random_key;
  const int32_t* window_sizes;
  int64_t window_size_count;
  Shape shape;

  KERNEL_INLINE const int32_t* get_window_size(int64_t row) const {
    return window_sizes + 2 * std::clamp<int64_t>(iteration[row], 0, window_size_count - 1);
  }

  KERNEL_INLINE uint64_t draw(int64_t row, int attempt, Stream stream) const {
    return draw_bits(random_key[row], iteration[row], attempt, stream);
  }

  KERNEL_INLINE bool is_movable(int64_t index) const { return !mask || mask[index]; }

  // origin + shift, rounded toward the origin and clamped to the bounds of `feature`.
  KERNEL_INLINE T shift_element(T center, T shift, int32_t feature) const {
    const Limits<T> limits{0, 0, 0, low[feature], high[feature]};
    return project_element<ScalarLanes<T>>(center + shift, center, T(std::fabs(shift)), limits);
  }

  // Makes x and x_accepted equal, given that they differ only at get_offset(0 .. count - 1).
  template <typename GetOffset>
  KERNEL_INLINE void accept_or_revert(Group& group, int64_t row, int32_t count,
                                      const GetOffset& get_offset) const {
    const double new_loss = loss_dtype == ScalarType::Float ? static_cast<const float*>(loss)[row]
                                                            : static_cast<const double*>(loss)[row];
    const bool is_accepted = new_loss > accepted_loss[row];
    const T* source = (is_accepted ? x : x_accepted) + row * shape.get_size();
    T* destination = (is_accepted ? x_accepted : x) + row * shape.get_size();
    group.for_each(0, count, [=](int64_t i) {
      const auto offset = get_offset(i);
      destination[offset] = source[offset];
    });
    group.synchronize();
    if (is_accepted && group.is_leader()) accepted_loss[row] = new_loss;
  }
};

// Reads and writes only the previous window and the new one.
template <typename T>
struct LinfKernel : Arguments<T> {
  Window* windows;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    if (!this->active_mask[row]) return;
    const Shape shape = this->shape;
    const int64_t base = row * shape.get_size();
    Window window = windows[row];
    const bool is_valid = window.top >= 0 && window.left >= 0 && window.height >= 0 &&
                          window.width >= 0 && window.height <= shape.height - window.top &&
                          window.width <= shape.width - window.left;
    this->accept_or_revert(group, row, is_valid ? shape.channels * window.get_area() : 0,
                           [=](int64_t i) { return shape.get_offset(window, i); });

    T eps = T(this->eps[row]);
    if (eps > this->eps[row]) eps = ScalarLanes<T>::from_bits(ScalarLanes<T>::to_bits(eps) - 1);
    int change_count = 0;
    for (int attempt = 0; attempt < kMaxAttempts && change_count == 0; ++attempt) {
      window = shape.draw_window(this->get_window_size(row), this->draw(row, attempt, kWindow));
      const uint64_t signs = this->draw(row, attempt, kSigns);
      change_count = group.sum<int>(0, shape.channels * window.get_area(), [&](int64_t i) {
        const int32_t feature = shape.get_offset(window, i);
        if (!this->is_movable(base + feature)) return false;
        const T shift = signs >> (int32_t(i) / window.get_area()) & 1 ? eps : -eps;
        const T value = this->shift_element(this->origin[base + feature], shift, feature);
        const bool is_changed = value != this->x[base + feature];
        if (is_changed) this->x[base + feature] = value;
        return is_changed;
      });
    }
    if (group.is_leader()) windows[row] = window;
  }
};

// Moves the mass (the sum of |x - origin|^kPower) of a donor window, and the unused budget, into
// another window. Other elements keep their values, so the total needs no rescaling.
template <typename T, int kPower>
struct LpKernel : Arguments<T> {
  const double* ring_sums;

  static KERNEL_INLINE double to_mass(double value) {
    return kPower == 2 ? value * value : std::fabs(value);
  }
  static KERNEL_INLINE double to_norm(double mass) { return kPower == 2 ? std::sqrt(mass) : mass; }
  static KERNEL_INLINE double invert_norm(double mass) { return mass > 0 ? 1 / to_norm(mass) : 0; }

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    if (!this->active_mask[row]) return;
    const Shape shape = this->shape;
    const int64_t base = row * shape.get_size();
    this->accept_or_revert(group, row, shape.get_size(), [](int64_t i) { return i; });

    const int32_t* size = this->get_window_size(row);
    Window window = shape.draw_window(size, this->draw(row, 0, kWindow));
    const int32_t area = window.get_area();
    for (int attempt = 1; this->mask && attempt < kMaxAttempts; ++attempt) {
      const auto is_movable = [&](int64_t i) {
        return this->mask[base + shape.get_offset(window, i)];
      };
      if (group.sum<int>(0, shape.channels * area, is_movable) > 0) break;
      window = shape.draw_window(size, this->draw(row, attempt, kWindow));
    }
    const Window donor = shape.draw_window(size, this->draw(row, 0, kDonorWindow));
    const uint64_t signs = this->draw(row, 0, kSigns);
    const bool is_transposed = window.height == 1 || (window.width > 1 && signs >> 63);
    const Bump bump{ring_sums, window, is_transposed};

    // x_accepted equals x here and is not written again, so threads may read it in any order.
    const T *accepted = this->x_accepted + base, *origin = this->origin + base;
    const auto get_delta = [=](int64_t i) { return double(accepted[i]) - double(origin[i]); };
    const double total_mass =
        group.sum<double>(0, shape.get_size(), [=](int64_t i) { return to_mass(get_delta(i)); });

    // Each half of the bump gets half of a unit mass.
    double half_scales[2];
    for (int half = 0; half < 2; ++half) {
      half_scales[half] = invert_norm(2 * group.sum<double>(0, area, [&](int64_t i) {
        const double value = bump.get_value(i);
        return (value < 0) == bool(half) ? to_mass(value) : 0.0;
      }));
    }
    const double min_slack = 1e-5 * this->eps[row];
    const auto get_direction = [&](int channel, int32_t i, double old_scale) {
      const int32_t feature = shape.get_offset(window, channel * area + i);
      const double value = bump.get_value(i), scaled = value * half_scales[value < 0];
      const double sum = (signs >> channel & 1 ? scaled : -scaled) + get_delta(feature) * old_scale;
      // Mass that pushes against a bound would be lost, as half of it is on a black background.
      const T slack = (sum > 0 ? this->high : this->low)[feature] - origin[feature];
      const bool is_blocked = std::fabs(slack) <= min_slack;
      return this->is_movable(base + feature) && !is_blocked ? sum : 0.0;
    };

    double old_scales[kMaxChannels], new_scales[kMaxChannels], freed_masses[kMaxChannels];
    int receiver_count = 0;
    for (int channel = 0; channel < shape.channels; ++channel) {
      const double window_mass = group.sum<double>(0, area, [&](int64_t i) {
        return to_mass(get_delta(shape.get_offset(window, channel * area + i)));
      });
      freed_masses[channel] = window_mass + group.sum<double>(0, area, [&](int64_t i) {
        const int32_t y = int32_t(i) / donor.width, x = int32_t(i) % donor.width;
        const double delta = get_delta(shape.get_offset(donor, channel * area + i));
        return window.contains(donor.top + y, donor.left + x) ? 0.0 : to_mass(delta);
      });
      const auto normalize_direction = [&](double old_scale) {
        old_scales[channel] = old_scale;
        new_scales[channel] = invert_norm(group.sum<double>(
            0, area, [&](int64_t i) { return to_mass(get_direction(channel, i, old_scale)); }));
      };
      normalize_direction(invert_norm(window_mass));
      // Where the bump cancels the old content, only rounding errors remain: use the bump alone.
      if (new_scales[channel] == 0 || new_scales[channel] > 100) normalize_direction(0);
      receiver_count += new_scales[channel] > 0;
    }

    T* x = this->x + base;
    group.for_each(0, shape.channels * area, [&](int64_t i) {
      const int32_t feature = shape.get_offset(donor, i);
      x[feature] = origin[feature];
    });
    group.synchronize();
    // The two factors under 1 cover the rounding errors of the sums and of the shifts.
    const double unused_mass = std::max(to_mass(this->eps[row]) * (1 - 1e-9) - total_mass, 0.0);
    for (int channel = 0; channel < shape.channels; ++channel) {
      const double mass = freed_masses[channel] + unused_mass / std::max(receiver_count, 1);
      // As published, L1 overshoots by the channel count; its projection then makes it sparser.
      const double gain = kPower == 2 ? 1 - 0x1p-22 : shape.channels;
      const double scale = new_scales[channel] * to_norm(mass) * gain;
      group.for_each(0, area, [&](int64_t i) {
        const int32_t feature = shape.get_offset(window, channel * area + i);
        const T shift = T(get_direction(channel, i, old_scales[channel]) * scale);
        if (!this->is_movable(base + feature)) return;
        x[feature] = kPower == 2 ? this->shift_element(origin[feature], shift, feature)
                                 : origin[feature] + shift;
      });
    }
  }
};

void step(Tensor x, Tensor x_accepted, Tensor accepted_loss, Tensor windows, Tensor loss,
          Tensor origin, Tensor eps, Tensor low, Tensor high, OptionalTensor mask,
          Tensor active_mask, Tensor iteration, Tensor random_key, Tensor window_sizes,
          Tensor ring_sums, int64_t channels, int64_t height, int64_t width, int64_t power) {
  STD_TORCH_CHECK(x.dim() >= 1, "x must have a batch dimension");
  const int64_t row_count = x.size(0), row_size = channels * height * width;
  STD_TORCH_CHECK(channels >= 1 && channels <= kMaxChannels && height >= 1 && width >= 1 &&
                      row_size <= INT32_MAX,
                  "a sample must have 1 to ", kMaxChannels, " channels and 1 to 2^31 - 1 elements",
                  ", got ", channels, "x", height, "x", width);
  STD_TORCH_CHECK(power >= 0 && power <= 2, "power must be 0 (L-infinity), 1 or 2, got ", power);
  const int64_t count = row_count * row_size, size_count = window_sizes.numel() / 2;
  STD_TORCH_CHECK(size_count > 0, "window_sizes must have at least one row");

  const auto launch = [&]<typename T>(T) {
    const bool is_float_loss = loss.scalar_type() == ScalarType::Float;
    const Arguments<T> arguments{
        get_data<T>(x, count, x, "x"),
        get_data<T>(x_accepted, count, x, "x_accepted"),
        get_data<double>(accepted_loss, row_count, x, "accepted_loss"),
        is_float_loss ? static_cast<void*>(get_data<float>(loss, row_count, x, "loss"))
                      : get_data<double>(loss, row_count, x, "loss"),
        loss.scalar_type(),
        get_data<T>(origin, count, x, "origin"),
        get_data<T>(low, row_size, x, "low"),
        get_data<T>(high, row_size, x, "high"),
        get_data<bool>(mask, count, x, "mask"),
        get_data<bool>(active_mask, row_count, x, "active_mask"),
        get_data<double>(eps, row_count, x, "eps"),
        get_data<int64_t>(iteration, row_count, x, "iteration"),
        get_data<int64_t>(random_key, row_count, x, "random_key"),
        get_data<int32_t>(window_sizes, 2 * size_count, x, "window_sizes"),
        size_count,
        {int32_t(channels), int32_t(height), int32_t(width)}};
    if (power == 0) {
      auto* data =
          reinterpret_cast<Window*>(get_data<int32_t>(windows, 4 * row_count, x, "windows"));
      // Most windows cover under an eighth of a sample.
      return launch_rows(x, row_count, row_size / 8, LinfKernel<T>{arguments, data});
    }
    const double* sums =
        get_data<double>(ring_sums, std::max(height, width) / 2 + 2, x, "ring_sums");
    if (power == 1) return launch_rows(x, row_count, row_size, LpKernel<T, 1>{arguments, sums});
    launch_rows(x, row_count, row_size, LpKernel<T, 2>{arguments, sums});
  };
  x.scalar_type() == ScalarType::Double ? launch(double{}) : launch(float{});
}

}  // namespace

REGISTER_OPERATORS(
    {"square_step_(Tensor(a!) x, Tensor(b!) x_accepted, Tensor(c!) accepted_loss, "
     "Tensor(d!) windows, Tensor loss, Tensor origin, Tensor eps, Tensor low, Tensor high, "
     "Tensor? mask, Tensor active_mask, Tensor iteration, Tensor random_key, Tensor window_sizes, "
     "Tensor ring_sums, int channels, int height, int width, int power) -> ()",
     TORCH_BOX(&step)})

}  // namespace thundernna::square
