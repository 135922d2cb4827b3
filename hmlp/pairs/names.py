"""What to tell a user who asks for a metric or a kernel that does not exist."""

from __future__ import annotations

import difflib
from collections.abc import Collection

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


def suggestion(name: str, known: Collection[str]) -> str:
    """A remark such as " (did you mean 'cosine'?)", or nothing."""
    meanings = {other: own for other, own in _KNOWN_ELSEWHERE.items() if own in known} | {own: own for own in known}
    matches = difflib.get_close_matches(name.lower(), meanings, 1, _LEAST_LIKENESS)
    return f" (did you mean {meanings[matches[0]]!r}?)" if matches else ""
