"""From each token's comparison to the figures of a report."""

from typing import Any, TypeAlias

import numpy as np

from ..._accuracy import Array
from .text import Windows

# The fields of `compare`, each of shape (windows, counted tokens).
Fields: TypeAlias = dict[str, Array]

PERCENTILES = {"min": 0, "p0.1": 0.1, "p1": 1, "p5": 5, "p10": 10, "p25": 25, "median": 50}
PERCENTILES |= {"p75": 75, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}
_WORST_TOKENS, _TOKENS_SHOWN_BEFORE = 5, 12


@np.errstate(all="ignore")
def summarize(fields: Fields, windows: Windows) -> dict[str, Any]:
    """Returns the figures of one model, as they go into the JSON file."""
    own, theirs = fields["log_prob"], fields["reference_log_prob"]
    change = np.exp(own) - np.exp(theirs)
    same_top = (fields["prediction"] == fields["reference_prediction"]) & (
        fields["prediction"] >= 0
    )
    return {
        "chunks": len(own),
        "context": windows.tokens.shape[1],
        "tokens": own.size,
        "start_token": None if windows.start_token is None else windows.decode(windows.start_token),
        **_exp_of_mean("perplexity", -own),
        **_exp_of_mean("reference_perplexity", -theirs),
        **_exp_of_mean("perplexity_ratio", theirs - own),
        "kl": _distribution(fields["kl"]),
        "probability_change": _distribution(change) | {"rms": np.sqrt(np.mean(change**2))},
        "same_top": same_top.mean(),
        "same_top_error": _error(same_top),
        "worst": _worst_tokens(fields, windows),
    }


def _error(values: Array) -> float:
    """Returns the standard error of the mean, clustered by window. One window gives NaN.

    The tokens of a window share a topic. Taking them for independent would make it too small.
    """
    means = values.mean(axis=1)
    return float(means.std(ddof=1) / np.sqrt(len(means))) if len(means) > 1 else np.nan


def _exp_of_mean(name: str, logs: Array) -> dict[str, float]:
    value = np.exp(logs.mean())
    return {name: value, f"{name}_error": value * _error(logs)}


def _distribution(values: Array) -> dict[str, float]:
    percentiles = dict(
        zip(PERCENTILES, np.percentile(values, [*PERCENTILES.values()]), strict=True)
    )
    # Interpolation would turn an infinite maximum into NaN.
    return {"mean": values.mean(), "error": _error(values), **percentiles, "max": values.max()}


def _worst_tokens(fields: Fields, windows: Windows) -> list[dict[str, Any]]:
    worst = np.argsort(fields["kl"], axis=None)[::-1][:_WORST_TOKENS]
    entries = []
    for window, column in zip(*np.unravel_index(worst, fields["kl"].shape), strict=True):
        tokens, end = windows.tokens[window], windows.start + column + 1
        entries.append(
            {
                "kl": fields["kl"][window, column],
                "chunk": int(window),
                "position": int(end),
                "before": windows.decode(tokens[max(end - _TOKENS_SHOWN_BEFORE, 0) : end]),
                "token": windows.decode(tokens[end]),
                "prediction": windows.decode(fields["prediction"][window, column]),
                "reference_prediction": windows.decode(
                    fields["reference_prediction"][window, column]
                ),
            }
        )
    return entries
