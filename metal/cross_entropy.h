// Cross-entropy of logits, whose softmax is q, and a target t:
//
//   mass = class_weights * ((1 - smoothing) * t + smoothing / classes)
//   loss = -sum(mass * log q) + z_loss * logsumexp^2
//   gradient by scores = (sum(mass) + 2 * z_loss * logsumexp) * q - mass

struct ZLoss {
  float value;
  float slope; // By logsumexp.
};

INLINE ZLoss z_loss_of(Softmax softmax, float factor) {
  if (factor == 0.0f) {
    return ZLoss{0.0f, 0.0f};
  }
  const float logsumexp = softmax.logsumexp();
  return ZLoss{factor * logsumexp * logsumexp, 2.0f * factor * logsumexp};
}

// The target is a class label.
//
// With kSlice the row is one of `slices` that make up the classes, and a label
// past its end belongs to another. It then gives the columns of `SliceResult`.
template <bool kSlice, typename Row>
INLINE void cross_entropy_of_label(thread Row& row) {
  Label label = row.label();
  const bool is_elsewhere = kSlice && label.is_past_the_end;
  const float weight = is_elsewhere ? 0.0f : label.weight;
  const Scaling scaling = row.scaling_of(kOfInputs);
  const float smoothing = row.params->label_smoothing;
  const float share =
      smoothing / float(row.params->classes * row.params->slices);
  const bool smooths = smoothing > 0.0f;
  // Without smoothing, only the label's class weight counts.
  const bool weighs_all = smooths && row.params->has_class_weights;

  auto exps = row.exps_of(kOfInputs);
  Sum other_weights;
  ArgMax best;
  for (Step step = row.sweep(label.counted); step.more(); step.next()) {
    const Pack x = exps.add(step, row.inputs(step));
    label.pick(step, x);
    if (weighs_all) {
      other_weights.add(label.put(step, row.class_weights(step), 0.0f));
    }
    if (kSlice) {
      best.add(x, x);
    }
  }
  auto softmax = row.softmax(exps, kSlice);
  const bool is_empty = kSlice && softmax.peak == -kInfinity;
  if (is_empty) { // Other slices may have finite logits. A NaN stays.
    softmax.peak = 0.0f;
    softmax.rest -= softmax.rest;
  }
  const float top = kSlice ? row.total(best).value : 0.0f;
  const float own_offset = row.total(label.picked) - softmax.peak;
  const ZLoss z_loss = z_loss_of(softmax, row.params->z_loss);
  const float own_mass = ((1.0f - smoothing) + share) * weight;
  const float others = float(row.params->classes - (is_elsewhere ? 0 : 1));
  const float other_mass =
      share * (weighs_all ? row.total(other_weights) : others);

  const int columns = kSlice ? kColumns : 1;
  const float cotangent =
      row.cotangent(kSliceLoss, columns) * scaling.steepness();
  float pull = cotangent * (other_mass + z_loss.slope);
  if (kSlice) {
    pull += row.cotangent(kSliceLogSum, columns) * scaling.steepness();
  }
  const float scale = (cotangent * own_mass + pull) / softmax.sum();
  const float own = scaling.exp_of(own_offset);
  const float own_grad = pull * own / softmax.sum() -
      cotangent * own_mass * softmax.complement(own);

  Sum smoothed;
  const bool needed = row.wants_grad() || (smooths && label.counted);
  for (Step step = row.sweep(needed); step.more(); step.next()) {
    if (!label.counted) {
      row.set_inputs_grad(step, filled(0.0f));
      continue;
    }
    const Classes q = softmax.at(step, row.inputs(step));
    Pack grad = q.exps * scale;
    if (weighs_all) {
      const Pack shares = row.class_weights(step) * share;
      smoothed.add(weigh(shares, q.offset));
      grad = grad - shares * cotangent;
    } else if (smooths) {
      smoothed.add(step.inside(q.offset) * share);
      grad = grad - share * cotangent;
    }
    if (row.wants_grad()) {
      row.set_inputs_grad(
          step, scaling.unsquash(label.put(step, grad, own_grad), q.slope));
    }
  }

  float offsets = weigh((1.0f - smoothing) * weight, own_offset);
  if (smooths) {
    offsets += row.total(smoothed);
  }
  const float mass = own_mass + other_mass;
  const float loss =
      mass * softmax.log_sum() - scaling.gain * offsets + z_loss.value;
  row.set_loss(label.counted ? loss : 0.0f, kSliceLoss, columns);
  if (kSlice) {
    const float rise = is_empty ? 0.0f : scaling.gain * (top - softmax.peak);
    row.set_loss(
        label.counted ? softmax.log_sum() - rise : 0.0f, kSliceLogSum, columns);
    row.set_loss(label.counted ? top : 0.0f, kSliceTop, columns);
    row.set_loss(label.counted ? mass : 0.0f, kSliceMass, columns);
  }
}

