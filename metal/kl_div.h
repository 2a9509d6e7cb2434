// KL(p || q), where the targets hold p and the inputs q.

// One pack's terms, and their derivatives.
struct Terms {
  Pack value;
  Pack by_input;
  Pack by_target;
};

struct LogProbs {
  static INLINE float impossible() {
    return -kInfinity;
  }

  static INLINE Terms terms(Pack log_q, Pack log_p, float) {
    const Pack p = exp(log_p);
    const Pack value = weigh(p, log_p - log_q);
    return Terms{value, -p, value + p};
  }
};

struct Probs {
  static INLINE float impossible() {
    return 0.0f;
  }

  static INLINE Terms terms(Pack q, Pack p, float eps) {
    const Pack gap = log_ratio(p, q, eps);
    const Mask absent = p == 0.0f;
    const Pack finite_gap = where(abs(gap) < kInfinity, gap, 0.0f);
    return Terms{
        weigh(p, gap),
        where(absent, 0.0f, -p / (q + eps)),
        where(absent, finite_gap, gap + p / (p + eps))};
  }
};

// In these two spaces each term stands alone, so one sweep does everything.
template <typename Space, bool kElementwise, typename Row>
INLINE void kl_of_terms(thread Row& row) {
  const float row_cotangent = kElementwise ? 0.0f : row.cotangent();
  Sum sum;
  for (Step step = row.sweep(); step.more(); step.next()) {
    const Terms terms = Space::terms(
        row.inputs(step, 1.0f),
        row.targets(step, Space::impossible()),
        row.params->eps);
    if (kElementwise) {
      row.set_terms(step, terms.value);
    } else {
      sum.add(terms.value);
    }
    if (!row.wants_grad()) {
      continue;
    }
    const Pack cotangent =
        kElementwise ? row.cotangents(step) : filled(row_cotangent);
    if (row.params->inputs_grad) {
      row.set_inputs_grad(step, cotangent * terms.by_input);
    }
    if (row.params->targets_grad) {
      row.set_targets_grad(step, cotangent * terms.by_target);
    }
  }
  if (!kElementwise) {
    row.set_loss(row.total(sum));
  }
}

template <typename Row>
INLINE void kl_log_probs(thread Row& row) {
  kl_of_terms<LogProbs, false>(row);
}

template <typename Row>
INLINE void kl_log_probs_elementwise(thread Row& row) {
  kl_of_terms<LogProbs, true>(row);
}

template <typename Row>
INLINE void kl_probs(thread Row& row) {
  kl_of_terms<Probs, false>(row);
}

template <typename Row>
INLINE void kl_probs_elementwise(thread Row& row) {
  kl_of_terms<Probs, true>(row);
}

// Two softmaxes, class by class.
struct Comparison {
  Pack p;
  Pack gap; // log p - log q
  Pack excess; // q - p
  Mask is_peak; // Of the targets.
};

struct SoftmaxPair {
  Softmax of_inputs;
  Softmax of_targets;
  float gap_at_peaks;

  template <typename Row>
  INLINE Comparison compare(const thread Row& row, Step step) const thread {
    const Pack x = row.inputs(step, -kInfinity) - of_inputs.peak;
    const Pack t = row.targets(step, -kInfinity) - of_targets.peak;
    const Pack q = exp(x) * (1.0f / of_inputs.sum());
    const Pack p = exp(t) * (1.0f / of_targets.sum());
    const Pack gap = (t - x) + gap_at_peaks;
    // Where q - p would cancel, take it from the series of p * expm1(-gap).
    const Pack series =
        ((gap * (1.0f / 24) - 1.0f / 6) * gap + 0.5f) * gap - 1.0f;
    return Comparison{
        p,
        gap,
        where(abs(gap) < 1.0f / 16, p * gap * series, q - p),
        t == 0.0f};
  }
};

template <typename Row>
INLINE void kl_logits(thread Row& row) {
  SoftmaxSum input_exps;
  SoftmaxSum target_exps;
  for (Step step = row.sweep(); step.more(); step.next()) {
    input_exps.add(row.inputs(step, -kInfinity));
    target_exps.add(row.targets(step, -kInfinity));
  }
  const Softmax q = row.total(input_exps);
  const Softmax p = row.total(target_exps);
  const SoftmaxPair pair{q, p, log_ratio(q.rest, p.rest, 1.0f)};
  const float cotangent = row.cotangent();

  // The targets' gradient needs the finished loss, and so a third sweep.
  const bool third_sweep = row.params->targets_grad;

  // The excesses add up to 0. With them no term is negative, and the rounding
  // errors of the two sums cancel.
  Sum sum;
  Sum beside_peak;
  for (Step step = row.sweep(); step.more(); step.next()) {
    const Comparison c = pair.compare(row, step);
    const Pack terms = weigh(c.p, c.gap);
    sum.add(terms + c.excess);
    if (third_sweep) {
      beside_peak.add(where(c.is_peak, 0.0f, terms));
    } else if (row.params->inputs_grad) {
      row.set_inputs_grad(step, c.excess * cotangent);
    }
  }
  const float loss = row.total(sum);
  row.set_loss(loss < 0.0f ? 0.0f : loss);
  if (!third_sweep) {
    return;
  }

  const float others = row.total(beside_peak);
  for (Step step = row.sweep(); step.more(); step.next()) {
    const Comparison c = pair.compare(row, step);
    Pack lead = c.gap - loss;
    if (p.rest < 1.0f) { // A confident peak's gap is nearly the loss itself.
      lead = where(c.is_peak, c.gap * (p.rest / p.sum()) - others, lead);
    }
    row.set_targets_grad(step, weigh(c.p, lead) * cotangent);
    if (row.params->inputs_grad) {
      row.set_inputs_grad(step, c.excess * cotangent);
    }
  }
}
