"""Makes small sums take the routes of large ones to a tolerance, and has hostile points and weights for them."""

import contextlib
import math

import numpy as np
import pytest

from hmlp.kernels import approximate, dropping
from hmlp.summation import blocks, convergence, expression, planner, proxies, translations, tree
from tests.support import pruning


@contextlib.contextmanager
def by_proxies(is_required=True):
    """Wherever they can be used, and with no spot check to cover for them. Gives a list of the plans that were made."""
    plans, planned = [], approximate.planned
    with pytest.MonkeyPatch.context() as patch:
        for module, values in {
            approximate: {"_QUICK_ROW": 0, "_WORTHWHILE": math.inf},
            dropping: {"LEAST_TIME": 0, "LEAST_POINTS": 1},
            expression: {"_INSTRUCTION": 1.0},  # Kernel values seem costly, so that few points are worth proxies.
            planner: {"_WORTH_A_PAIR": 2000},
            convergence: {"_AT_ONCE": 100},
            tree: {"_TASK": 500},
            proxies: {"_TASK": 700},
            translations: {"_BATCH": 50_000, "_BATCH_TIME": 100_000, "_TALLEST": 20},
            blocks: {"_TALLEST": 80},
        }.items():
            for name, value in values.items():
                patch.setattr(module, name, value)
        patch.setattr(convergence, "sampling_time", lambda expression: 30_000)
        patch.setattr(
            approximate, "planned", lambda task, *_: plans.append(planned(task, math.inf, math.inf)) or plans[-1]
        )
        patch.setattr(blocks.Plan, "is_borne_out", lambda *_: True)
        yield plans
    assert plans or not is_required, "no plan was made"


@contextlib.contextmanager
def by_dropping():
    """Small terms are dropped, and there are no proxies. Fails unless a call inside does so."""
    cuts, row_floors = [], dropping._row_floors
    with pytest.MonkeyPatch.context() as patch, pruning.forced():
        for name, value in {"LEAST_TIME": 0, "LEAST_POINTS": 1, "_WORTHWHILE": math.inf}.items():
            patch.setattr(dropping, name, value)
        patch.setattr(dropping, "_row_floors", lambda *given: cuts.append(row_floors(*given)) or cuts[-1])
        patch.setattr(pruning.plan, "_INFORMED_STAKE", math.inf)
        patch.setattr(approximate, "_QUICK_ROW", math.inf)
        yield
    assert any(floors is not None and floors.any() for floors in cuts), "no term could be dropped"


def _nested(rng, n, d):
    """Clusters of every size down to 1e-9, each at a corner of the last."""
    return rng.random((n, d)) * 10.0 ** -rng.integers(0, 10, (n, 1))


def _outliers(rng, n, d):
    return 0.5 + 0.05 * rng.standard_cauchy((n, d))


def _curve(rng, n, d):
    t = rng.random((n, 1))
    return 0.5 + 0.5 * np.sin(t * [5, 7, 3][:d] + [0, 1, 2][:d])


POINTS = {
    "uniform": lambda rng, n, d: rng.random((n, d)),
    "clusters": lambda rng, n, d: rng.random((6, d))[rng.integers(6, size=n)] + 0.02 * rng.normal(size=(n, d)),
    "duplicates": lambda rng, n, d: rng.random((40, d))[rng.geometric(0.1, n) % 40],
    "lattice": lambda rng, n, d: rng.integers(0, 33, (n, d)) / 32,  # On the cells' very edges.
    "nested": _nested,
    "outliers": _outliers,
    "curve": _curve,
    "thin": lambda rng, n, d: rng.random((n, d)) * [1, 1e-3, 0][:d],
    "far from 0": lambda rng, n, d: rng.random((n, d)) + 1e8,
}

WEIGHTS = {
    "ones": lambda rng, Y: np.ones(len(Y)),
    "signed": lambda rng, Y: rng.normal(size=len(Y)),
    "of all sizes": lambda rng, Y: rng.normal(size=len(Y)) * 10.0 ** rng.uniform(-60, 60, len(Y)),
    "one point": lambda rng, Y: np.eye(1, len(Y), np.argmax(Y @ rng.normal(size=Y.shape[1])))[0],  # At a corner.
    "columns": lambda rng, Y: np.column_stack(
        [Y[:, 0] < np.median(Y[:, 0]), 1e-30 * rng.normal(size=len(Y)), np.zeros(len(Y))]
    ),
}


def assert_within(found, K, weights, rtol, floor=1e-290):
    """The promise itself, row by row, for the matrix K. Gives the greatest share of a row's tolerance that was used."""
    errors, allowed = abs(found - K @ weights), rtol * (abs(K) @ abs(weights)) + floor
    assert found.shape == errors.shape
    assert (errors <= allowed).all(), f"{np.max(errors / allowed):.3g} times the tolerance"
    return float(np.max(errors / allowed))
