"""Skips the rows whose factor is 0, unless a transform differentiates that factor.

MLX traces every argument of a function alike. Only a derivative's own rule learns which of them it
is taken by. So a result that rests on skipping keeps a way to do without, as do its derivatives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import mlx.core as mx

from .. import _core
from .tail import Arrays, Cotangents

# Maps arrays to results. The flag says whether it may skip those rows.
Function: TypeAlias = Callable[[Arrays, bool], Arrays]


@dataclass(frozen=True)
class Speculation:
    factors: frozenset[int]  # Their places among a function's arrays.
    stream: mx.Stream

    def holds(self, differentiated: list[int]) -> bool:
        return self.factors.isdisjoint(differentiated)

    def run(self, function: Function, arrays: Arrays, differentiated: list[int]) -> Arrays:
        """Calls a function that is a derivative by the arrays at these places."""
        if not self.factors or not self.holds(differentiated):
            return function(arrays, not self.factors)

        def backward(
            given: Arrays, cotangents: Cotangents, wanted: list[int], _: _core.ValueState
        ) -> tuple[Arrays, Arrays]:
            def gradients(both: Arrays, skips: bool) -> Arrays:
                def used(own: Arrays) -> Arrays:
                    results = function(own, skips)
                    return [_core.after(results[i], [], False, self.stream) for i in cotangents]

                own, others = both[: len(given)], both[len(given) :]
                return _core.nested_vjp(used, own, wanted, others, self.stream)[1]

            return [], self.run(gradients, [*given, *cotangents.values()], wanted)

        def tangents(given: Arrays, moving: list[int], directions: Arrays) -> Arrays:
            return self.tangents(function, given, moving, directions)

        passes = (lambda given: function(given, True)), backward, tangents
        return _core.two_pass(*passes, False, arrays, self.stream)

    def tangents(
        self, function: Function, arrays: Arrays, moving: list[int], directions: Arrays
    ) -> Arrays:
        def tangents(both: Arrays, skips: bool) -> Arrays:
            own, others = both[: len(arrays)], both[len(arrays) :]
            return _core.nested_jvp(lambda a: function(a, skips), own, moving, others, self.stream)

        return self.run(tangents, [*arrays, *directions], moving)
