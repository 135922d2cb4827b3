"""Randomly composed functions against PyTorch's own autograd, which runs the same source on each pair in turn."""

import os
import random

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hmlp
import hmlp.torch as ht
from tests.support.gradients import assert_same_gradients, tensors
from tests.support.problems import blockings

SCALARS = """({s} + {s}); ({s} * {s}); ({s} / (1 + {s} ** 2)); torch.tanh({s}); torch.exp(-abs({s})); torch.cos({s})
    torch.log1p({s} ** 2); torch.where({s} > 0.6, {s}, {s}); torch.maximum({s}, {s} + 0.01); ({v} @ {v}); {v}.sum()
    {v}.mean(); torch.linalg.norm({v} + 0.1); {v}.amax(); torch.tanh({v}).prod(); {v}[1]; {v}[1:].sum()"""
VECTORS = """({v} - {v}); ({v} * {v}); ({s} * {v}); torch.sin({v}); (M @ {v}); ({v} @ M); ({v} - {s})
    torch.where({v} > 0.5, {v}, {v}); ({v} / torch.sqrt(1 + {s} ** 2))"""
TEMPLATES = {
    kind: [x.strip() for x in text.replace("\n", ";").split(";")] for kind, text in (("s", SCALARS), ("v", VECTORS))
}
LEAVES = {"s": ["g", "w[j]", "w[i]", "B[i, j]", "x[0]", "(x @ y)"], "v": ["x", "y", "(x - y)", "V[j]", "V[i]", "M[0]"]}
DENSE = {
    "sum": lambda values, live: torch.where(live, values, 0).sum(1),
    "max": lambda values, live: torch.where(live, values, -torch.inf).max(1).values,
    "logsumexp": lambda values, live: torch.where(live, values, -torch.inf).logsumexp(1),
}


def expression(rng, kind, depth):
    if not depth:
        return rng.choice(LEAVES[kind])
    text = rng.choice(TEMPLATES[kind])
    for part in "sv":
        while (hole := f"{{{part}}}") in text:
            text = text.replace(hole, expression(rng, part, rng.randrange(depth)), 1)
    return text


@settings(max_examples=int(os.environ.get("HMLP_EXAMPLES", 15)))
@given(st.integers(0, 2**32), blockings)
def test_random_functions(seed, blocking):
    rng = random.Random(seed)
    m, n, d, period = rng.randint(1, 6), rng.randint(2, 7), rng.choice([2, 3, 5, 9]), rng.choice([None, 3])
    reduce, is_vector = rng.choice([*DENSE, "softmax"]), rng.random() < 0.5
    value, score = expression(rng, "sv"[is_vector], 3), expression(rng, "s", 2)
    source = f"lambda g, w, B, V, M: lambda x, y, i, j: ({score}, {value} + 0.01 * y{'' if is_vector else '[0]'})"
    make, mask = eval(source, {"torch": torch}), period and (lambda i, j: (i + j) % period != 0)

    def ours(X, Y, *captured):
        with hmlp.options(blocking=blocking):
            return ht.pairwise(make(*captured), X, Y, reduce, mask=mask)

    def dense(X, Y, *captured):
        pairs = [make(*captured)(x, y, i, j) for i, x in enumerate(X) for j, y in enumerate(Y)]
        scores, values = (torch.stack(member).reshape(m, n, -1) for member in zip(*pairs, strict=True))
        live = torch.tensor([[[not mask or mask(i, j)] for j in range(n)] for i in range(m)])
        if reduce == "softmax":
            return (torch.where(live, scores, -torch.inf).softmax(1) * values).sum(1)
        return DENSE[reduce](scores, live), DENSE[reduce](values, live)

    with hmlp.options(blocking=blocking):
        assert_same_gradients(ours, dense, *tensors((m, d), (n, d), (), 7, (7, 7), (7, d), (d, d), seed=seed))
