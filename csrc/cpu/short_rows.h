// metal/cross_entropy.h for a classifier's short rows, without cap or class
// weights. Row by row, the scalars would cost many times the classes. Here a
// block of rows goes through each stage together, and its scalars are one Pack.

constexpr int kLongestShortRow = 256;

INLINE bool has_short_rows(const Params& params) {
  return params.classes <= kLongestShortRow && params.inputs_squeeze == 0 &&
      !params.has_class_weights;
}

// `kVectors` per row, where that is known: loops so short are mostly overhead.
template <int kVectors = 0>
class ShortRows {
 public:
  ShortRows(const Params& params, const Buffers& buffers)
      : params_(params),
        buffers_(buffers),
        classes_(params.classes),
        scaling_{params.inputs_gain, 0},
        share_(params.label_smoothing / classes_) {}

  // At most kPackSize rows.
  void run(int64_t first, int rows) {
    const Step all{0, kPackSize, rows * classes_};
    Step step = all;
    for (; step.more(); step.next()) {
      put_pack(
          flat_ + step.start,
          step.read(buffers_.inputs, first * classes_, true, 0.0f));
    }
    put(flat_ + step.start, splat(0.0f)); // The last row's overhang.

    subtract_peaks(first, rows);
    add_exps(first, rows);
    const Step each{0, kPackSize, rows};
    each.write(buffers_.loss, first, true, losses());
    if (params_.inputs_grad) {
      scale_exps(rows, each.read(buffers_.cotangent, first, true, 0.0f));
      for (step = all; step.more(); step.next()) {
        const Pack grad = get_pack(flat_ + step.start);
        step.write(buffers_.inputs_grad, first * classes_, true, grad);
      }
    }
  }

 private:
  const Params& params_;
  const Buffers& buffers_;
  const int classes_;
  const Scaling scaling_;
  const float share_;

  // The logits, and later their gradient.
  float flat_[kPackSize * kLongestShortRow + kLanes];
  // In whole vectors: offsets from the peak, then their exps. A row's padding
  // and its label count as masked.
  float padded_[kPackSize * kLongestShortRow + kPackSize];

  // One of each per row.
  int label_[kPackSize];
  float weight_[kPackSize] = {}; // 1; 0 if ignored; NaN past the last class.
  float peak_[kPackSize] = {};
  float own_offset_[kPackSize] = {};
  float smoothed_[kPackSize] = {};
  float others_[kPackSize] = {}; // The sum of exps, without the label's.

  INLINE int vectors() const {
    return kVectors ? kVectors : (classes_ + kLanes - 1) / kLanes;
  }

  static INLINE Lanes get(const float* from) {
    return read_vector<Lanes>(from, 0);
  }

  static INLINE void put(float* to, Lanes vector) {
    write_vector(to, 0, vector);
  }

  INLINE void subtract_peaks(int64_t first, int rows) {
    const int last = (vectors() - 1) * kLanes;
    const LaneMask in_row = lane_numbers() < float(classes_ - last);
    for (int row = 0; row < rows; ++row) {
      const float* x = flat_ + row * classes_;
      float* offsets = padded_ + row * vectors() * kLanes;
      const Lanes tail = where(in_row, get(x + last), splat(-kInfinity));
      Lanes top = tail;
      for (int i = 0; i < last; i += kLanes) {
        top = max(top, get(x + i));
      }
      const float peak = peak_[row] = Team{}.max(top);

      for (int i = 0; i < last; i += kLanes) {
        put(offsets + i, get(x + i) - peak);
      }
      put(offsets + last, tail - peak);
      if (share_ > 0) {
        Lanes smoothed = where(in_row, (tail - peak) * share_, splat(0.0f));
        for (int i = 0; i < last; i += kLanes) {
          smoothed += get(offsets + i) * share_;
        }
        smoothed_[row] = Team{}.sum(smoothed);
      }

      const int64_t number = load_label(buffers_.targets, first + row);
      const bool exists = 0 <= number && number < classes_;
      const int label = label_[row] = exists ? number : 0;
      weight_[row] = exists ? 1.0f : number < 0 ? 0.0f : kNaN;
      own_offset_[row] = x[label] - peak;
      offsets[label] = -kInfinity;
    }
  }

  INLINE void add_exps(int64_t first, int rows) {
    const int size = rows * vectors() * kLanes;
    put_pack(padded_ + size, filled(0.0f));
    for (int i = 0; i < size; i += kPackSize) {
      put_pack(padded_ + i, scaling_.exp_of(get_pack(padded_ + i)));
      // The copies in and out have no arithmetic to hide their waiting behind.
      prefetch<false>(buffers_.inputs, (first + rows) * classes_ + i);
      prefetch<true>(buffers_.inputs_grad, first * classes_ + i);
    }
    for (int row = 0; row < rows; ++row) {
      Lanes sum{};
      for (int i = 0; i < vectors(); ++i) {
        sum += get(padded_ + (row * vectors() + i) * kLanes);
      }
      others_[row] = Team{}.sum(sum);
    }
  }

  // What the scalar stages share, for all rows.
  Pack own_, sum_, z_slope_;

  INLINE Pack losses() {
    const Pack own_offset = get_pack(own_offset_);
    const Pack weight = get_pack(weight_);
    own_ = scaling_.exp_of(own_offset);
    const Pack rest = get_pack(others_) + (own_ - 1.0f);
    sum_ = rest + 1.0f;
    const Pack log_sum = log_quotient(sum_, filled(1.0f), rest);
    const Pack offsets =
        own_offset * (1.0f - params_.label_smoothing) + get_pack(smoothed_);
    Pack loss = log_sum - offsets * scaling_.gain;
    z_slope_ = filled(0.0f);
    if (params_.z_loss > 0) {
      const Pack logsumexp = get_pack(peak_) * scaling_.gain + log_sum;
      loss = loss + params_.z_loss * logsumexp * logsumexp;
      z_slope_ = 2.0f * params_.z_loss * logsumexp;
    }
    return weigh(weight, loss);
  }

  INLINE void scale_exps(int rows, Pack cotangent) {
    cotangent = cotangent * get_pack(weight_) * scaling_.gain;
    const float own_mass = (1.0f - params_.label_smoothing) + share_;
    const Pack pull = z_slope_ + share_ * (classes_ - 1);
    const Pack unit = cotangent / sum_;
    float scale[kPackSize], shift[kPackSize], own_grad[kPackSize];
    put_pack(scale, unit * (pull + own_mass));
    put_pack(shift, cotangent * share_);
    put_pack(own_grad, unit * (pull * own_ - own_mass * get_pack(others_)));

    // A row's last vector runs into the next row, which is written after it.
    for (int row = 0; row < rows; ++row) {
      float* grad = flat_ + row * classes_;
      const bool ignored = weight_[row] == 0;
      for (int i = 0; i < vectors(); ++i) {
        const Lanes exps = get(padded_ + (row * vectors() + i) * kLanes);
        put(grad + i * kLanes,
            ignored ? splat(0.0f) : exps * scale[row] - shift[row]);
      }
      grad[label_[row]] = ignored ? 0.0f : own_grad[row];
    }
  }
};