template <typename Row>
INLINE void cross_entropy(thread Row& row) {
  cross_entropy_of_label<false>(row);
}

template <typename Row>
INLINE void cross_entropy_slice(thread Row& row) {
  cross_entropy_of_label<true>(row);
}

struct SoftTargets {
  Pack mass;
  Pack slope; // By the target.
  Mask is_major;
};

template <typename Row>
INLINE SoftTargets soft_targets(const thread Row& row, Step step) {
  const float smoothing = row.params->label_smoothing;
  const float share = smoothing / float(row.params->classes);
  const Pack t = row.targets(step, 0.0f);
  const Pack weights = row.params->has_class_weights
      ? row.class_weights(step)
      : step.inside(filled(1.0f));
  return SoftTargets{
      weights * (t * (1.0f - smoothing) + share),
      weights * (1.0f - smoothing),
      0.5f < t};
}

// The target is a row of probabilities, which need not add up to 1.
template <typename Row>
INLINE void soft_cross_entropy(thread Row& row) {
  const Scaling scaling = row.scaling_of(kOfInputs);
  auto exps = row.exps_of(kOfInputs);
  // Apart, so that the mass beside a nearly certain class keeps its digits.
  Sum majors;
  Sum minors;
  for (Step step = row.sweep(); step.more(); step.next()) {
    exps.add(step, row.inputs(step));
    const SoftTargets t = soft_targets(row, step);
    majors.add(where(t.is_major, t.mass, 0.0f));
    minors.add(where(t.is_major, 0.0f, t.mass));
  }
  const auto softmax = row.softmax(exps);
  const float major = row.total(majors);
  const float minor = row.total(minors);
  const float log_sum = softmax.log_sum();
  const ZLoss z_loss = z_loss_of(softmax, row.params->z_loss);
  const float cotangent = row.cotangent();

  Sum offsets;
  for (Step step = row.sweep(); step.more(); step.next()) {
    const Classes q = softmax.at(step, row.inputs(step));
    const SoftTargets t = soft_targets(row, step);
    offsets.add(weigh(t.mass, q.offset));
    if (row.params->inputs_grad) {
      const Pack probs = softmax.probs(q);
      const Pack pull = (major - t.mass) + (minor + z_loss.slope);
      const Pack complement = where(
          softmax.is_confident(q), softmax.complement(1.0f), 1.0f - probs);
      const Pack grad = (pull * probs - t.mass * complement) *
          (cotangent * scaling.steepness());
      row.set_inputs_grad(step, scaling.unsquash(grad, q.slope));
    }
    if (row.params->targets_grad) {
      const Pack surprise = log_sum - q.offset * scaling.gain;
      const Pack finite = where(surprise == kInfinity, 0.0f, surprise);
      row.set_targets_grad(
          step, where(t.mass == 0.0f, finite, surprise) * t.slope * cotangent);
    }
  }
  row.set_loss(
      (major + minor) * log_sum - scaling.gain * row.total(offsets) +
      z_loss.value);
}
