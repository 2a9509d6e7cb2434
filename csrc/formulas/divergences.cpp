// Divergences, where the targets hold p and the inputs q.

#include <cmath>

#include "csrc/formulas/formulas.h"

namespace mlx_losses::plain {
namespace {

struct Comparison {
  Tensor p;
  Tensor q;
  Tensor gap; // log p - log q
};

Comparison compare_softmaxes(const Rows& rows) {
  const Softmax q = softmax(rows, rows.inputs, rows.options.inputs);
  const Softmax p = softmax(rows, rows.targets, rows.options.targets);
  const Tensor gap_at_peaks = rows.spread(log_ratio(q.rest, p.rest, 1));
  return {p.probs, q.probs, (p.shifted - q.shifted) + gap_at_peaks};
}

// Logits become log-probabilities.
Tensor as_given(const Rows& rows, const Tensor& x, const Side& side) {
  return side.space == kLogits ? softmax(rows, x, side).log_probs : x;
}

// Rounding can leave a divergence just below 0. Its gradient is right as it is.
Tensor at_least_zero(const Tensor& loss) {
  return loss - constant(minimum(loss, 0));
}

// metal/divergences.h gives the definition.
Tensor js_terms(const Comparison& c, double beta) {
  // Seen from the side with the larger share of m, nothing overflows or
  // cancels.
  const Tensor p_leads = std::log((1 - beta) / beta) < c.gap;
  const Tensor leader = where(p_leads, c.p, c.q);
  const Tensor gap = where(leader == 0, 0, c.gap);
  const Tensor lag = where(p_leads, 0, gap) - where(p_leads, gap, 0);
  const Tensor own = where(p_leads, beta, gap.number(1 - beta));
  const Tensor other = where(p_leads, 1 - beta, gap.number(beta));

  // log(m / leader)
  const Tensor rough = log(own + other * exp(lag));
  const Tensor change = other * expm1(lag);
  const Tensor fall =
      rough + constant(where(-0.5 < change, log1p(change) - rough, 0));
  return weigh(other * where(p_leads, c.q, c.p), lag - fall) -
      own * leader * fall;
}

} // namespace

Tensor kl_given_elementwise(const Rows& rows) {
  const Options& options = rows.options;
  const Tensor x = as_given(rows, rows.inputs, options.inputs);
  const Tensor t = as_given(rows, rows.targets, options.targets);
  const bool x_is_prob = options.inputs.space == kProbs;
  const bool t_is_prob = options.targets.space == kProbs;
  auto gap = [&](const Tensor& t, const Tensor& x) {
    if (x_is_prob && t_is_prob) {
      return log_ratio(t, x, options.eps);
    }
    return (t_is_prob ? log(t + options.eps) : t) -
        (x_is_prob ? log(x + options.eps) : x);
  };
  // A zero target keeps the formula's gradient where that is finite.
  const Tensor p = t_is_prob ? t : exp(t);
  const Tensor dropped = t_is_prob ? p == 0 && !is_finite(gap(t, x)) : p == 0;
  const double harmless = x_is_prob ? 1 : 0;
  return p *
      where(dropped, 0, gap(where(dropped, 1, t), where(dropped, harmless, x)));
}

Tensor kl_given(const Rows& rows) {
  return rows.total(kl_given_elementwise(rows));
}

Tensor kl_logits_elementwise(const Rows& rows) {
  const Comparison c = compare_softmaxes(rows);
  return weigh(c.p, c.gap);
}

Tensor kl_logits(const Rows& rows) {
  const auto [p, q, gap] = compare_softmaxes(rows);
  // As in the kernel, each term takes its q - p, which add up to 0. Between
  // close distributions the gradients are then no difference of large sums.
  const Tensor close = abs(gap) < 1;
  const Tensor excess = where(close, p * expm1(-where(close, gap, 0)), q - p);
  return at_least_zero(rows.total(weigh(p, gap) + excess));
}

Tensor js_logits_elementwise(const Rows& rows) {
  return js_terms(compare_softmaxes(rows), rows.options.beta);
}

Tensor js_logits(const Rows& rows) {
  return at_least_zero(rows.total(js_logits_elementwise(rows)));
}

Tensor js_given_elementwise(const Rows& rows) {
  const Tensor &x = rows.inputs, &t = rows.targets;
  if (rows.options.inputs.space == kLogProbs) {
    return js_terms({exp(t), exp(x), t - x}, rows.options.beta);
  }
  // The formula's gradient to a zero probability is infinite, so it gets none.
  const Tensor no_p = t == 0, no_q = x == 0;
  const Tensor gap = log_ratio(where(no_p, 1, t), where(no_q, 1, x), 0);
  return js_terms(
      {where(no_p, 0, t),
       where(no_q, 0, x),
       where(no_p, -INFINITY, where(no_q, INFINITY, gap))},
      rows.options.beta);
}

Tensor js_given(const Rows& rows) {
  return rows.total(js_given_elementwise(rows));
}

} // namespace mlx_losses::plain
