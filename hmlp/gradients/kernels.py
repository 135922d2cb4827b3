"""The three kernel functions on tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hmlp.gate.host import leading_axes
from hmlp.gradients import reductions
from hmlp.gradients.calls import Call, Derivative, Layout, Library, is_empty_list
from hmlp.gradients.domains import Place
from hmlp.gradients.drafts import Arrays, Draft, Variable, bound, drafting
from hmlp.gradients.measures import Measured
from hmlp.gradients.metrics import plain_norm
from hmlp.gradients.stages import Score
from hmlp.kernels import functions as plain
from hmlp.kernels.exponents import split_exponent
from hmlp.kernels.registry import KERNELS, Pairs, default_gamma
from hmlp.kernels.weights import checked_weights, per_row
from hmlp.ops.algebra import prepare_op
from hmlp.ops.derivatives.rules import bounded_exp
from hmlp.ops.graph import Op
from hmlp.pairs.metric import Choice
from hmlp.pairs.names import parameters
from hmlp.pairs.points import working_dtype


def kernel_matrix(
    library: Library, X: Any, Y: Any = None, kernel: Choice = "rbf", *, boxsize: Any = None, **params: Any
) -> Any:
    if is_empty_list(X, Y):
        return []
    K = _Kernel(call := Call(library), X, Y, kernel, params, boxsize)
    layout, result = K.layout, K.without_points(call, plain.kernel_matrix)

    def differentiate(cotangents: Sequence[Any], _: Any) -> Derivative:
        function = lambda d, place: [K.value(d, place, result.dtype)]
        return reductions.of_matrix(layout, layout.pairs(), function, cotangents)

    matrix = call.output(layout.matrix_shape, result.dtype)
    compute = lambda arrays: [K.computed(plain.kernel_matrix, arrays, out=layout.out(arrays, matrix, result.dtype))]
    return layout.by_pairs(*call.results([matrix], compute, differentiate))


def kernel_sum(
    library: Library,
    X: Any,
    Y: Any = None,
    weights: Any = None,
    kernel: Choice = "rbf",
    *,
    log_weights: Any = None,
    normalize: bool = False,
    exclude_self: bool = False,
    mask: Any = None,
    blocks: Any = None,
    boxsize: Any = None,
    **params: Any,
) -> Any:
    if is_empty_list(X, Y):
        return []
    K = _Kernel(call := Call(library), X, Y, kernel, params, boxsize, weights=weights, log_weights=log_weights)
    layout, mask, empty = K.layout, call.mask(mask), K.without_points(call, plain.kernel_sum)
    blocks = call.blocks(blocks)
    pairs, result = layout.pairs(mask, blocks), call.output((layout.batch.rows, *empty.shape[1:]), empty.dtype)
    checked_weights(layout.x.none(), layout.y.none(), None, None, exclude_self, layout.batch)

    def compute(arrays: Arrays) -> list[np.ndarray]:
        options = {"normalize": normalize, "exclude_self": exclude_self, "blocks": blocks}
        return [K.computed(plain.kernel_sum, arrays, mask=mask and bound(mask, arrays), **options)]

    def differentiate(cotangents: Sequence[Any], _: Any) -> Derivative:
        (cotangent,), kept = cotangents, layout.pairs(_without_self(mask), blocks) if exclude_self else pairs
        if normalize:
            function = lambda d, place: (K.score(d, place, empty.dtype), K.weight(d, place, empty.dtype))
            return reductions.of_mean(kept, function, cotangent, result, None) if K.has("weights") else Derivative()

        def loss(d: Draft, place: Place) -> Any:
            weighted = reductions.dot(d, cotangent, [place.row], K.weight(d, place, empty.dtype))
            if not K.has("log_weights"):
                return weighted * K.value(d, place, empty.dtype)
            score = K.score(d, place, empty.dtype)
            return np.where(score.is_live(), weighted * score.term(), 0)

        return reductions.loss_of(kept, loss)

    return layout.by_rows(*call.results([result], compute, differentiate, kept=(0,) if normalize else ()))


def kernel_logsumexp(
    library: Library,
    X: Any,
    Y: Any = None,
    log_weights: Any = None,
    kernel: Choice = "rbf",
    *,
    mask: Any = None,
    boxsize: Any = None,
    **params: Any,
) -> Any:
    if is_empty_list(X, Y):
        return []
    K = _Kernel(call := Call(library), X, Y, kernel, params, boxsize, log_weights=log_weights)
    layout, mask, dtype = K.layout, call.mask(mask), K.without_points(call, plain.kernel_logsumexp).dtype
    result = call.output([layout.batch.rows], dtype)

    def differentiate(cotangents: Sequence[Any], _: Any) -> Derivative:
        return reductions.of_logsumexp(
            layout.pairs(mask), lambda d, place: K.score(d, place, dtype), cotangents[0], result
        )

    compute = lambda arrays: [K.computed(plain.kernel_logsumexp, arrays, mask=mask and bound(mask, arrays))]
    return layout.by_rows(*call.results([result], compute, differentiate, kept=(0,)))


def _without_self(mask: Op | None) -> Op:
    with drafting() as d:
        differs = d.input("i") != d.input("j")
        return d.op([differs if mask is None else differs & d.include(mask)[0]])


class _Kernel:
    """`columns` are the arguments that have a value for each row of Y."""

    def __init__(
        self, call: Call, X: Any, Y: Any, kernel: Any, params: Mapping[str, Any], boxsize: Any, **columns: Any
    ) -> None:
        self.layout, params = Layout(call, X, Y), dict(params)
        if isinstance(kernel, str) and leading_axes(params.get("gamma")):
            columns["gamma"] = params.pop("gamma")
        self._columns = {name: self._joined(call, name, x) for name, x in columns.items() if x is not None}
        self._measured = Measured(call, self.layout, kernel, params, boxsize, "kernel")

    def has(self, name: str) -> bool:
        return name in self._columns

    def _joined(self, call: Call, name: str, given: Any) -> Variable:
        """End to end, as the points of Y are."""
        Y, xp = self.layout.y, call.library.xp
        phantom = lambda tensor: call.described(tensor).phantom()
        checked = lambda x: per_row(x, name, Y.flat.phantom(), self.layout.batch, columns=name == "weights").shape
        if Y.side.is_ragged and hasattr(given, "__len__"):
            members = [call.tensor(member, f"{name}[{n}]") for n, member in enumerate(given)]
            checked(list(map(phantom, members)))
            return call.variable(call.joined(members))
        tensor = call.tensor(given, name)
        shape = checked(phantom(tensor))
        if Y.side.shape:
            tensor = xp.broadcast_to(tensor, (*Y.side.shape, Y.side.size, *shape[1:])).reshape(shape)
        return call.variable(tensor)

    def without_points(self, call: Call, function: Callable[..., Any]) -> np.ndarray:
        """That call checks the arguments, and shows the result's dtype and columns."""
        kernel, keywords = self._measured.arguments(call.phantoms())
        keywords |= {name: x.phantom()[:0] for name, x in self._columns.items()}
        return function(self.layout.x.none(), self.layout.y.none(), kernel=kernel, **keywords)

    def computed(self, function: Callable[..., Any], arrays: Arrays, **options: Any) -> np.ndarray:
        kernel, keywords = self._measured.arguments(arrays)
        keywords |= {name: self.layout.y.restored(arrays[x]) for name, x in self._columns.items()}
        return self.layout.flat(function(*self.layout.points(arrays), kernel=kernel, **keywords, **options))

    def _column(self, d: Draft, place: Place, name: str, dtype: np.dtype) -> Any:
        variable = self._columns[name]
        value = d.load(variable, self.layout.line_of_y(d, place), *d.indices(variable.shape[1:]))
        return value.astype(np.promote_types(dtype, np.complex64) if variable.dtype.kind == "c" else dtype)

    def _working(self, dtype: np.dtype) -> np.dtype:
        """For a result of that dtype."""
        return working_dtype(np.finfo(dtype if dtype.kind in "fc" else float).dtype, self.layout.x.width)

    def weight(self, d: Draft, place: Place, dtype: np.dtype) -> Any:
        return self._column(d, place, "weights", self._working(dtype)) if self.has("weights") else 1

    def value(self, d: Draft, place: Place, dtype: np.dtype) -> Any:
        if not self._measured.is_named:
            return self.layout.members(d, self._measured.users_function(), place)[0]
        factor, exponent = self._built_in(d, place, self._working(dtype))
        if exponent is None:
            return factor
        return bounded_exp(exponent) if factor is None else factor * bounded_exp(exponent)

    def score(self, d: Draft, place: Place, dtype: np.dtype) -> Score:
        """The same with its exponent apart, and with the log weight."""
        dtype = self._working(dtype)
        if self._measured.is_named:
            factor, exponent = self._built_in(d, place, dtype)
        else:
            function = self._measured.users_function()
            factor, exponent, *_ = *self.layout.members(d, split_exponent(function) or function, place), None
        offset = self._column(d, place, "log_weights", dtype) if self.has("log_weights") else None
        return Score(d.number(0, dtype) if exponent is None else exponent.astype(dtype), offset, factor)

    def _built_in(self, d: Draft, place: Place, dtype: np.dtype) -> list[Any]:
        """The factor and the exponent. Either may be None."""
        definition = KERNELS.find(self._measured.choice)
        params = parameters(definition) | self._measured.params
        if "gamma" in params and params["gamma"] is None:
            params["gamma"] = default_gamma(definition, self.layout.x.width)
        for name in params.keys() & {"gamma", "coef0"}:
            params[name] = d.load(x) if type(x := params[name]) is Variable else d.number(x, np.float64)
        if self.has("gamma"):
            params["gamma"] = self._column(d, place, "gamma", dtype)
        metric, scale, offset, *profiles = definition(
            _NoPoints(np.empty((0, 0)), np.empty((0, 0)), dtype, False), **params
        )
        (s,) = self.layout.members(d, self._measured.built_in_function(metric.__name__, {}, dtype, plain_norm), place)
        s = s if scale is None else scale.astype(dtype) * s
        s = s if offset is None else s + offset.astype(dtype)
        return [profile and d.include(prepare_op(profile, [dtype]), {"x0": s})[0] for profile in profiles]


class _NoPoints(Pairs):
    """A kernel's definition gives these the parts that it is made of."""

    def kernel(
        self, metric: Any, scale: Any = None, offset: Any = None, *, factor: Any = None, exponent: Any = None
    ) -> Any:
        return metric, scale, offset, factor, exponent
