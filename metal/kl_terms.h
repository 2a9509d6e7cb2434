// KL(p || q), where the targets hold p and the inputs q, and at least one of
// them is given as probabilities or as their logarithms.

// One pack of terms, and their derivatives.
struct Terms {
  Pack input;
  Pack p;
  Pack gap; // log p - log q
  bool input_is_prob;
  bool target_is_prob;
  float eps;

  INLINE Pack value() const thread {
    return weigh(p, gap);
  }

  INLINE Pack by_input() const thread {
    return input_is_prob ? weigh(-p, 1.0f / (input + eps)) : -p;
  }

  INLINE Pack by_target() const thread {
    if (!target_is_prob) {
      return value() + p;
    }
    const Pack finite_gap = where(abs(gap) < kInfinity, gap, 0.0f);
    return where(p == 0.0f, finite_gap, gap + p / (p + eps));
  }
};

// What is not probabilities must be their logarithms by now.
INLINE Terms terms_of(Pack x, Pack t, const constant Params* params) {
  const bool x_is_prob = params->inputs_space == kProbs;
  const bool t_is_prob = params->targets_space == kProbs;
  Pack gap = t - x;
  if (x_is_prob && t_is_prob) {
    gap = log_ratio(t, x, params->eps);
  } else if (x_is_prob || t_is_prob) {
    const Pack logs = log(either(x_is_prob, x, t) + params->eps);
    gap = either(x_is_prob, t - logs, logs - x);
  }
  Pack p = t;
  if (!t_is_prob) {
    p = exp(t);
  }
  return Terms{x, p, gap, x_is_prob, t_is_prob, params->eps};
}

// Slots outside the row hold a target without probability.
template <typename Row>
INLINE Pack given_targets(const thread Row& row, Step step) {
  return row.targets(
      step, row.params->targets_space == kProbs ? 0.0f : -kInfinity);
}

// Without logits each term stands alone, so one sweep does everything.
template <bool kElementwise, typename Row>
INLINE void kl_of_terms(thread Row& row) {
  const float row_cotangent = kElementwise ? 0.0f : row.cotangent();
  Sum sum;
  for (Step step = row.sweep(); step.more(); step.next()) {
    const Terms terms =
        terms_of(row.inputs(step, 1.0f), given_targets(row, step), row.params);
    if (kElementwise) {
      row.set_terms(step, terms.value());
    } else {
      sum.add(terms.value());
    }
    if (!row.wants_grad()) {
      continue;
    }
    const Pack cotangent =
        kElementwise ? row.cotangents(step) : filled(row_cotangent);
    if (row.params->inputs_grad) {
      row.set_inputs_grad(step, cotangent * terms.by_input());
    }
    if (row.params->targets_grad) {
      row.set_targets_grad(step, cotangent * terms.by_target());
    }
  }
  if (!kElementwise) {
    row.set_loss(row.total(sum));
  }
}

template <typename Row>
INLINE void kl_given(thread Row& row) {
  row.apply_mask(); // The sum of no terms is 0.
  kl_of_terms<false>(row);
}

template <typename Row>
INLINE void kl_given_elementwise(thread Row& row) {
  kl_of_terms<true>(row);
}

// One side is logits, which become log-probabilities as they are read.
template <typename Row>
INLINE void kl_mixed(thread Row& row) {
  const bool counted = row.apply_mask();
  const bool of_inputs = row.params->inputs_space == kLogits;
  auto exps = row.exps_of(of_inputs ? kOfInputs : kOfTargets);
  for (Step step = row.sweep(); step.more(); step.next()) {
    exps.add(step, of_inputs ? row.inputs(step) : row.targets(step));
  }
  const auto softmax = row.softmax(exps);
  const float log_sum = softmax.log_sum();
  const float cotangent = row.cotangent();

  // Two sweeps over the same terms: for the totals, then for the gradients.
  Sum sum;
  BackwardSum sums;
  Backward backward{0.0f, 0.0f};
  for (int round = 0; round < 2; ++round) {
    const bool needed = round == 0 || row.wants_grad();
    for (Step step = row.sweep(needed); step.more(); step.next()) {
      const Pack x = row.inputs(step);
      const Pack t = given_targets(row, step);
      const Classes classes = softmax.at(step, either(of_inputs, x, t));
      const Pack logs = classes.offset * softmax.scaling.gain - log_sum;
      const Terms terms = terms_of(
          either(of_inputs, logs, x), either(of_inputs, t, logs), row.params);
      // The targets' gradient has p in it too, which no softmax lets through.
      const Pack by_logs = either(of_inputs, -terms.p, terms.value());
      if (round == 0) {
        sum.add(terms.value());
        sums.add(softmax, classes, by_logs);
        continue;
      }
      Pack by_input = backward.to_logits(softmax, classes, by_logs, cotangent);
      Pack by_target = by_input;
      if (of_inputs) {
        by_target = terms.by_target() * cotangent;
      } else {
        by_input = terms.by_input() * cotangent;
      }
      if (row.params->inputs_grad) {
        row.set_inputs_grad(step, by_input);
      }
      if (row.params->targets_grad) {
        row.set_targets_grad(step, by_target);
      }
    }
    if (round == 0) {
      // Logits without a softmax give NaN, even beside targets that are all 0.
      const float loss = row.total(sum) + (log_sum - log_sum);
      row.set_loss(counted ? loss : 0.0f);
      backward = row.total(sums);
    }
  }
}
