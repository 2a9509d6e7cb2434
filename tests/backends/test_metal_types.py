"""The text that the extension hands to Metal obeys Metal's rules, as far as Clang can tell."""

import mlx.core as mx
import pytest

from mlx_losses import _core

from support.metal_rules import faults, kernel_parameters
from support.skips import linux_only

pytestmark = [linux_only, pytest.mark.slow]

VARIANTS = {variant.name(): variant for variant in _core.gpu_variants()}
SOURCE = VARIANTS["mlx_losses_kl_logits_bfloat16_float32"].metal_source()
A_FUNCTION_BODY = "    const bool runs = needed && is_due();"


def is_checked(variant):
    """Picks each kernel in every type, and one in mixed types and on both paths."""
    has_one_type = (variant.target_type or variant.input_type) == variant.input_type
    is_usual = not variant.is_fast_path and has_one_type
    return is_usual or (variant.kernel == "kl_probs" and variant.input_type == mx.bfloat16)


@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if is_checked(v)])
def test_variant(name):
    assert faults(VARIANTS[name].metal_source()) == []


def test_metal_and_cuda_take_their_buffers_in_one_order():
    buffers = {int(p.index): p.name for p in kernel_parameters(SOURCE) if p.attribute == "buffer"}
    *names, _head, _tail = _core.Variant.cuda_inputs()
    assert buffers == dict(enumerate([*names, "params"]))


@pytest.mark.parametrize(
    "right, wrong, complaint",
    [
        ("void store(device T* to", "void store(T* to", "address space"),
        ("<device Words<T>*>(from", "<Words<T>*>(from", "a cast has no address space"),
        ("threadgroup Result* results", "Result* results", "results has no address space"),
        ("threadgroup Result* results", "device Result* results", "cannot initialize"),
        (
            "z_loss_of(Softmax softmax",
            "z_loss_of(Softmax& softmax",
            "cannot initialize object parameter",
        ),
        ("void next() thread", "void next()", "next has no address space"),
        ("static_cast<T>(values.at[i])", "values.at[i]", "bfloat is implicit"),
        ("metal::precise::log(x)", "metal::precise::log1p(x)", "no member named 'log1p'"),
        ("metal::precise::fmax(a, b)", "metal::max(a, b)", "no member named 'max'"),
        ("return metal::precise::fabs(x);", "return x < 0 ? abs(-x) : x;", "recursive"),
        (A_FUNCTION_BODY, A_FUNCTION_BODY + " (void)[] {};", "lambdas"),
        (A_FUNCTION_BODY, A_FUNCTION_BODY + " double wide;", "lacks double"),
        (A_FUNCTION_BODY, A_FUNCTION_BODY + " threadgroup float own[4];", "threadgroup variable"),
        ("// A Pack is", "// A \N{EN DASH} Pack is", "ASCII"),
        ("Params& params [[", "Params params [[", "params is passed by value"),
        ("uint3 position", "uint position", "mix scalar and vector"),
        ("[[buffer(5)]]", "[[buffer(4)]]", "bound twice"),
        ("[[buffer(5)]]", "[[buffer(31)]]", "past the last buffer"),
        ("[[thread_position_in_threadgroup]]", "", "no known attribute"),
    ],
)
def test_a_fault_is_caught(right, wrong, complaint):
    assert right in SOURCE
    assert complaint in "\n".join(faults(SOURCE.replace(right, wrong)))
