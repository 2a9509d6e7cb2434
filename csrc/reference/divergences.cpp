// Divergences, where the targets hold p and the inputs q.

#include <cmath>

#include "csrc/reference/formulas.h"
#include "csrc/reference/softmax_pair.h"

namespace mlx_losses::reference {
namespace {

Pair softmax_pair(const Rows& rows) {
  const Softmax q = softmax(rows, rows[kInputs], rows.options.inputs_scaling);
  const Softmax p = softmax(rows, rows[kTargets], rows.options.targets_scaling);
  return pair_of(rows, q, p);
}

// Turns logits into log-probabilities, and leaves the other spaces alone.
Tensor normalized(
    const Rows& rows,
    Buffer operand,
    Space space,
    const LogitScaling& scaling) {
  const Tensor& x = rows[operand];
  return space == kLogits ? softmax(rows, x, scaling).log_probs : x;
}

// metal/losses/js_logits.h gives the definition.
Tensor js_terms(const Pair& c, double beta) {
  // The leader is whichever of p and q has the larger share of m. In ratios to
  // it, nothing overflows or cancels.
  const Tensor p_leads = std::log((1 - beta) / beta) < c.gap;
  const Tensor leader = where(p_leads, c.p, c.q);
  const Tensor gap = where(leader == 0, 0, c.gap);
  const Tensor lag = where(p_leads, 0, gap) - where(p_leads, gap, 0);
  const Tensor own = where(p_leads, beta, gap.number(1 - beta));
  const Tensor other = where(p_leads, 1 - beta, gap.number(beta));

  // log(m / leader)
  const Tensor rough = log(own + other * exp(lag));
  const Tensor change = other * expm1(lag);
  const Tensor log_m_ratio =
      rough + constant(where(-0.5 < change, log1p(change) - rough, 0));
  return weigh(other * where(p_leads, c.q, c.p), lag - log_m_ratio) -
      own * leader * log_m_ratio;
}

} // namespace

Tensor kl_probs_elementwise(const Rows& rows) {
  const Options& options = rows.options;
  const Tensor x =
      normalized(rows, kInputs, options.inputs_space, options.inputs_scaling);
  const Tensor t = normalized(
      rows, kTargets, options.targets_space, options.targets_scaling);
  const bool x_is_prob = options.inputs_space == kProbs;
  const bool t_is_prob = options.targets_space == kProbs;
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

Tensor kl_probs(const Rows& rows) {
  return rows.total(kl_probs_elementwise(rows));
}

// The formula above reads logits too.
Tensor kl_logits_and_probs_elementwise(const Rows& rows) {
  return kl_probs_elementwise(rows);
}

Tensor kl_logits_and_probs(const Rows& rows) {
  if (rows.options.inputs_space != kLogProbs) {
    return kl_probs(rows);
  }
  const Tensor& x = rows[kInputs];
  const Softmax p = softmax(rows, rows[kTargets], rows.options.targets_scaling);
  return rows.total(anchored_terms(rows, p, p.log_probs - x, x, 1));
}

Tensor kl_logits_elementwise(const Rows& rows) {
  const Pair c = softmax_pair(rows);
  return weigh(c.p, c.gap);
}

Tensor kl_logits(const Rows& rows) {
  const LogitScaling& scaling = rows.options.inputs_scaling;
  const Softmax q = softmax(rows, rows[kInputs], scaling);
  const Softmax p = softmax(rows, rows[kTargets], rows.options.targets_scaling);
  const Pair pair = pair_of(rows, q, p);
  return kl_of(
      rows, pair, anchored_terms(rows, p, pair.gap, q.capped, scaling.scale()));
}

Tensor js_logits_elementwise(const Rows& rows) {
  return js_terms(softmax_pair(rows), rows.options.beta);
}

Tensor js_logits(const Rows& rows) {
  return at_least_zero(rows.total(js_logits_elementwise(rows)));
}

Tensor js_probs_elementwise(const Rows& rows) {
  const Tensor &x = rows[kInputs], &t = rows[kTargets];
  if (rows.options.inputs_space == kLogProbs) {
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

Tensor js_probs(const Rows& rows) {
  return rows.total(js_probs_elementwise(rows));
}

} // namespace mlx_losses::reference
