"""Finds metrics and kernels by name, and checks the names of their parameters."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

Definition = TypeVar("Definition", bound=Callable[..., Any])

# What other libraries call them. These are not accepted, as some differ by a sign, an offset or a scale.
_KNOWN_ELSEWHERE = {
    "tanimoto": "jaccard",
    "iou": "jaccard",
    "sorensen": "dice",
    "pearson": "correlation",
    "angular": "cosine",
    "infinity": "chebyshev",
    "linf": "chebyshev",
    "dot": "inner_product",
    "ip": "inner_product",
    "gauss": "rbf",
    "gaussian": "rbf",
    "tanh": "sigmoid",
    "biweight": "quartic",
}
_LEAST_LIKENESS = 0.75  # A slip of the finger passes. Another name with a part in common does not.


class Registry(dict[str, Callable[..., Any]]):
    """The functions that define the built-in metrics, or kernels, under their names in lower case."""

    def __init__(self, noun: str) -> None:
        self.noun = noun

    def register(self, *aliases: str) -> Callable[[Definition], Definition]:
        """A decorator that enters a function under its own name and the aliases."""

        def enter(definition: Definition) -> Definition:
            self.update(dict.fromkeys((definition.__name__, *aliases), definition))
            return definition

        return enter

    def find(self, name: str, params: Iterable[str] = ()) -> Callable[..., Any]:
        """The definition of a name in any case, which must take all these parameters."""
        definition = self.get(name.lower())
        if definition is None:
            names = ", ".join(sorted({each.__name__ for each in self.values()}))
            raise ValueError(f"unknown {self.noun} {name!r}{self._suggestion(name)}; the {self.noun}s are {names}")
        for parameter in params:
            if parameter not in parameters(definition):
                takes = ", ".join(parameters(definition)) or "none"
                raise TypeError(f"the {self.noun} {name!r} has no parameter {parameter!r}; it takes {takes}")
        return definition

    def _suggestion(self, name: str) -> str:
        meanings = {other: ours for other, ours in _KNOWN_ELSEWHERE.items() if ours in self}
        matches = difflib.get_close_matches(name.lower(), [*self, *meanings], 1, _LEAST_LIKENESS)
        return f" (did you mean {meanings.get(matches[0], matches[0])!r}?)" if matches else ""


@cache
def parameters(definition: Callable[..., Any]) -> dict[str, Any]:
    """What a user may pass, with the defaults: all of a definition's arguments but the first."""
    _, *others = inspect.signature(definition).parameters.values()
    return {parameter.name: parameter.default for parameter in others}
