// KL(p || q), where the targets hold p and the inputs q, each as probabilities
// or as their logarithms.

// One pack of the terms p * (log p - log q), and their derivatives.
struct KlTerms {
  Pack input;
  Pack p;
  Pack log_ratio; // log p - log q
  bool input_is_prob;
  bool target_is_prob;
  float eps;

  INLINE Pack value() const thread {
    return weigh(p, log_ratio);
  }

  INLINE Pack by_input() const thread {
    return input_is_prob ? weigh(-p, 1.0f / (input + eps)) : -p;
  }

  INLINE Pack by_target() const thread {
    if (!target_is_prob) {
      return value() + p;
    }
    const Pack finite = where(abs(log_ratio) < kInfinity, log_ratio, 0.0f);
    return where(p == 0.0f, finite, log_ratio + p / (p + eps));
  }
};

// An operand whose space is not kProbs must hold log-probabilities.
INLINE KlTerms kl_terms(Pack x, Pack t, const constant Params* params) {
  const bool x_is_prob = params->inputs_space == kProbs;
  const bool t_is_prob = params->targets_space == kProbs;
  Pack r = t - x;
  if (x_is_prob && t_is_prob) {
    r = log_ratio(t, x, params->eps);
  } else if (x_is_prob || t_is_prob) {
    const Pack logs = log(either(x_is_prob, x, t) + params->eps);
    r = either(x_is_prob, t - logs, logs - x);
  }
  Pack p = t;
  if (!t_is_prob) {
    p = exp(t);
  }
  return KlTerms{x, p, r, x_is_prob, t_is_prob, params->eps};
}

// Reads the targets, padded with a probability of 0 in their own space.
template <typename Row>
INLINE Pack padded_targets(thread Row& row, Cursor cursor) {
  return row.targets(
      cursor, row.params->targets_space == kProbs ? 0.0f : -kInfinity);
}

// Without a softmax each term stands alone, so one pass does everything.
template <bool kSums, typename Row>
INLINE void kl_in_one_pass(thread Row& row) {
  const float row_cotangent = kSums ? row.cotangent() : 0.0f;
  Sum sum;
  FOR_PACKS(cursor, row.pass()) {
    const KlTerms terms = kl_terms(
        row.inputs(cursor, 1.0f), padded_targets(row, cursor), row.params);
    if (kSums) {
      sum.add(terms.value());
    } else {
      row.set_results(cursor, terms.value());
    }
    if (!row.wants_grad()) {
      continue;
    }
    const Pack cotangent =
        kSums ? filled(row_cotangent) : row.cotangents(cursor);
    if (row.params->inputs_grad) {
      row.set_inputs_grad(cursor, cotangent * terms.by_input());
    }
    if (row.params->targets_grad) {
      row.set_targets_grad(cursor, cotangent * terms.by_target());
    }
  }
  if (kSums) {
    row.set_result(row.reduce(sum));
  }
}

template <typename Row>
INLINE void kl_probs(thread Row& row) {
  row.apply_mask(); // The sum of no terms is 0.
  kl_in_one_pass<true>(row);
}

template <typename Row>
INLINE void kl_probs_elementwise(thread Row& row) {
  kl_in_one_pass<false>(row);
}
