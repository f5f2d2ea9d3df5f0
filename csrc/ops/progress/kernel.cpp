// Each sample's scalar bookkeeping for one iteration: `track_progress_` for every method, and
// `schedule_apgd_` for APGD's step size. thundernna_ext/core/state.py describes the tensors.
#include "common/rows.h"

namespace thundernna {
namespace {

constexpr int64_t kSamplesPerRow = 1024;

template <typename Kernel>
struct SampleRows {
  Kernel kernel;
  int64_t count;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const int64_t begin = row * kSamplesPerRow, end = begin + kSamplesPerRow;
    group.for_each(begin, end < count ? end : count, [this](int64_t i) { kernel(i); });
  }
};

// Calls kernel(sample) for each sample.
template <typename Kernel>
void launch_samples(const Tensor& like, int64_t count, const Kernel& kernel) {
  launch_rows(like, (count + kSamplesPerRow - 1) / kSamplesPerRow,
              4 * std::min(count, kSamplesPerRow), SampleRows<Kernel>{kernel, count});
}

struct ProgressKernel {
  const double *losses, *margins;
  const bool* is_feasible;  // Null if every point is. Others cannot be best points or candidates.
  int64_t* iteration;
  bool *is_active, *is_candidate, *is_improved, *is_moving, *has_nonfinite_output, *has_signal;
  double *best_rank, *best_margin, *best_loss, *initial_margin;
  int64_t steps, evaluation_count;
  bool early_stop, ranks_by_loss;

  KERNEL_INLINE void operator()(int64_t i) const {
    is_improved[i] = is_moving[i] = false;
    if (!is_active[i]) return;
    const int64_t step = iteration[i]++;
    if (step == 0) {
      best_rank[i] = best_margin[i] = best_loss[i] = -INFINITY;
      initial_margin[i] = margins[i];
    }
    const bool is_valid = margins[i] == margins[i], is_ranked = !is_feasible || is_feasible[i];
    has_nonfinite_output[i] |= !is_valid;
    if (has_signal) has_signal[i] |= is_valid && margins[i] != initial_margin[i];
    const double loss = is_ranked ? losses[i] : -INFINITY;
    const double margin = is_ranked ? margins[i] : -INFINITY;
    // asinh keeps any finite loss within 711 of zero, so a success outranks every failure.
    const double rank = ranks_by_loss ? asinh(loss) + 2000 * (margin > 0) : margin;
    is_candidate[i] = early_stop && margin >= 0;
    const bool is_best = is_valid && (is_candidate[i] || rank >= best_rank[i]);
    if (is_best) best_rank[i] = rank, best_margin[i] = margin;
    if (loss > best_loss[i]) best_loss[i] = loss;
    is_improved[i] = is_ranked && (is_best || step == 0);
    is_moving[i] = step < steps;
    is_active[i] = !is_candidate[i] && step + 1 < evaluation_count;
  }
};

void track_progress(const Tensor& loss, const Tensor& margin, const OptionalTensor& is_feasible,
                    const Tensor& iteration, const Tensor& is_active, const Tensor& is_candidate,
                    const Tensor& is_improved, const Tensor& is_moving,
                    const Tensor& has_nonfinite_output, const OptionalTensor& has_signal,
                    const Tensor& best_rank, const Tensor& best_margin, const Tensor& best_loss,
                    const Tensor& initial_margin, int64_t steps, int64_t evaluation_count,
                    bool early_stop, bool ranks_by_loss) {
  const int64_t count = loss.numel();
#define GET(T, name) get_data<T>(name, count, loss, #name)
  launch_samples(
      loss, count,
      ProgressKernel{GET(double, loss), GET(double, margin), GET(bool, is_feasible),
                     GET(int64_t, iteration), GET(bool, is_active), GET(bool, is_candidate),
                     GET(bool, is_improved), GET(bool, is_moving), GET(bool, has_nonfinite_output),
                     GET(bool, has_signal), GET(double, best_rank), GET(double, best_margin),
                     GET(double, best_loss), GET(double, initial_margin), steps, evaluation_count,
                     early_stop, ranks_by_loss});
}

// Croce and Hein (2020). `windows[step]` is the number of steps since the last checkpoint if
// `step` is a checkpoint, else 0.
struct ApgdKernel {
  const double* loss;
  const int64_t *iteration, *windows;
  const bool* is_moving;
  double *step_size, *last_loss, *peak_loss, *checkpoint_loss, *increase_count;
  bool *was_halved, *is_peak, *should_restore;
  int64_t steps;
  double rho;

  KERNEL_INLINE void operator()(int64_t i) const {
    const int64_t step = iteration[i] - 1;
    is_peak[i] = should_restore[i] = false;
    if (!is_moving[i] || step < 0 || step >= steps) return;
    if (step == 0) {
      last_loss[i] = checkpoint_loss[i] = loss[i];
      increase_count[i] = 0, was_halved[i] = true;
    }
    increase_count[i] += loss[i] > last_loss[i];
    last_loss[i] = loss[i];
    is_peak[i] = step == 0 || loss[i] > peak_loss[i];
    if (is_peak[i]) peak_loss[i] = loss[i];
    if (windows[step] == 0) return;
    const bool has_stalled = !was_halved[i] && peak_loss[i] <= checkpoint_loss[i];
    should_restore[i] = was_halved[i] = increase_count[i] <= rho * windows[step] || has_stalled;
    if (was_halved[i]) step_size[i] /= 2;
    checkpoint_loss[i] = peak_loss[i], increase_count[i] = 0;
  }
};

void schedule_apgd(const Tensor& loss, const Tensor& iteration, const Tensor& windows,
                   const Tensor& is_moving, const Tensor& step_size, const Tensor& last_loss,
                   const Tensor& peak_loss, const Tensor& checkpoint_loss,
                   const Tensor& increase_count, const Tensor& was_halved, const Tensor& is_peak,
                   const Tensor& should_restore, double rho) {
  const int64_t count = loss.numel(), steps = windows.numel();
  launch_samples(
      loss, count,
      ApgdKernel{GET(double, loss), GET(int64_t, iteration),
                 get_data<int64_t>(windows, steps, loss, "windows"), GET(bool, is_moving),
                 GET(double, step_size), GET(double, last_loss), GET(double, peak_loss),
                 GET(double, checkpoint_loss), GET(double, increase_count), GET(bool, was_halved),
                 GET(bool, is_peak), GET(bool, should_restore), steps, rho});
#undef GET
}

}  // namespace

REGISTER_OPERATORS(
    {"track_progress_(Tensor loss, Tensor margin, Tensor? is_feasible, Tensor(a!) iteration, "
     "Tensor(b!) is_active, "
     "Tensor(c!) is_candidate, Tensor(d!) is_improved, Tensor(e!) is_moving, "
     "Tensor(f!) has_nonfinite_output, Tensor(g!)? has_signal, Tensor(h!) best_rank, "
     "Tensor(i!) best_margin, Tensor(j!) best_loss, Tensor(k!) initial_margin, int steps, "
     "int evaluation_count, bool early_stop, bool ranks_by_loss) -> ()",
     TORCH_BOX(&track_progress)},
    {"schedule_apgd_(Tensor loss, Tensor iteration, Tensor windows, Tensor is_moving, "
     "Tensor(a!) step_size, Tensor(b!) last_loss, Tensor(c!) peak_loss, "
     "Tensor(d!) checkpoint_loss, Tensor(e!) increase_count, Tensor(f!) was_halved, "
     "Tensor(g!) is_peak, Tensor(h!) should_restore, float rho) -> ()",
     TORCH_BOX(&schedule_apgd)})

}  // namespace thundernna
