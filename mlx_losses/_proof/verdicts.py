"""Says whether a part may be used: from memory, else from the disk, else after a trial."""

import threading
import warnings
from collections.abc import Iterable

import mlx.core as mx

from .. import _settings
from . import parts, store
from .parts import Part
from .store import Verdict

REPORT = "Please report the output of `mlx_losses check` in the issue tracker of mlx-losses."

_answers: dict[Part, bool] = {}
_verdicts: dict[Part, Verdict] = {}  # Some have not been asked for, and so have not warned yet.
_lock = threading.RLock()
_is_in_trial = False


def is_sound(device: str, name: str) -> bool:
    """Says whether a part works on a device. If not, the first answer comes with a warning."""
    part = Part(device, name)
    if (answer := _answers.get(part)) is not None or _is_in_trial:
        return bool(answer)
    with _lock:
        if part not in _answers:
            _decide(part)
    return _answers.get(part, False)


def assume(sound: Iterable[Part]) -> None:
    """Makes this process one of a trial, in which every other part is off."""
    global _is_in_trial
    _is_in_trial = True
    _answers.clear()
    _answers.update(dict.fromkeys(sound, True))


def _decide(part: Part) -> None:
    verdict = _find(part) or _try(part)
    if verdict is None:
        return
    _answers[part] = verdict.fault is None
    if verdict.fault is not None:
        what, instead = part.describe()
        device = "GPU" if parts.find_device(part.device).type == mx.gpu else "CPU"
        _warn(f"On this {device}, {what} failed its check, and is switched off. {instead}", verdict)


def _find(part: Part) -> Verdict | None:
    return _verdicts.get(part) or store.load(part)


def _try(part: Part) -> Verdict | None:
    """Tries a part. The same child tries those that most calls need, which saves starting more."""
    from . import trial  # Most processes never need it.

    for_kernels = parts.FOR_KERNELS if _settings.use_kernels() else ()
    names = [*for_kernels, *parts.FOR_CHUNKS]
    wanted = [Part(part.device, name) for name in names]
    found = {one: _find(one) for one in (wanted if part in wanted else [part, *wanted])}
    sound = [one for one, verdict in found.items() if verdict and verdict.fault is None]
    try:
        new = trial.hold([one for one, verdict in found.items() if not verdict], sound)
    except trial.CannotStart as reason:
        assume([one for one, answer in _answers.items() if answer])
        problem = "No process could be started to check the kernels and the chunks, so they are off"
        _warn(f"{problem}. Losses take more time and memory", Verdict(str(reason)))
        return None
    for one, verdict in new.items():
        store.save(one, verdict)
    _verdicts.update(new)
    # Another process may have tried it meanwhile.
    return new.get(part) or found[part]


def _warn(problem: str, verdict: Verdict) -> None:
    message = f"[mlx_losses] {problem}; the results are right. {REPORT} The fault:\n{verdict.fault}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
