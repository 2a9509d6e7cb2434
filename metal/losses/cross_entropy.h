// Cross-entropy of logits, whose softmax is q, and a class label, whose one-hot
// row is t:
//
//   mass = class_weights * ((1 - smoothing) * t + smoothing / classes)
//   loss = -sum(mass * log q) + z_loss * logsumexp^2
//   gradient by scores = (sum(mass) + 2 * z_loss * logsumexp) * q - mass

struct ZLoss {
  float value;
  float derivative; // By logsumexp.
};

INLINE ZLoss z_loss_of(Softmax softmax, float factor) {
  if (factor == 0.0f) {
    return ZLoss{0.0f, 0.0f};
  }
  const float logsumexp = softmax.logsumexp();
  return ZLoss{factor * logsumexp * logsumexp, 2.0f * factor * logsumexp};
}

// Whether every class's weight counts. Without smoothing, only the label's
// does.
template <typename Row>
INLINE bool weighs_every_class(const thread Row& row) {
  return row.params->label_smoothing > 0.0f && row.has(kClassWeights);
}

// The first pass, but for its softmax: picks up the label's capped logit, and
// adds up the weights of the other classes.
template <typename Row>
INLINE void gather_target(
    const thread Row& row,
    Cursor cursor,
    Pack capped,
    thread Label& label,
    thread Sum& other_weights) {
  label.pick(cursor, capped);
  if (weighs_every_class(row)) {
    other_weights.add(label.put(cursor, row.class_weights(cursor), 0.0f));
  }
}

struct LossAndMass {
  float loss;
  float mass; // sum(mass)
};

// Makes the second pass, which writes the gradient, and returns the loss.
// `by_logsumexp` is a cotangent for the row's logsumexp, beside the loss's.
template <typename Row>
INLINE LossAndMass finish_cross_entropy(
    thread Row& row,
    typename Row::RowSoftmax softmax,
    Label label,
    Sum other_weights,
    float by_logsumexp) {
  const Scaling scaling = row.scaling_of(kInputs);
  const float smoothing = row.params->label_smoothing;
  const bool smooths = smoothing > 0.0f;
  const bool weighs_all = weighs_every_class(row);
  // What smoothing gives to each class, before its weight.
  const float share =
      smoothing / (float(row.params->classes) * row.params->shards);

  const float label_offset = row.reduce(label.picked) - softmax.row_max;
  const float label_mass = ((1.0f - smoothing) + share) * label.weight;
  const float other_classes =
      float(row.params->classes - (label.is_past_the_end ? 0 : 1));
  const float other_mass =
      share * (weighs_all ? row.reduce(other_weights) : other_classes);
  const ZLoss z_loss = z_loss_of(softmax, row.params->z_loss);

  // The label's own gradient has q - 1 in it, which cancels in a confident row.
  // So it is worked out apart, from the softmax's complement.
  const float cotangent = row.cotangent() * scaling.grad_scale();
  const float q_factor = cotangent * (other_mass + z_loss.derivative) +
      by_logsumexp * scaling.grad_scale();
  const float exps_factor = (cotangent * label_mass + q_factor) / softmax.sum();
  const float label_exp = scaling.exp_of(label_offset);
  const float label_grad = q_factor * label_exp / softmax.sum() -
      cotangent * label_mass * softmax.complement(label_exp);

  Sum smoothed_offsets;
  const bool needed = row.wants_grad() || (smooths && label.counted);
  for (Cursor cursor = row.pass(needed); cursor.more(); cursor.next()) {
    if (!label.counted) {
      row.set_inputs_grad(cursor, filled(0.0f));
      continue;
    }
    const SoftmaxPack q = softmax.at(cursor, row.inputs(cursor));
    Pack grad = q.exps * exps_factor;
    if (weighs_all) {
      const Pack shares = row.class_weights(cursor) * share;
      smoothed_offsets.add(weigh(shares, q.offset));
      grad = grad - shares * cotangent;
    } else if (smooths) {
      smoothed_offsets.add(cursor.inside(q.offset) * share);
      grad = grad - share * cotangent;
    }
    if (row.wants_grad()) {
      grad = label.put(cursor, grad, label_grad);
      row.set_inputs_grad(cursor, scaling.softcap_vjp(grad, q.cap_derivative));
    }
  }

  // log q = scale * offset - log_sum
  float offsets = weigh((1.0f - smoothing) * label.weight, label_offset);
  if (smooths) {
    offsets += row.reduce(smoothed_offsets);
  }
  const float mass = label_mass + other_mass;
  return LossAndMass{
      mass * softmax.log_sum() - scaling.scale * offsets + z_loss.value, mass};
}

template <typename Row>
INLINE void cross_entropy(thread Row& row) {
  Label label = row.label();
  auto reducer = row.softmax_reducer(kInputs);
  Sum other_weights;
  for (Cursor cursor = row.pass(label.counted); cursor.more(); cursor.next()) {
    const Pack capped = reducer.add(cursor, row.inputs(cursor));
    gather_target(row, cursor, capped, label, other_weights);
  }
  const auto softmax = row.softmax(reducer);
  const float loss =
      finish_cross_entropy(row, softmax, label, other_weights, 0.0f).loss;
  row.set_result(label.counted ? loss : 0.0f);
}
