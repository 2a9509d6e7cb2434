#include <cmath>

#include "csrc/formulas/formulas.h"
#include "csrc/formulas/plain.h"

namespace mlx_losses::plain {

using mx::array;

array cross_entropy(
    const array& logits,
    const array& labels,
    const Options& options,
    mx::Stream s) {
  const Rows rows(logits, labels, options, s);
  const array ignored = mx::less(labels, array(0), s);
  const array x =
      rows.fill(rows.widen(logits), mx::expand_dims(ignored, -1, s), 0);
  const array surprise = mx::negative(rows.log_probs(rows.softmax(x)), s);

  const array is_target = rows.one_hot(labels, x);
  array value = rows.total(mx::where(is_target, surprise, rows.number(0), s));
  if (options.label_smoothing > 0) {
    const array share =
        mx::divide(rows.number(options.label_smoothing), rows.classes(x), s);
    value = mx::add(
        mx::multiply(value, rows.number(1 - options.label_smoothing), s),
        rows.total(mx::multiply(surprise, share, s)),
        s);
  }
  // A factor, so that a label past the last class spoils the gradient too.
  const array past_the_end =
      mx::greater_equal(labels, count(x, 1, mx::int64, s), s);
  const array spoiler = rows.fill(rows.number(1), past_the_end, NAN);
  return rows.fill(mx::multiply(value, spoiler, s), ignored, 0);
}

array soft_cross_entropy(
    const array& logits,
    const array& targets,
    const Options& options,
    mx::Stream s) {
  const Rows rows(logits, targets, options, s);
  const array log_q = rows.log_probs(rows.softmax(rows.widen(logits)));
  array p = rows.widen(targets);
  if (options.label_smoothing > 0) {
    const array share =
        mx::divide(rows.number(options.label_smoothing), rows.classes(p), s);
    p = mx::add(
        mx::multiply(p, rows.number(1 - options.label_smoothing), s), share, s);
  }
  const array masked = mx::logical_and(
      mx::equal(p, rows.number(0), s), mx::isneginf(log_q, s), s);
  return rows.total(
      mx::multiply(p, mx::negative(rows.fill(log_q, masked, 0), s), s));
}

} // namespace mlx_losses::plain
