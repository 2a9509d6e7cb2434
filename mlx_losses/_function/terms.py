"""Finds what a function computes row by row from its heads."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import mlx.core as mx

from .. import _core
from .._lazy.obstacles import NoHead, in_the_way
from .._lazy.reader import Part, Reader
from .._lazy.row_ops import REDUCTIONS
from .._lazy.rows import count_rows, slices_of
from .masks import Mask, Masks, both, either, named

# Maps an array to a later one, as the function does.
Step = Callable[[mx.array], mx.array]

_MOVES = {"Slice", "Transpose", "Gather"}
# An array stops being like the logits where it is this many times smaller.
_NARROWING = 4


@dataclass
class Term:
    """A few numbers for each token, which the driver is to compute."""

    array: mx.array
    parts: list[Part]
    mask: Mask | None  # Of the elements that anything needs.
    # The function's arrays that are made from it by linear steps, each with those steps.
    uses: list[tuple[mx.array, list[Step]]] = field(default_factory=list)


class NeedsWhole(Exception):
    """An op cannot run in chunks, and so needs all the logits of these heads."""

    def __init__(self, reason: NoHead, heads: set[int]) -> None:
        self.reason, self.heads = reason, heads


class Finder:
    """Walks down from a function's results, and stops at each array that the reader can read."""

    def __init__(
        self, results: list[mx.array], heads: list[mx.array], after: list[mx.array]
    ) -> None:
        """`after` has the heads and all that depends on them, each after its inputs."""
        self._results, self._heads = results, heads
        self._after = {_core.identity(x) for x in after}
        # For each array that is like logits, the heads whose size it has kept.
        self._wide: dict[int, set[int]] = {key: {key} for key in map(_core.identity, heads)}
        self._most_rows = max(map(count_rows, heads))
        most_size = max(self._most_rows, *(x.size // _NARROWING for x in heads))
        for x in after:
            for source in filter(self._is_wide, _core.inputs_of(x)):
                if _NARROWING * x.size > source.size and x.size > count_rows(source):
                    own = self._wide.setdefault(_core.identity(x), set())
                    own.update(self._wide[_core.identity(source)])
                    most_size = max(most_size, count_rows(x) * (x.shape[-1] > 1))
        self.reader = Reader(max(x.shape[-1] for x in heads), heads, explores=False)
        self.masks = Masks(self._depends, most_size)
        self._terms: dict[int, Term] = {}
        self._row_reductions: list[mx.array] = []  # The first halves of those over tokens too.

    def find(self) -> list[Term]:
        """Returns the terms, or raises `NeedsWhole`. Logits that are only returned stay lazy."""
        left = [x for x in self._results if self._depends(x) and not self._is_wide(x)]
        seen: set[int] = set()
        while left:
            if (key := _core.identity(x := left.pop())) in seen:
                continue
            seen.add(key)
            # MLX's transforms look for a stop of the gradient among the results, so it must stay.
            may_replace = _name(x) != "StopGradient" and not _core.has_siblings(x)
            if (unread := self._read(x) if may_replace else x) is None:
                continue
            x = unread
            inputs = [a for a in _core.inputs_of(x) if self._depends(a)]
            if any(map(self._is_wide, inputs)):
                raise self._obstacle(x)
            if _name(x) == "CustomTransforms" and all(_name(a) == "StopGradient" for a in inputs):
                # Its gradient calls the function again, and that would have the head in it.
                raise NeedsWhole(in_the_way(x), self._heads_under(x))
            left += inputs
        return list(self._terms.values())

    def _depends(self, x: mx.array) -> bool:
        return _core.identity(x) in self._after

    def _is_wide(self, x: mx.array) -> bool:
        return _core.identity(x) in self._wide

    def _heads_under(self, x: mx.array) -> set[int]:
        under = set(map(_core.identity, _core.ops_after(self._heads, [x])))
        return under.intersection(map(_core.identity, self._heads))

    def _obstacle(self, top: mx.array) -> NeedsWhole:
        """Finds the first op up to `top` that takes logits, and cannot be read."""
        for x in _core.ops_after(self._heads, [top]):
            wide = [self._wide.get(_core.identity(a), set()) for a in _core.inputs_of(x)]
            if any(wide) and not self._parts(x):
                break
        return NeedsWhole(in_the_way(x), set().union(*wide))

    def _parts(self, x: mx.array) -> list[Part] | None:
        # Taken for flat, several numbers of each token would repeat its row of the matmul.
        for is_flat in (True, False) if x.size <= self._most_rows else (False, True):
            with suppress(NoHead):
                return self.reader.read_parts(x, is_flat or not x.ndim)
        return None

    def _read(self, use: mx.array) -> mx.array | None:
        """Notes `use` as that of a term. If it is none, returns where the search goes on."""
        # Linear steps stay outside the chunks: they go into the cotangent, and show the masks.
        chain: list[tuple[mx.array, list[Step], Mask | None]] = [(use, [], None)]
        while found := self._step_under(*chain[-1]):
            # A factor that may be differentiated can skip rows only from inside the chunks.
            if found[2] and found[2].factors:
                if self._note(use, *chain[-1]):
                    return None
                found = *found[:2], found[2].certain
            chain.append(found)
        deepest = chain[-1][0]
        # A gather along the classes can be read only together with its views.
        for tried in chain[::-1] if _name(deepest) == "Gather" else chain[-1:]:
            if self._note(use, *tried):
                return None
        return chain[-2][0] if any(deepest is x for x in self._row_reductions) else deepest

    def _note(self, use: mx.array, x: mx.array, steps: list[Step], mask: Mask | None) -> bool:
        """Notes that `use` is made from the term `x` by these steps, if `x` can be read."""
        key, mask = _core.identity(x), both(mask, self.masks.nonzero(x))
        if term := self._terms.get(key):
            term.mask = either(term.mask, mask)
        elif parts := self._parts(x):
            term = self._terms[key] = Term(x, parts, mask)
        else:
            return False
        term.uses.append((use, steps[::-1]))
        return True

    def _step_under(
        self, x: mx.array, steps: list[Step], mask: Mask | None
    ) -> tuple[mx.array, list[Step], Mask | None] | None:
        """Goes down through one op that is linear in its only input from a head."""
        op, inputs = _core.op_of(x), _core.inputs_of(x)
        places = [i for i, a in enumerate(inputs) if self._depends(a)]
        if op is None or len(places) != 1 or _core.has_siblings(x):
            return None
        name, (place,), source = op.name, places, inputs[places[0]]

        def step(new: mx.array) -> mx.array:
            # Under vmap, these two change their primitive, so each node needs its own.
            if op.is_reshape or name == "Transpose":
                return (
                    new.reshape(x.shape) if op.is_reshape else new.transpose(op.settings()["axes"])
                )
            return op.apply([*inputs[:place], new, *inputs[place + 1 :]], x.shape)

        if self._is_wide(source):
            if name in REDUCTIONS and x.shape[-1] == 1 and x.shape[:-1] != source.shape[:-1]:
                self._row_reductions.append(by_row := REDUCTIONS[name](source, -1, True))
                self._after.add(_core.identity(by_row))
                return by_row, [*steps, step], None
            return None
        if name == "Multiply":
            mask = both(mask, self.masks.nonzero(inputs[1 - place]))
        elif name == "Select" and place:
            mask = both(mask, self.masks.condition(inputs[0], holds=place == 1))
        elif op.is_reshape:
            mask = mask and mask.map(lambda a: mx.broadcast_to(a, x.shape).reshape(source.shape))
        elif name in _MOVES and not place:
            return source, [*steps, step], _moved_back(mask, x, op, inputs)
        elif name not in ("AsType", "Negative") and not (name == "Divide" and not place):
            return None
        return source, [*steps, step], mask


def _moved_back(
    mask: Mask | None, x: mx.array, op: _core.Op, inputs: list[mx.array]
) -> Mask | None:
    """Marks the elements of a slice's, a gather's or a transposition's input that are needed."""
    if op.name == "Gather":
        return None
    counted = mx.broadcast_to(mask.counted if mask else mx.array(True), x.shape)
    key, settings = mask.conditions if mask else named(), op.settings()
    if op.name == "Transpose":
        back = sorted(range(x.ndim), key=settings["axes"].__getitem__)
        return mask and Mask(counted.transpose(back), key)
    whole = mx.zeros(inputs[0].shape, mx.bool_)
    whole[tuple(slices_of(x.shape, **settings))] = counted
    return Mask(whole, named(key, x.shape, repr(settings)))


def _name(x: mx.array) -> str:
    return op.name if (op := _core.op_of(x)) else ""
