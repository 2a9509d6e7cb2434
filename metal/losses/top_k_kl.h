// KL(p || q), where q is the softmax of the inputs, and the teacher's p is
// known only for K listed classes. The other classes are the tail. With P and Q
// the two sides' mass on the listed classes,
//
//   loss = P * KL(p / P || q / Q) + KL((P, 1 - P) || (Q, 1 - Q))
//
// Without the option `has_tail`, P and Q are both taken for 1. The targets'
// scale multiplies log p, which then changes its temperature.
//
// The listed classes and the tail each get a softmax of their own. So 1 - Q is
// a sum with its own max, which neither cancels nor underflows.

// The second term of the loss.
struct TailTerm {
  float value;
  float listed_mass; // P
  float excess; // Q - P
};

// `odds` is log((1 - Q) / Q).
INLINE TailTerm tail_term(float log_mass, float odds) {
  // Log-probabilities in bfloat16 can add up to 2% more or less than 1. Far
  // more than 1 means that they are none.
  const float rounding = 1.0f / 16;
  const bool has_no_tail = odds == -kInfinity && -rounding < log_mass;
  if (0.0f < log_mass || has_no_tail) {
    log_mass = log_mass < rounding ? 0.0f : kNaN;
  }
  const float p = exp2(log_mass * kLog2E);
  const float p_tail = one_minus_exp(log_mass);
  const float log_q = -softplus(odds);
  const float log_q_tail = -softplus(-odds);
  return TailTerm{
      weigh(p, log_mass - log_q) + weigh(p_tail, log(p_tail) - log_q_tail),
      p,
      p < 0.5f ? exp2(log_q * kLog2E) - p : p_tail - exp2(log_q_tail * kLog2E)};
}

template <typename Row>
INLINE void top_k_kl(thread Row& row) {
  const bool counted = row.apply_mask();
  const bool has_tail = row.params->has_tail != 0.0f;
  const Scaling scaling = row.scaling_of(kInputs);

  // Pass 1 finds three softmaxes: the tail's, and both of the listed classes.
  auto of_tail = row.softmax_reducer(kInputs);
  TopKWalk walk = row.walk_top_k();
  FOR_PACKS(cursor, row.pass(has_tail)) {
    of_tail.add(cursor, walk.hide(cursor, row.inputs(cursor)));
  }
  SoftmaxReducer<false> of_student{scaling};
  SoftmaxReducer<false> of_teacher{Scaling{row.params->targets_scale, 0.0f}};
  for (Cursor cursor = row.top_k_pass(); cursor.more(); cursor.next()) {
    const TopKPack listed = row.top_k(cursor);
    of_student.add(cursor, listed.logits);
    of_teacher.add(cursor, listed.log_probs);
  }
  auto tail = row.subset_softmax(of_tail);
  Softmax student = row.reduce(of_student);
  Softmax teacher = row.reduce(of_teacher);

  // Any of them may be empty. Then its max is -inf, and so is its logsumexp.
  const float max_gap = scaling.scale * (tail.row_max - student.row_max);
  const float teacher_max = teacher.row_max;
  tail.allow_empty();
  student.allow_empty();
  teacher.allow_empty();
  TailTerm outer{0.0f, teacher_max == -kInfinity ? 0.0f : 1.0f, 0.0f};
  if (has_tail) {
    outer = tail_term(
        teacher.scaling.scale * teacher_max + teacher.log_sum(),
        max_gap + (tail.log_sum() - student.log_sum()));
  }

  // Pass 2 visits only the listed classes.
  const SoftmaxPair<Softmax> pair = pair_of(student, teacher);
  Sum inner;
  row.pass(false);
  for (Cursor cursor = row.top_k_pass(); cursor.more(); cursor.next()) {
    const TopKPack listed = row.top_k(cursor);
    const PairPack c = pair.at(cursor, listed.logits, listed.log_probs);
    inner.add(pair.kl_sum(c));
  }
  const float loss = outer.listed_mass * row.reduce(inner) + outer.value;
  row.set_result(counted ? at_least_zero(loss) : 0.0f);

  // Pass 3 writes the gradient. By a score of the tail, it is P - Q times the
  // tail's softmax. By a listed one, it is q - p.
  const float factor = row.cotangent() * scaling.grad_scale();
  const float tail_factor = -outer.excess * factor / tail.sum();
  walk = row.walk_top_k();
  FOR_PACKS(cursor, row.pass(row.wants_grad())) {
    Pack grad = filled(0.0f);
    if (has_tail) {
      const SoftmaxPack own = tail.at(cursor, row.inputs(cursor));
      grad = scaling.softcap_vjp(own.exps * tail_factor, own.cap_derivative);
    }
    for (; walk.finds(cursor); walk.go_to(walk.entry + 1)) {
      if (walk.position >= cursor.length) {
        break; // The class is in the next part, or past the last.
      }
      const PairPack c = pair.at(
          cursor,
          row.listed_logit(walk),
          filled(walk.top.log_prob(walk.entry)));
      const Pack by_score = c.excess * outer.listed_mass + c.q * outer.excess;
      grad = where(
          cursor.is_at(walk.position),
          scaling.softcap_vjp(
              by_score * (factor * pair.unit), c.inputs.cap_derivative),
          grad);
    }
    row.set_inputs_grad(cursor, grad);
  }
}
