// metal/losses/top_k_kl.h gives the definition. Here the teacher's entries are
// first spread over the whole row.

#include <cmath>

#include "csrc/reference/formulas.h"
#include "csrc/reference/softmax_pair.h"

namespace mlx_losses::reference {
namespace {

struct Teacher {
  Tensor is_listed;
  Tensor log_probs; // -inf in the tail, and NaN where the indices are bad.
};

Teacher scatter_teacher(const Rows& rows) {
  const Tensor &x = rows[kInputs], &indices = rows[kTopIndices];
  Tensor is_used = -1 < indices;
  if (rows.has(kMask)) {
    is_used = is_used && rows.column(rows[kMask]);
  }
  const Tensor in_range = is_used && indices < count(x, 1, mx::int32);
  auto scatter = [&](const Tensor& values) {
    return x.with(
        mx::scatter_add_axis(
            mx::zeros_like(constant(x).array, x.stream),
            constant(where(in_range, indices, 0)).array,
            constant(where(is_used, values, 0)).array,
            -1,
            x.stream));
  };
  const Tensor times = scatter(x.number(1));
  const Tensor log_probs = scatter(where(in_range, rows[kTopLogProbs], NAN));
  return {
      0 < times,
      where(times == 0, -INFINITY, where(1 < times, NAN, log_probs))};
}

// Whether a row has no logit but -inf.
Tensor is_empty(const Rows& rows, const Tensor& x) {
  return rows.total(where(x == -INFINITY, 0, x.number(1))) == 0;
}

// Takes the softmax of zeros in the rows to skip, which keeps NaN out of every
// gradient.
Softmax softmax_unless(
    const Rows& rows,
    const Tensor& skip,
    const Tensor& x,
    double scale) {
  return softmax(rows, where(rows.column(skip), 0, x), {scale});
}

Tensor softplus(const Tensor& x) {
  return where(0 < x, x, 0) + log1p(exp(where(0 < x, -x, x)));
}

} // namespace

Tensor top_k_kl(const Rows& rows) {
  const LogitScaling& scaling = rows.options.inputs_scaling;
  const double scale = scaling.scale();
  const double teacher_scale = rows.options.targets_scaling.scale();
  const auto [is_listed, t] = scatter_teacher(rows);
  const Tensor x = softcap(rows[kInputs], scaling);
  const Tensor listed = where(is_listed, x, -INFINITY);
  const Tensor no_q = is_empty(rows, listed), no_p = is_empty(rows, t);

  const Tensor skip = !(!no_p && !no_q);
  const Pair pair = pair_of(
      rows,
      softmax_unless(rows, skip, listed, scale),
      softmax_unless(rows, skip, t, teacher_scale));
  const Tensor inner = where(no_q && !no_p, INFINITY, kl_of(rows, pair));
  if (!rows.options.has_tail) {
    return inner;
  }

  const Tensor others = where(is_listed, -INFINITY, x);
  const Tensor no_tail = is_empty(rows, others);
  const Softmax student = softmax_unless(rows, no_q, listed, scale);
  const Softmax tail = softmax_unless(rows, no_tail, others, scale);
  const Tensor odds = (tail.row_max - student.row_max) * scale +
      (tail.log_sum - student.log_sum);
  const Tensor log_q =
      where(no_q, -INFINITY, where(no_tail, 0, -softplus(odds)));
  const Tensor log_q_tail =
      where(no_tail, -INFINITY, where(no_q, 0, -softplus(-odds)));

  const double rounding = 1.0 / 16;
  const Tensor given = where(
      no_p, -INFINITY, softmax_unless(rows, no_p, t, teacher_scale).logsumexp);
  const Tensor is_one = where(no_tail, -rounding, given.number(0)) < given;
  const Tensor log_p =
      where(is_one, where(given < rounding, 0, given.number(NAN)), given);
  const Tensor p = exp(log_p), p_tail = -expm1(log_p);
  const Tensor loss = weigh(p, inner + (log_p - log_q)) +
      weigh(p_tail, log(p_tail) - log_q_tail);
  return at_least_zero(where(no_q && no_tail, NAN, loss));
}

} // namespace mlx_losses::reference
