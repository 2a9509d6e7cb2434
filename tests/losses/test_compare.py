import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_map

import mlx_losses as ml

from support import oracle
from support.against_oracle import check_compare
from support.arrays import AWKWARD_CLASSES, FLOATS, LAYOUTS, labels, laid_out, normal, pair
from support.back_ends import on_devices_and_references, on_every_back_end, on_the_cpu
from support.graphs import matmuls
from support.skips import needs_float64_exp
from support.trees import assert_each_alone, assert_same_trees


@pytest.mark.parametrize("classes", AWKWARD_CLASSES)
@on_every_back_end
def test_matches_float64(back_end, classes):
    check_compare(back_end, *pair((4, classes), "logits"), mx.array([0, -1, classes - 1, classes]))


@on_every_back_end
@given(
    rows=st.lists(st.integers(1, 4), max_size=2).map(tuple),
    classes=st.integers(1, 300),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    layout=st.sampled_from(LAYOUTS),
    seed=st.integers(0, 99),
)
def test_random_cases(back_end, rows, classes, dtypes, layout, seed):
    arrays = (laid_out(x, layout) for x in pair((*rows, classes), "logits", dtypes, seed=seed))
    check_compare(back_end, *arrays, labels(rows, classes + 1, seed) - 1)


@on_every_back_end
def test_split_rows(back_end):
    classes = 2**19 + 4099
    check_compare(back_end, *pair((2, classes), "logits"), mx.array([classes - 1, 5]))


@pytest.mark.parametrize("noise", [0, 1e-3, 0.1])
@on_every_back_end
def test_nearly_equal_models(back_end, noise):
    reference = normal((4, 5003)) + 100
    logits = reference + normal(reference.shape, noise, seed=1)
    got = check_compare(back_end, logits, reference, labels((4,), 5003))
    assert (got.kl >= 0).all() and (got.reverse_kl >= 0).all()
    if not noise and back_end.has_kernels:
        assert not mx.stack([got.kl, got.reverse_kl, got.total_variation]).any()


@on_every_back_end
def test_masked_classes_and_nan(back_end):
    logits, reference = pair((5, 100), "logits")
    logits[0, :40] = reference[0, :40] = reference[1, :40] = logits[2, :40] = -mx.inf
    logits[3:, 7] = mx.nan
    got = check_compare(back_end, logits, reference, mx.array([50, 50, 50, 50, -1]))
    assert mx.isinf(got.kl).tolist() == [False, False, True, False, False]
    assert (got.prediction[3], got.reference_prediction[3]) == (-1, reference[3].argmax())


def test_transforms_see_the_fields_and_find_no_gradient(back_end):
    arrays = *pair((3, 4, 9), "logits"), labels((3, 4), 9)
    want = ml.compare(*arrays)
    for wrap in (mx.compile, mx.vmap, lambda f: mx.compile(f, shapeless=True)):
        got = wrap(lambda *a: ml.compare(*a))(*arrays)
        assert isinstance(got, ml.Comparison)
        assert_same_trees(got, want, 1e-6)
    grads = mx.grad(lambda x, t: (x * ml.compare(x, t, arrays[2]).kl[..., None]).sum(), (0, 1))
    by_logits, by_reference = grads(*arrays[:2])
    assert mx.array_equal(by_logits, mx.broadcast_to(want.kl[..., None], (3, 4, 9)))
    assert not by_reference.any()


@pytest.mark.parametrize("is_lazy", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
@on_devices_and_references
def test_lazy_logits(back_end, no_buffer_cache, wrap, is_lazy):
    hidden, weights = normal((2, 6, 4), 1), [normal((30, 4), 1, seed=seed) for seed in (1, 2)]

    def fields(is_lazy, hidden, targets):
        both = 5 * mx.tanh(hidden @ weights[0].T / 5), hidden @ weights[1].T * 0.7
        pairs = zip(both, is_lazy, strict=True)
        return ml.compare(*(ml.lazy(x, chunk_size=4) if lazy else x for x, lazy in pairs), targets)

    targets, ours = labels((2, 6), 36) - 6, wrap(lambda *arrays: fields(is_lazy, *arrays))
    assert_each_alone(lambda: ours(hidden, targets), fields((False, False), hidden, targets), 1e-5)


@on_the_cpu
def test_each_head_is_multiplied_once_and_only_for_counted_rows(back_end):
    hidden, weight, targets = normal((12, 4)), normal((30, 4)), mx.arange(12) - 4
    both = (ml.lazy(x @ weight.T, chunk_size=4) for x in (hidden, -hidden))
    result = ml.compare(*both, targets)
    assert sum(matmuls(result)) == 2 * 8 * 4 * 30
    mx.eval(result)
    back_end.assert_ran(loss_only=2)


@pytest.mark.no_kernel
@on_devices_and_references
def test_no_rows(back_end):
    got = ml.compare(mx.zeros((0, 5)), mx.zeros((0, 5)), [])
    assert {np.array(field).shape for field in vars(got).values()} == {(0,)}


@pytest.mark.no_kernel
@needs_float64_exp
@on_the_cpu
def test_float64(back_end):
    arrays = *(x.astype(mx.float64) for x in pair((3, 50), "logits")), mx.array([0, -1, 7])
    want = oracle.compare(*map(np.array, arrays))
    assert_same_trees(tree_map(np.array, vars(ml.compare(*arrays))), want, 1e-12)
