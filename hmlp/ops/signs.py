"""Proves the signs of float nodes, for the captured values of this call, and drops the work that they make needless."""

from __future__ import annotations

from collections.abc import Sequence

from hmlp.ops.builder import FALSE
from hmlp.ops.loops import descend, substituted
from hmlp.ops.recorder import Recorder

_NEVER_NEGATIVE = {"absolute", "sqrt", "exp", "exp2", "hypot", "cosh"}


def signs(r: Recorder, roots: Sequence[int]) -> dict[int, int]:
    """1 for each node that is never below 0, -1 for one that is never above, and otherwise 0. Any may be NaN."""
    found: dict[int, int] = {}

    def product(x: int, y: int) -> int:
        return 1 if x == y else found[x] * found[y]

    def common(*each: int) -> int:
        return each[0] if len(set(each)) == 1 else 0

    for node in descend(r.nodes, roots)[0]:
        op, dtype, args, attr = r.nodes[node]
        if dtype.kind != "f":
            found[node] = 0
        elif op in ("const", "param"):
            value = attr if op == "const" else r.values[attr]
            found[node] = 1 if value >= 0 else -1
        elif op in _NEVER_NEGATIVE:
            found[node] = 1
        elif op == "cast":
            found[node] = found[args[0]]
        elif op == "negative":
            found[node] = -found[args[0]]
        elif op == "multiply":
            found[node] = product(*args)
        elif op == "divide":  # A divisor that is never below 0 may still be -0.
            is_plain = r.nodes[args[1]][0] == "param" and r.values[r.nodes[args[1]][3]] != 0
            found[node] = product(*args) if is_plain else 0
        elif op == "fma":
            found[node] = common(product(*args[:2]), found[args[2]])
        elif op in ("add", "select") or (op == "fold" and attr == "add"):
            found[node] = common(found[args[-2]], found[args[-1]])
        else:
            found[node] = 0
    return found


def simplified_by_signs(r: Recorder, roots: Sequence[int]) -> list[int]:
    """The same values, to the bit: exp of a number that is not positive is "bounded", and no square equals -inf."""
    sign = signs(r, roots)

    def is_negative_number(node: int) -> bool:
        return r.nodes[node][0] == "param" and sign[node] < 0 and r.values[r.nodes[node][3]] < 0

    never = {
        node: FALSE
        for node in sign
        if r.nodes[node][0] == "equal" and sign[r.nodes[node][2][0]] > 0 and is_negative_number(r.nodes[node][2][1])
    }
    roots = substituted(r, roots, never)
    sign, at = signs(r, roots), dict[int, int]()
    for node in sign:
        op, dtype, args, attr = r.nodes[node]
        is_bounded = op == "exp" and sign[args[0]] < 0
        at[node] = r.emit(op, dtype, tuple([at[arg] for arg in args]), "bounded" if is_bounded else attr)
    return [at[root] for root in roots]
