// One query of the search on labels: `adapt_search_` learns from an answer and draws the next
// direction, and `write_query_` turns that into an input. ops/decision.py documents the arguments
// and the constants.
#include "common/box.h"
#include "common/random.h"

namespace thundernna::decision {
namespace {

struct Decay {
  double final_value, excess, half_life;

  KERNEL_INLINE double compute(double time) const {
    return final_value + excess * half_life / (time + half_life);
  }
};

constexpr double kAmplitudeGrowth = 1.2, kSuccessRate = 0.4, kSaturation = 3, kFinalFraction = 0.06;
constexpr double kMaxStreak = 4, kMaxAmplitudeChange = 0.5, kResetStreak = 12;
constexpr double kSpreadRecovery = 1.02;
constexpr int64_t kLevelQueries = 150, kOffsetCount = 1 << 17;

// One row of `scalars`.
struct Scalars {
  double amplitude, first_amplitude, last_amplitude, best_distance, spread_factor;
  double best_amplitude, update_count, streak, gain;
};

// The mean's next value is `mean + weight * (end - mean)`, where `end` is a direction.
struct MeanUpdate {
  double weight;
  bool is_reset;  // `end` is the best direction instead of the last one.
};

KERNEL_INLINE MeanUpdate adapt_scalars(Scalars& scalars, bool is_success, double spread) {
  if (is_success) scalars.spread_factor = std::fmin(scalars.spread_factor * kSpreadRecovery, 1.0);
  if (scalars.update_count == 0) {
    const double grown = scalars.amplitude * kAmplitudeGrowth;
    if (!is_success)
      scalars.amplitude = grown <= scalars.last_amplitude ? grown : scalars.first_amplitude;
    scalars.update_count = is_success;
    return {double(is_success), false};
  }
  const double update_count = scalars.update_count++;
  scalars.streak =
      is_success ? std::fmax(scalars.streak, 0.0) + 1 : std::fmin(scalars.streak, 0.0) - 1;
  if (scalars.streak <= -kResetStreak) {
    scalars.streak = 0, scalars.amplitude = scalars.best_amplitude, scalars.spread_factor /= 2;
    return {1, true};
  }
  const double excess = std::fmax(std::fabs(scalars.streak) - (kMaxStreak - 1), 1.0);
  const double speedup = excess * excess, residual = 2 * (is_success - kSuccessRate);
  const double change =
      std::fmin(Decay{0.004, 0.05, 10}.compute(update_count) * speedup, kMaxAmplitudeChange);
  scalars.amplitude =
      std::fmin(scalars.amplitude * (1 - residual * change), scalars.last_amplitude);
  return {residual * Decay{0.012, 0.15, 100}.compute(update_count) / (spread * speedup), false};
}

template <typename T>
struct AdaptKernel {
  T *means, *directions, *best_directions;
  Scalars* all_scalars;
  bool* is_nearest;
  const bool *is_success, *is_moving;
  const double* distance;
  const int64_t *iteration, *random_key;
  const T* sequences;
  int64_t size, level_count, sequence_length, steps;
  bool is_saturated;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    T *mean = means + row * size, *direction = directions + row * size;
    T* best_direction = best_directions + row * size;
    Scalars scalars = all_scalars[row];
    const bool is_best = is_success[row] && distance[row] < scalars.best_distance;
    if (is_best) {
      scalars.best_distance = distance[row], scalars.best_amplitude = scalars.amplitude;
      group.for_each(0, size, [=](int64_t i) { best_direction[i] = direction[i]; });
    }
    if (is_moving[row]) {
      const double progress = double(iteration[row]) / (steps > 1 ? steps : 1);
      const double spread = Decay{0.3, 1.5, 0.1}.compute(progress);
      T normalizer = 1;
      if (iteration[row] > 1) {  // The first query is the origin.
        const MeanUpdate update = adapt_scalars(scalars, is_success[row], spread);
        const T* end = update.is_reset ? best_direction : direction;
        const T weight = update.weight, old_weight = 1 - update.weight;
        const T squared_norm = group.sum<T>(0, size, [=](int64_t i) {
          const T value = mean[i] = old_weight * mean[i] + weight * end[i];
          return value * value;
        });
        normalizer = squared_norm > 0 ? std::sqrt(size / double(squared_norm)) : 1;
      }
      const double final_factor = clamp((1 - progress) / kFinalFraction, 0.0, 1.0);
      const double noise_scale =
          scalars.update_count > 0 ? spread * final_factor * scalars.spread_factor : 1;
      const T *noise = draw_noise(row), scale = noise_scale;
      const T squared_norm = group.sum<T>(0, size, [=](int64_t i) {
        const T center = mean[i] *= normalizer;
        const T value = direction[i] = center + scale * noise[i];
        return value * value;
      });
      const double length = std::sqrt((1 + noise_scale * noise_scale) * size);
      const double factor = length / std::fmax(std::sqrt(double(squared_norm)), 1e-30);
      scalars.gain = scalars.amplitude * (is_saturated ? kSaturation : factor);
    }
    group.synchronize();
    if (group.is_leader()) all_scalars[row] = scalars, is_nearest[row] = is_best;
  }

