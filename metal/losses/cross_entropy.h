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

// Adds up the weights of the classes but the label's, beside the first pass.
template <typename Row>
INLINE float other_weights(thread Row& row, Label label) {
  Sum sum;
  FOR_PACKS(cursor, row.same_pass(true)) {
    sum.add(
        where(cursor.is_at(label.position), 0.0f, row.class_weights(cursor)));
  }
  return row.reduce(sum);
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
    float by_logsumexp) {
  const Scaling scaling = row.scaling_of(kInputs);
  const float smoothing = row.label_smoothing();
  // Without smoothing, only the label's weight counts.
  const bool weighs_all = smoothing > 0.0f && row.has(kClassWeights);
  // What smoothing gives to each class, before its weight.
  const float share =
      smoothing / (float(row.params->classes) * row.params->shards);

  const LabelLogit logit = row.logit_of(label);
  const float label_offset = logit.capped - softmax.row_max;
  const float label_mass = ((1.0f - smoothing) + share) * label.weight;
  const float other_classes =
      float(row.params->classes - (label.is_past_the_end ? 0 : 1));
  const float other_mass =
      share * (weighs_all ? other_weights(row, label) : other_classes);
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

  // log q = scale * offset - log_sum
  float offsets = weigh((1.0f - smoothing) * label.weight, label_offset);
  if (smoothing == 0.0f) {
    FOR_PACKS(cursor, row.pass(row.wants_grad())) {
      const SoftmaxPack q = softmax.at(cursor, row.inputs(cursor));
      const Pack grad = q.exps * exps_factor;
      row.set_inputs_grad(cursor, scaling.softcap_vjp(grad, q.cap_derivative));
    }
  } else {
    Sum smoothed_offsets;
    FOR_PACKS(cursor, row.pass()) {
      const SoftmaxPack q = softmax.at(cursor, row.inputs(cursor));
      Pack shares = filled(share);
      if (weighs_all) {
        shares = row.class_weights(cursor) * share;
        smoothed_offsets.add(weigh(shares, q.offset));
      } else {
        smoothed_offsets.add(cursor.inside(q.offset) * share);
      }
      if (row.wants_grad()) {
        const Pack grad = q.exps * exps_factor - shares * cotangent;
        row.set_inputs_grad(
            cursor, scaling.softcap_vjp(grad, q.cap_derivative));
      }
    }
    offsets += row.reduce(smoothed_offsets);
  }
  row.set_label_grad(label, logit, label_grad);
  const float mass = label_mass + other_mass;
  return LossAndMass{
      mass * softmax.log_sum() - scaling.scale * offsets + z_loss.value, mass};
}

template <typename Row>
INLINE void cross_entropy(thread Row& row) {
  const Label label = row.label();
  row.ignore_unless(label.counted);
  auto reducer = row.softmax_reducer(kInputs);
  FOR_PACKS(cursor, row.pass()) {
    reducer.add(cursor, row.inputs(cursor));
  }
  const auto softmax = row.softmax(reducer);
  const float loss = finish_cross_entropy(row, softmax, label, 0.0f).loss;
  row.set_result(label.counted ? loss : 0.0f);
}
