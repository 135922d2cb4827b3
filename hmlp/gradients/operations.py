"""The one differentiable thing that an adapter has to know: arrays in, arrays out, and a pullback."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.gate.outputs import allocate_full
from hmlp.gate.overlap import may_overlap
from hmlp.gradients.drafts import Arrays, Variable
from hmlp.gradients.signatures import signature
from hmlp.gradients.stages import Gradients, Shares, Stage, depending, reversed_stages
from hmlp.reuse import reusing

_MOST_PULLBACKS = 128

Apply = Callable[["Operation", Sequence[Any]], Sequence[Any]]  # Runs an operation on a library's tensors.


@dataclass(frozen=True, eq=False)
class Operation:
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    compute: Callable[[Arrays], Sequence[Any]]  # It may find arrays under the outputs, and write results into them.
    # Gives the stages that extend the gradients from the outputs to the wanted inputs.
    reverse: Callable[[set[Variable], Gradients], list[Stage]]
    kept: tuple[int, ...] = ()  # The outputs that those stages may read.
    inert: frozenset[Variable] = frozenset()  # Inputs that only say how to compute, and have no derivative.
    # Its name in a compiled graph. It is random, so that no graph from a disk cache can name it by accident.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def run(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """New arrays in C order, on the host."""
        results = self.compute(dict(zip(self.inputs, values, strict=True)))
        with np.errstate(over="ignore"):
            return [
                np.require(result, out.dtype, ["C", "W"]).reshape(out.shape)
                for result, out in zip(results, self.outputs, strict=True)
            ]

    def fill(self, values: Sequence[Array], buffers: Sequence[Array]) -> None:
        """The same into arrays for the outputs, which are in C order. All lie on one device, of either kind."""
        arrays = dict(zip([*self.inputs, *self.outputs], [*values, *buffers], strict=True))
        for buffer, result in zip(buffers, self.compute(arrays), strict=True):
            if not may_overlap(buffer, result):
                with np.errstate(over="ignore"):
                    buffer[...] = result.reshape(buffer.shape)

    def pullback(
        self, apply: Apply, saved: Sequence[Any], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        """The gradient by each input that is `wanted`, and None for the others.

        `saved` has the inputs and then the kept outputs. An output without a cotangent has None.
        """
        is_given = tuple(
            [x is not None and out.dtype.kind in "fc" for out, x in zip(self.outputs, cotangents, strict=True)]
        )
        sought = tuple([n for n, x in enumerate(self.inputs) if wanted[n] and x not in self.inert])
        if not (any(is_given) and sought):
            return [None] * len(self.inputs)
        key, tensors = (self._signature, is_given, sought), [*saved, *compress(cotangents, is_given)]
        operation, places = _pullbacks.get(key) or self._derived(is_given, sought)
        if self._signature:
            if len(_pullbacks) >= _MOST_PULLBACKS:
                _pullbacks.clear()
            _pullbacks[key] = operation, places
        found = dict(zip(sought, apply(operation, [tensors[n] for n in places]), strict=True))
        return [found.get(n) for n in range(len(self.inputs))]

    @cached_property
    def _signature(self) -> bytes | None:
        return signature((self.inputs, self.outputs, self.kept, self.reverse))

    def _derived(self, is_given: Sequence[bool], sought: Sequence[int]) -> tuple[Operation, list[int]]:
        """The pullback, and the places of its inputs among the saved arrays and then the given cotangents."""
        gradients = {out: Variable(out.shape, out.dtype) for out in compress(self.outputs, is_given)}
        given = [*self.inputs, *[self.outputs[n] for n in self.kept], *gradients.values()]
        wanted = [self.inputs[n] for n in sought]
        stages = self.reverse(set(wanted), gradients)
        operation = _of_stages(stages, given, {x: gradients.get(x) for x in wanted}, self._signature is not None)
        return operation, list(map(given.index, operation.inputs))


_pullbacks: dict[Any, tuple[Operation, list[int]]] = {}


def _of_stages(
    stages: Sequence[Stage], given: Sequence[Variable], results: dict[Variable, Variable | None], is_kept: bool
) -> Operation:
    """Each key of `results` gets an output like it, from the variable that goes with it, or else of zeros.

    One that `is_kept` will run again, and may then be replayed.
    """
    needed, kept = {x for x in results.values() if x}, list[Stage]()
    for stage in reversed(stages):
        if not needed.isdisjoint(stage.writes) or stage.is_check:
            kept.insert(0, stage)
            needed |= stage.reads
    outputs = {Variable(like.shape, like.dtype): source for like, source in results.items()}

    inputs = tuple([x for x in given if x in needed or x in results])  # Its outputs then follow those under `vmap`.

    def of_values(*values: np.ndarray) -> list[np.ndarray]:
        arrays = dict(zip(inputs, values, strict=True))
        zeros = lambda x: allocate_full(x.shape, 0, x.dtype, like=values[0])
        for stage in kept:
            arrays |= {x: zeros(x) for x in stage.reads - arrays.keys()}
            stage.run(arrays)
        return [arrays[x] if x in arrays else zeros(out) for out, x in outputs.items()]

    def reverse(wanted: set[Variable], gradients: Gradients) -> list[Stage]:
        gradients |= {source: gradients[out] for out, source in outputs.items() if source and out in gradients}
        return [*kept, *reversed_stages(kept, depending(kept, wanted), gradients)]

    hints = frozenset(stage.hint for stage in kept if isinstance(stage, Shares) and stage.hint)
    run = reusing(of_values) if is_kept else of_values
    return Operation(inputs, tuple(outputs), lambda arrays: run(*[arrays[x] for x in inputs]), reverse, inert=hints)
