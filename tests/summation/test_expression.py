"""What intervals say of a kernel between two cells."""

import numpy as np
import pytest
from scipy.special import erf, erfc

from hmlp.programs.batches import Side
from hmlp.programs.program import traced
from hmlp.summation.expression import Enclosure, of_function
from hmlp.summation.symmetry import radial_nodes


def expression_of(function, dimension=1):
    points = Side(np.zeros((1, dimension)), "X")
    return of_function(traced(function, points, points).op, dimension)


# A function of t = x - y, ranges of t in which it is smooth, and ranges in which it is not.
SHAPES = {
    "kink": (lambda t: abs(t) + np.maximum(t, 3), [(0, 1), (4, 5)], [(-1, 1), (2, 4)]),
    "squared kink": (lambda t: abs(t) ** 2 + np.sqrt(t * t) ** 2, [(-1, 1)], []),
    "branch": (lambda t: np.log(t) if t > 1 else t, [(-1, 0.5), (2, 3)], [(0.5, 2)]),
    "pole": (lambda t: 1 / t, [(1, 9), (-9, -1)], [(-1, 1), (1e-6, 1)]),
    "root": (lambda t: np.sqrt(t) + t**2.5 + np.cbrt(t), [(1, 9)], [(0, 1), (-2, -1)]),
    "spike": (lambda t: 1 + np.exp(-t * t), [(-3, 3), (40, 90)], [(-90, 90)]),
    "wave": (np.sin, [(0, 10)], [(0, 90)]),
    "steps": (lambda t: np.floor(t) + np.sign(t), [(1.1, 1.9)], [(1.1, 2.1), (-0.1, 0.1)]),
    "sigmoids": (lambda t: np.tanh(t) + erf(t) + np.arctan(t), [(-1, 1), (30, 90)], [(-90, 90)]),
    "tail": (erfc, [(0, 2)], [(0, 20)]),
    "arc": (np.arccos, [(-0.5, 0.5)], [(0, 1)]),
    "angle": (lambda t: np.arctan2(t, -1), [(1, 2)], [(-1, 1)]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_smoothness_and_bounds(name):
    function, smooth, rough = SHAPES[name]
    enclosure = Enclosure(expression_of(lambda x, y: function(x[0] - y[0])), np.array([-99.0]), np.array([99.0]))
    low, high = np.array(smooth + rough, float).T[:, :, None]
    cells = np.arange(len(low), dtype=np.int32)
    least, most, is_smooth = enclosure((low, high, cells), (0 * low, 0 * high, cells))
    assert is_smooth.tolist() == [True] * len(smooth) + [False] * len(rough)
    for n, ends in enumerate(smooth):
        values = [function(t) for t in np.linspace(*ends, 101)]
        assert -np.inf < least[n] <= min(values) <= max(values) <= most[n] < np.inf


def test_kernels_of_differences_are_told_from_others():
    assert expression_of(lambda x, y: np.exp(-np.sum((x - y) ** 2)) * (y[1] - x[1]), 2).is_of_differences
    for function in (lambda x, y: x @ y, lambda x, y: x[0] - y[1], lambda x, y: y[0], lambda x, y: x[0] * (x - y)[0]):
        assert not expression_of(function, 2).is_of_differences


def test_radial_kernels_are_told_from_others():
    def is_radial(function):
        graph = expression_of(function, 2).op.graph
        return graph.results[0] in radial_nodes(graph)

    assert is_radial(lambda x, y: (1 + 3 * (r := np.linalg.norm(x - y))) * np.exp(-r))
    assert is_radial(lambda x, y: 1 / (1 + np.sum(((x - y) / np.array([2.0, 3.0])) ** 2)))
    assert is_radial(lambda x, y: np.exp(-np.sum(abs(x - y))))
    assert not is_radial(lambda x, y: np.sum((x - y - 0.1) ** 2))
    assert not is_radial(lambda x, y: np.sum(((x - y) ** 2 - 0.1) ** 2))
    assert not is_radial(lambda x, y: np.sum(x * x))
