#include "csrc/formulas/formulas.h"
#include "csrc/formulas/plain.h"

namespace mlx_losses::plain {
namespace {

using mx::array;

// p * gap, and 0 where p is 0.
array weigh(const Rows& rows, const array& p, const array& gap, mx::Stream s) {
  return mx::multiply(p, rows.fill(gap, mx::equal(p, rows.number(0), s), 0), s);
}

struct Comparison {
  array p;
  array q;
  array gap; // log p - log q
};

Comparison compare_softmaxes(
    const Rows& rows,
    const array& inputs,
    const array& targets,
    mx::Stream s) {
  const Rows::Softmax q = rows.softmax(rows.widen(inputs));
  const Rows::Softmax p = rows.softmax(rows.widen(targets));
  const array gap_at_peaks =
      rows.spread(rows.log_ratio(q.rest, p.rest, 1), p.shifted);
  return {
      rows.probs(p),
      rows.probs(q),
      mx::add(mx::subtract(p.shifted, q.shifted, s), gap_at_peaks, s)};
}

} // namespace

array kl_log_probs_elementwise(
    const array& inputs,
    const array& targets,
    const Options& options,
    mx::Stream s) {
  const Rows rows(inputs, targets, options, s);
  const array log_p = rows.widen(targets);
  return weigh(
      rows, mx::exp(log_p, s), mx::subtract(log_p, rows.widen(inputs), s), s);
}

array kl_probs_elementwise(
    const array& inputs,
    const array& targets,
    const Options& options,
    mx::Stream s) {
  const Rows rows(inputs, targets, options, s);
  const array q = rows.widen(inputs);
  const array p = rows.widen(targets);
  // A zero target keeps the formula's gradient where that is finite.
  const array finite = mx::isfinite(rows.log_ratio(p, q, options.eps), s);
  const array dropped = mx::logical_and(
      mx::equal(p, rows.number(0), s), mx::logical_not(finite, s), s);
  const array gap = rows.log_ratio(
      rows.fill(p, dropped, 1), rows.fill(q, dropped, 1), options.eps);
  return mx::multiply(p, gap, s);
}

array kl_logits_elementwise(
    const array& inputs,
    const array& targets,
    const Options& options,
    mx::Stream s) {
  const Rows rows(inputs, targets, options, s);
  const Comparison c = compare_softmaxes(rows, inputs, targets, s);
  return weigh(rows, c.p, c.gap, s);
}

array kl_log_probs(
    const array& inputs,
    const array& targets,
    const Options& options,
    mx::Stream s) {
  return total(
      kl_log_probs_elementwise(inputs, targets, options, s),
      options.row_axes,
      s);
}

array kl_probs(
    const array& inputs,
    const array& targets,
    const Options& options,
    mx::Stream s) {
  return total(
      kl_probs_elementwise(inputs, targets, options, s), options.row_axes, s);
}

array kl_logits(
    const array& inputs,
    const array& targets,
    const Options& options,
    mx::Stream s) {
  const Rows rows(inputs, targets, options, s);
  const auto [p, q, gap] = compare_softmaxes(rows, inputs, targets, s);
  // As in the kernel, each term takes its q - p, which add up to 0. Between
  // close distributions the gradients are then no difference of large sums.
  const array close = mx::less(mx::abs(gap, s), rows.number(1), s);
  const array small_gap = mx::where(close, gap, rows.number(0), s);
  const array near_excess =
      mx::multiply(p, mx::expm1(mx::negative(small_gap, s), s), s);
  const array excess = mx::where(close, near_excess, mx::subtract(q, p, s), s);
  const array sum = rows.total(mx::add(weigh(rows, p, gap, s), excess, s));
  // Rounding can leave the sum just below 0. Its gradient is right as it is.
  const array deficit = mx::minimum(sum, rows.number(0), s);
  return mx::subtract(sum, mx::stop_gradient(deficit, s), s);
}

} // namespace mlx_losses::plain
