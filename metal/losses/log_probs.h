// A row's log-probabilities of K listed classes. With c their cotangents, and
// q the softmax,
//
//   gradient by scores = (the c of each entry that lists the class) - sum(c) q
template <typename Row>
INLINE void log_probs(thread Row& row) {
  const bool counted = row.apply_mask();
  const Scaling scaling = row.scaling_of(kInputs);

  auto reducer = row.softmax_reducer(kInputs);
  FOR_PACKS(cursor, row.pass()) {
    reducer.add(cursor, row.inputs(cursor));
  }
  const auto softmax = row.softmax(reducer);

  // Pass 2 visits only the list.
  Sum cotangents;
  row.pass(false);
  for (Cursor cursor = row.list_pass(); cursor.more(); cursor.next()) {
    const ListedPack listed = row.listed(cursor, counted);
    const Pack offset = scaling.softcap(listed.logits).value - softmax.row_max;
    const Pack values = offset * scaling.scale - softmax.log_sum();
    row.set_listed_results(cursor, where(0.0f < listed.used, values, 0.0f));
    cotangents.add(listed.cotangents);
  }
  const float total = row.reduce(cotangents) * scaling.grad_scale();

  const float exps_factor = -total / softmax.sum();
  TopKWalk walk = row.walk_top_k();
  FOR_PACKS(cursor, row.pass(row.wants_grad())) {
    const SoftmaxPack q = softmax.at(cursor, row.inputs(cursor));
    Pack grad = q.exps * exps_factor;
    while (walk.finds(cursor)) {
      const int position = walk.position;
      float own = 0.0f;
      for (; walk.position == position; walk.go_to(walk.entry + 1)) {
        own += row.cotangent(walk.top.place(walk.entry));
      }
      // In a confident row, own - total * q would cancel.
      const Pack others = (1.0f - q.exps) + softmax.sum_without_max;
      grad = where(
          cursor.is_at(position),
          (own * scaling.grad_scale() - total) - others * exps_factor,
          grad);
    }
    row.set_inputs_grad(cursor, scaling.softcap_vjp(grad, q.cap_derivative));
  }
}
