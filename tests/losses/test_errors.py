"""Bad input fails at the call, with a message that shows what came and says what would do."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_losses as ml

from support.back_ends import HAS_GPU

X = mx.zeros((4, 5))
T = mx.zeros(4, mx.int32)
CUBE = mx.zeros((2, 5, 3))


def expect(kind, function, arguments, options, phrases):
    with pytest.raises(kind) as caught:
        function(*arguments, **options)
    message = str(caught.value)
    assert message.startswith(f"[{function.__name__}] ")
    for phrase in phrases:
        assert phrase in message


@pytest.mark.parametrize(
    "arguments, options, phrases",
    [
        ((X, T[:3]), {}, ["(3,)", "(4, 5)", "indices of shape (4,)"]),
        ((X, T[:, None]), {}, ["(4, 1)", "targets.squeeze(1)"]),
        ((X, mx.zeros((4, 6))), {}, ["(4, 6)", "probabilities of shape (4, 5)"]),
        ((CUBE, mx.zeros((2, 3), mx.int32)), {}, ["PyTorch", "axis=1"]),
        ((X.T, T), {}, ["pass axis=0"]),
        ((X, T.astype(mx.float32)), {}, ["integers, not float32", "astype(mx.int32)"]),
        ((X, T.astype(mx.bool_)), {}, ["integers, not bool"]),
        ((X, [0, [1], 2, 3]), {}, ["regular array of numbers"]),
        ((X, ["a", "b", "c", "d"]), {}, ["regular array of numbers"]),
        ((X, [0, 1, 2, 2**70]), {}, ["regular array of numbers"]),
        ((X.astype(mx.complex64), T), {}, ["logits must be real", "complex64"]),
        ((X, X.astype(mx.complex64)), {}, ["targets must be real"]),
        ((mx.zeros((4, 0)), T), {}, ["(4, 0)", "no classes"]),
        ((mx.array(1.0), 0), {}, ["A scalar has no axis"]),
        ((X, T, mx.ones(5)), {}, ["weights", "(4,)", "not (5,)"]),
        ((X, T), {"axis": 2}, ["axis 2", "(4, 5)", "-2 to 1"]),
        ((X, T), {"axis": None}, ["axis must be an integer", "None"]),
        ((X, T), {"label_smoothing": 1}, ["label_smoothing", "[0, 1)", "not 1"]),
        ((X, T), {"label_smoothing": -0.1}, ["label_smoothing", "not -0.1"]),
        ((X, T), {"label_smoothing": float("nan")}, ["label_smoothing", "not nan"]),
        ((X, T), {"label_smoothing": "0.1"}, ["label_smoothing must be a Python number", "'0.1'"]),
        ((X, T), {"reduction": "elementwise"}, ["'none', 'mean', 'sum', not 'elementwise'"]),
        ((X, T), {"reduction": None}, ["reduction must be one of", "not None"]),
        ((X, T), {"ignore_index": 1.5}, ["ignore_index must be an integer", "1.5"]),
        ((X, T), {"ignore_index": 2**64}, ["ignore_index", "64 bits"]),
        ((X, X), {"ignore_index": 0}, ["ignore_index needs class indices", "mask"]),
        ((X, T), {"stream": "cpu"}, ["stream must be", "'cpu'"]),
        ((X, T), {"class_weights": mx.ones(4)}, ["class_weights", "(5,)", "not (4,)"]),
        ((X, X), {"class_weights": mx.ones((1, 5))}, ["class_weights", "not (1, 5)"]),
        ((X, T), {"softcap": 0}, ["softcap must be positive", "not 0", "pass None"]),
    ],
)
def test_cross_entropy(arguments, options, phrases):
    expect(ValueError, ml.cross_entropy, arguments, options, phrases)


@pytest.mark.parametrize(
    "arguments, options, phrases",
    [
        ((X, mx.zeros((4, 6))), {}, ["(4, 5)", "(4, 6)", "same vocabulary"]),
        ((X, mx.zeros((3, 5))), {}, ["(3, 5)", "equal in shape or broadcast"]),
        ((X, X), {"reduction": "batchmean"}, ["not 'batchmean'", "is 'mean' here"]),
        ((X, X), {"space": "logprobs"}, ["'log_probs', 'probs', 'logits', not 'logprobs'"]),
        ((X, X), {"eps": 1e-8}, ["eps applies only to space='probs'", "'log_probs'"]),
        ((X, X), {"space": "probs", "eps": -1}, ["eps", "at least 0", "not -1"]),
        ((X, X), {"space": "probs", "eps": float("nan")}, ["eps", "not nan"]),
        ((X, X), {"space": "probs", "eps": float("inf")}, ["eps must be finite"]),
        ((X, X), {"axis": (0, -3)}, ["axis -3", "-2 to 1"]),
        ((X, X), {"axis": (1, -1)}, ["(1, -1)", "twice"]),
        ((X, X), {"axis": 1.0}, ["axis must be an integer", "1.0"]),
        ((X[:, :0], X[:, :0]), {"space": "logits"}, ["(4, 0)", "no classes"]),
        ((X, X), {"target_space": "p"}, ["target_space must be one of", "not 'p'"]),
        ((X, X), {"temperature": 2}, ["temperature applies only to logits", "'log_probs'"]),
        ((X, X), {"weights": mx.ones(5)}, ["weights", "(4,)", "not (5,)"]),
        ((X, X), {"weights": X, "reduction": "elementwise"}, ["takes no weights"]),
    ],
)
def test_kl_div(arguments, options, phrases):
    expect(ValueError, ml.kl_div, arguments, options, phrases)


@pytest.mark.parametrize(
    "arguments, options, phrases",
    [
        ((X, mx.zeros((4, 6))), {"space": "logits"}, ["(4, 6)", "same vocabulary"]),
        ((X, X), {"space": None}, ["space must be one of", "not None"]),
        ((X, X), {"space": "probs", "temperature": 2}, ["temperature applies only to logits"]),
    ],
)
def test_js_div(arguments, options, phrases):
    expect(ValueError, ml.js_div, arguments, options, phrases)


@pytest.mark.parametrize(
    "arguments, phrases",
    [
        ((X, T[:, None]), ["(4, 1)", "targets.squeeze(1)"]),
        ((X, X), ["(4, 5)", "indices of shape (4,)."]),
        ((CUBE, mx.zeros((2, 3), mx.int32)), ["PyTorch", "mx.moveaxis(logits, 1, -1)"]),
        ((X, T * 0.5), ["integers, not float32"]),
        ((X[:, :0], T), ["classes, not 0"]),
        ((mx.zeros(2**24 + 1), 0), ["1 to 16777216 classes"]),
        ((mx.array(1.0), 0), ["A scalar has no axis"]),
    ],
)
def test_token_stats(arguments, phrases):
    expect(ValueError, ml.token_stats, arguments, {}, phrases)


H, W = mx.zeros((4, 8)), mx.zeros((5, 8))


class Cube(nn.Linear):
    def __call__(self, x):
        return super().__call__(x)[..., None]


@pytest.mark.parametrize(
    "arguments, options, phrases",
    [
        ((H[:, :6], W, T), {}, ["(4, 6)", "(5, 8)"]),
        ((H, W.T, T), {}, ["(4, 8)", "(8, 5)", "transpose"]),
        ((H, nn.Linear(6, 5), T), {}, ["(4, 8)", "a Linear with weight of shape (5, 6)"]),
        ((H, nn.QuantizedLinear(64, 5), T), {}, ["(4, 8)", "QuantizedLinear", "(5, 8)"]),
        ((H, nn.LayerNorm(8), T), {}, ["(4, 8)", "weight of shape (8,)", "no projection"]),
        ((H, nn.ReLU(), T), {}, ["(4, 8)", "no parameters", "no projection"]),
        ((H, nn.MultiHeadAttention(8, 1), T), {}, ["(4, 8)", "(8, 8)", "MultiHeadAttention"]),
        ((H, Cube(8, 5), T), {}, ["(4, 8)", "(4, 8) to (4, 5, 1)"]),
        ((H, W[:0], T), {}, ["(0, 8)", "(4, 0)"]),
        ((H, W[0], T), {}, ["head must be floats of shape (classes, D)", "(8,)"]),
        ((H, W.astype(mx.uint32), T), {}, ["uint32", "pass its module"]),
        ((H, ml.Head(W, bias=mx.ones(4)), T), {}, ["bias needs shape (5,), not (4,)"]),
        ((H[0, 0], W, 0), {}, ["hidden must have shape (..., D)"]),
        ((H, W, T[:, None]), {}, ["(4, 1)", "(4, 8)", "targets.squeeze(1)"]),
        ((H, W, T * 0.5), {}, ["integers, not float32"]),
        ((H, W, T), {"chunk_size": 0}, ["chunk_size must be at least 1", "not 0"]),
        ((H, W, T), {"chunk_size": 2.0}, ["chunk_size must be an integer"]),
        ((H, W, T), {"max_counted": -1}, ["max_counted must be at least 0", "not -1"]),
        ((H, W, T), {"class_weights": mx.ones(8)}, ["class_weights", "(5,)", "not (8,)"]),
        ((H, W, T), {"weights": mx.ones(5)}, ["weights", "(4,)"]),
        ((H, W, T), {"z_loss": -1}, ["z_loss"]),
        ((H, W, T), {"reduction": "elementwise"}, ["reduction must be one of"]),
    ],
)
def test_linear_cross_entropy(arguments, options, phrases):
    expect(ValueError, ml.linear_cross_entropy, arguments, options, phrases)


@pytest.mark.parametrize(
    "function, teacher, options, phrases",
    [
        (ml.linear_kl_div, (H, W[:3]), {}, ["(4, 5)", "(4, 3)", "same vocabulary size"]),
        (ml.linear_js_div, (H[:2], W), {}, ["(4, 5)", "(2, 5)", "same tokens"]),
        (
            ml.linear_kl_div,
            (H[:, :6], W),
            {},
            ["teacher_hidden", "(4, 6)", "teacher_head", "(5, 8)"],
        ),
        (ml.linear_kl_div, (H, W), {"temperature": 0}, ["temperature must be positive"]),
        (ml.linear_kl_div, (H, W), {"reverse": 0.5}, ["reverse must be True or False"]),
        (ml.linear_kl_div, (H, W), {"mask": T[:2] > 0}, ["booleans of shape (4,)", "(2,)"]),
        (ml.linear_js_div, (H, W), {"beta": 2}, ["beta must be from 0 to 1"]),
    ],
)
def test_linear_divergences(function, teacher, options, phrases):
    expect(ValueError, function, (H, W, *teacher), options, phrases)


@pytest.mark.parametrize(
    "arguments, phrases",
    [
        ((X, mx.zeros((4, 6)), T), ["(4, 5)", "(4, 6)", "same vocabulary size"]),
        ((X, X[0], T), ["(5,)", "must be equal in shape"]),
        ((X, X, T[:3]), ["(3,)", "indices of shape (4,)"]),
        ((X, X, X[:, 0]), ["integers, not float32"]),
        ((X[:, :0], X[:, :0], T), ["1 to 16777216 classes, not 0"]),
    ],
)
def test_compare(arguments, phrases):
    expect(ValueError, ml.compare, arguments, {}, phrases)


K = mx.zeros((4, 2), mx.int32)


@pytest.mark.parametrize(
    "arguments, options, phrases",
    [
        ((X, X[:, :2], K), {}, ["indices must be integers, not float32"]),
        ((X, K, K), {}, ["log_probs must be floats, not int32"]),
        ((X, K[:3], X[:3, :2]), {}, ["(3, 2)", "(4, 5)", "shape (4, K)"]),
        ((X[0], K[0, 0], X[0, 0]), {}, ["shape (K)"]),
        ((X, K[:, :0], X[:, :0]), {}, ["K at least 1"]),
        ((X, K, X), {}, ["(4, 5)", "the shape of indices, (4, 2)"]),
        ((X[:, :0], K, X[:, :2]), {}, ["no classes"]),
        ((X, K, X[:, :2]), {"tail": "drop"}, ["'bucket', 'renormalize'"]),
        ((X, K, X[:, :2], "elementwise"), {}, ["reduction must be one of"]),
        ((X, K, X[:, :2]), {"temperature": 0}, ["temperature must be positive"]),
        ((X, K, X[:, :2]), {"mask": T}, ["mask must be booleans"]),
    ],
)
def test_top_k_kl_div(arguments, options, phrases):
    expect(ValueError, ml.top_k_kl_div, arguments, options, phrases)


def test_lazy():
    logits = H @ W.T
    expect(TypeError, ml.lazy, (np.zeros((4, 5)),), {}, ["logits must be an mx.array", "ndarray"])
    expect(ValueError, ml.lazy, (logits[0, 0],), {}, ["shape (..., classes)"])
    expect(ValueError, ml.lazy, (logits,), {"chunk_size": 0}, ["chunk_size must be at least 1"])
    expect(ValueError, ml.lazy, (logits,), {"max_counted": T.sum()}, ["must be an integer"])
    z = ml.lazy(logits)
    expect(ValueError, ml.cross_entropy, (z, [0] * 5), {"axis": 0}, ["axis must be -1", "(4, 5)"])
    expect(ValueError, ml.cross_entropy, (z, T[:3]), {}, ["(3,)", "(4, 5)"])
    expect(ValueError, ml.kl_div, (logits, z), {"axis": None}, ["axis must be -1"])
    expect(ValueError, ml.kl_div, (z, logits[:, :3]), {}, ["(4, 5)", "(4, 3)", "vocabulary"])


def test_mask():
    pair = H, H
    expect(TypeError, ml.kl_div, pair, {"mask": [True] * 4}, ["mask must be an mx.array"])
    expect(ValueError, ml.kl_div, pair, {"mask": mx.ones(4)}, ["not float32", "mask != 0"])
    options = {"mask": H > 0, "space": "logits"}
    expect(ValueError, ml.js_div, pair, options, ["booleans of shape (4,)", "(4, 8)"])


def test_head():
    expect(ValueError, ml.Head, (W,), {"softcap": -1}, ["softcap must be positive"])
    expect(ValueError, ml.Head, (W,), {"logit_scale": 0}, ["logit_scale must be positive"])
    expect(TypeError, ml.Head, (W,), {"bias": [0] * 5}, ["bias must be an mx.array"])
    expect(TypeError, ml.Head, (np.zeros((5, 8)),), {}, ["mx.array or an MLX module", "ndarray"])
    expect(TypeError, ml.linear_token_stats, (H, abs, T), {}, ["head must be an mx.array or"])


NOT_POSITIVE = [0, -1, 1e-50]


@pytest.mark.parametrize(
    "function, name, too_far",
    [
        (ml.cross_entropy, "z_loss", [-1e-4, 1e300]),
        (ml.cross_entropy, "logit_scale", NOT_POSITIVE),
        (ml.cross_entropy, "softcap", NOT_POSITIVE),
        (ml.token_stats, "logit_scale", NOT_POSITIVE),
        (ml.token_stats, "softcap", NOT_POSITIVE),
        (ml.kl_div, "temperature", NOT_POSITIVE),
        (ml.js_div, "temperature", NOT_POSITIVE),
        (ml.js_div, "beta", [-0.1, 1.1]),
    ],
)
def test_a_bad_number_is_named(function, name, too_far):
    takes_labels = function in (ml.cross_entropy, ml.token_stats)
    arguments, options = ((X, T), {}) if takes_labels else ((X, X), {"space": "logits"})
    for value in [*too_far, float("nan"), float("inf"), "1"]:
        phrases = [f"{name} must be", f"not {value!r}"]
        expect(ValueError, function, arguments, {**options, name: value}, phrases)


@pytest.mark.parametrize(
    "function, arguments, phrase",
    [
        (ml.cross_entropy, (np.zeros((4, 5)), T), "logits must be an mx.array, not ndarray"),
        (ml.cross_entropy, (X, None), "targets must be an mx.array, not NoneType"),
        (ml.cross_entropy, (X, T, [1] * 4), "weights must be an mx.array, not list"),
        (ml.kl_div, ([0.0], X), "inputs must be an mx.array, not list"),
        (ml.kl_div, (X, "teacher"), "targets must be an mx.array, not str"),
        (ml.check_targets, (None, 5), "targets must be an mx.array"),
    ],
)
def test_what_is_no_array(function, arguments, phrase):
    expect(TypeError, function, arguments, {}, [phrase, "mx.array()"])


@pytest.mark.parametrize(
    "arguments, phrases",
    [
        (([[0, -100], [5, 9]], 5), ["targets[1, 0] is 5", "end at 4", "2 of 4"]),
        ((7, 5), ["The target is 7"]),
        ((mx.array([2**32]), 5), ["targets[0] is 4294967296"]),
        ((np.array([1, 2**64 - 1], np.uint64), 5), ["targets[1] is 18446744073709551615"]),
        (([0.5], 5), ["integers, not float32"]),
        (([0], 0), ["num_classes must be at least 1, not 0"]),
        (([0], 5.0), ["num_classes must be an integer"]),
    ],
)
def test_check_targets(arguments, phrases):
    expect(ValueError, ml.check_targets, arguments, {}, phrases)


def test_check_targets_passes_what_the_loss_takes():
    assert ml.check_targets([0, 4, -1, -100, 255], 5, ignore_index=255) is None
    assert ml.check_targets([], 5) is None


def test_check_targets_under_compile():
    with pytest.raises(ValueError, match=r"\[check_targets\] Call this outside mx.compile"):
        mx.compile(lambda t: ml.check_targets(t, 5))(T)


def test_an_option_cannot_be_differentiated():
    with pytest.raises(ValueError, match="label_smoothing must be a Python number, not an array"):
        mx.grad(lambda e: ml.cross_entropy(X, T, None, -1, e, "sum"))(mx.array(0.1))


@pytest.mark.parametrize(
    "loss, cure",
    [
        (lambda s: ml.cross_entropy(X, T, logit_scale=s), "Multiply the logits"),
        (lambda s: ml.token_stats(X, T, logit_scale=s).entropy, "Multiply the logits"),
        (lambda s: ml.linear_cross_entropy(H, ml.Head(W, logit_scale=s), T), "the hidden states"),
        (lambda s: ml.kl_div(X, X, space="logits", temperature=s), "Divide the logits"),
    ],
)
def test_a_learned_scale_is_sent_to_the_logits(loss, cure):
    with pytest.raises(ValueError, match=rf"not an array.*{cure}.*item\(\) would silently lose"):
        mx.grad(lambda s: loss(s).sum())(mx.array(2.0))


def test_an_integer_beyond_every_float():
    expect(ValueError, ml.cross_entropy, (X, T), {"z_loss": 10**400}, ["z_loss must be finite"])
    expect(ValueError, ml.kl_div, (X, 10**400), {}, ["targets must be finite"])


def test_a_device_that_cannot_serve():
    if HAS_GPU:
        double = X.astype(mx.float64, stream=mx.cpu)
        expect(ValueError, ml.cross_entropy, (double, T), {}, ["float64", "stream=mx.cpu"])
    else:
        expect(ValueError, ml.cross_entropy, (X, T), {"stream": mx.gpu}, ["gpu", "cannot be used"])


def test_unclear_reference_setting(monkeypatch):
    monkeypatch.setenv("MLX_LOSSES_REFERENCE", "yes")
    with pytest.raises(ValueError, match="MLX_LOSSES_REFERENCE must be 0 or 1, not 'yes'"):
        ml.cross_entropy(X, T)