  KERNEL_INLINE const T* draw_noise(int64_t row) const {
    const int64_t query = iteration[row];
    int64_t level = 0;
    while (level + 1 < level_count && query >= kLevelQueries * ((int64_t(2) << level) - 1)) ++level;
    const float uniform = UniformStream(random_key[row]).draw(query);
    return sequences + level * sequence_length + int64_t(std::fabs(uniform) * (kOffsetCount - 1));
  }
};

template <typename T>
struct QueryKernel {
  T* queries;
  double* distance;
  const T *deltas, *origins;
  const Scalars* all_scalars;
  const bool* is_moving;
  Box<T> box;
  T dither;
  bool is_saturated;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    if (!is_moving[row]) return;
    const int64_t size = box.row_size;
    T* x = queries + row * size;
    const T *delta = deltas + row * size, *origin = origins + row * size;
    const T *low = box.low, *high = box.high;
    const T gain = all_scalars[row].gain, limit = is_saturated ? 1 / kSaturation : INFINITY;
    group.for_each(0, size, [=, unit = dither / 64](int64_t i) {
      const T threshold = (T(int32_t(uint32_t(i) * 37 % 64)) - T(31.5)) * unit;
      x[i] = clamp(origin[i] + gain * clamp(delta[i], -limit, limit) + threshold, low[i], high[i]);
    });
    if (const uint8_t* mask = box.mask ? box.mask + row * size : nullptr) {
      group.for_each(0, size, [=](int64_t i) {
        const T moved = x[i], clean = origin[i];
        x[i] = mask[i] ? moved : clean;
      });
    }
    const auto get_shift = [=](int64_t i) { return std::fabs(x[i] - origin[i]); };
    const auto get_square = [=](int64_t i) { return double(get_shift(i)) * get_shift(i); };
    const double norm = is_saturated ? group.max(0, size, T(0), get_shift)
                                     : std::sqrt(group.sum<double>(0, size, get_square));
    if (group.is_leader()) distance[row] = norm;
  }
};

Scalars* get_scalars(const Tensor& scalars, int64_t count, const Tensor& like) {
  constexpr int64_t kColumnCount = sizeof(Scalars) / sizeof(double);
  return reinterpret_cast<Scalars*>(
      get_data<double>(scalars, count * kColumnCount, like, "scalars"));
}

void adapt_search(Tensor mean, Tensor direction, Tensor best_direction, Tensor scalars,
                  Tensor is_nearest, Tensor is_success, Tensor is_moving, Tensor distance,
                  Tensor iteration, Tensor random_key, Tensor sequences, int64_t steps,
                  bool is_saturated) {
  STD_TORCH_CHECK(mean.dim() == 2 && sequences.dim() == 2 && sequences.size(0) > 0 &&
                      sequences.size(1) >= kOffsetCount + mean.size(1),
                  "mean must be [N, size], and sequences [levels, at least size + ", kOffsetCount,
                  "]");
  const int64_t count = mean.size(0), size = mean.size(1);
  const auto launch = [&]<typename T>(T) {
#define GET(Type, name, element_count) get_data<Type>(name, element_count, mean, #name)
    launch_rows(
        mean, count, size,
        AdaptKernel<T>{GET(T, mean, count * size), GET(T, direction, count * size),
                       GET(T, best_direction, count * size), get_scalars(scalars, count, mean),
                       GET(bool, is_nearest, count), GET(bool, is_success, count),
                       GET(bool, is_moving, count), GET(double, distance, count),
                       GET(int64_t, iteration, count), GET(int64_t, random_key, count),
                       GET(T, sequences, sequences.numel()), size, sequences.size(0),
                       sequences.size(1), steps, is_saturated});
#undef GET
  };
  mean.scalar_type() == ScalarType::Double ? launch(double{}) : launch(float{});
}

void write_query(Tensor x, Tensor distance, Tensor delta, Tensor origin, Tensor scalars,
                 Tensor is_moving, Tensor low, Tensor high, OptionalTensor mask, double dither,
                 bool is_saturated) {
  const auto launch = [&]<typename T>(T) {
    const Box<T> box = create_box<T>(x, low, high, mask);
    const int64_t count = x.size(0), total = count * box.row_size;
    launch_rows(
        x, count, box.row_size,
        QueryKernel<T>{
            get_data<T>(x, total, x, "x"), get_data<double>(distance, count, x, "distance"),
            get_data<T>(delta, total, x, "delta"), get_data<T>(origin, total, x, "origin"),
            get_scalars(scalars, count, x), get_data<bool>(is_moving, count, x, "is_moving"), box,
            T(dither), is_saturated});
  };
  x.scalar_type() == ScalarType::Double ? launch(double{}) : launch(float{});
}

}  // namespace

REGISTER_OPERATORS(
    {"adapt_search_(Tensor(a!) mean, Tensor(b!) direction, Tensor(c!) best_direction, "
     "Tensor(d!) scalars, Tensor(e!) is_nearest, Tensor is_success, Tensor is_moving, "
     "Tensor distance, Tensor iteration, Tensor random_key, Tensor sequences, int steps, "
     "bool is_saturated) -> ()",
     TORCH_BOX(&adapt_search)},
    {"write_query_(Tensor(a!) x, Tensor(b!) distance, Tensor delta, Tensor origin, Tensor scalars, "
     "Tensor is_moving, Tensor low, Tensor high, Tensor? mask, float dither, bool is_saturated) "
     "-> ()",
     TORCH_BOX(&write_query)})

}  // namespace thundernna::decision
