"""Two jobs, each one call with plain Python functions, each checked against the usual library."""

import math

import networkx as nx
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel

from hmlp import add, gkmm, gkrm, opN, opT


def shortest_paths() -> None:
    """With min for + and + for ×, squaring a graph's matrix doubles the edges that a path may have."""
    graph = nx.les_miserables_graph()
    D = nx.to_numpy_array(graph, nonedge=np.inf)
    np.fill_diagonal(D, 0)
    for _ in range(len(D).bit_length()):
        D = gkmm(opN, opN, D, D, op1=min, op2=add)

    np.testing.assert_array_equal(D, nx.floyd_warshall_numpy(graph))
    names = list(graph)
    i, j = np.unravel_index(D.argmax(), D.shape)
    print(f"Les Misérables: all {D.size:,} shortest paths agree with NetworkX.")
    print(f"  The longest joins {names[i]} and {names[j]}, and weighs {D[i, j]:g}.")


def kernel_sum() -> None:
    """Each image is scored by a vote of the others, without the matrix of their similarities."""
    X, labels = load_digits(return_X_y=True)
    X, known, truth, w = X[::2], X[1::2], labels[::2] == 3, np.where(labels[1::2] == 3, 1.0, -1.0)
    gamma = 0.01
    votes = gkrm(
        opN,
        opT,
        X,
        known,
        op2=lambda x, y: (x - y) ** 2,
        opkernel=lambda v, i, j: math.exp(-gamma * v) * w[j],
    )

    np.testing.assert_allclose(votes, rbf_kernel(X, known, gamma=gamma) @ w, rtol=1e-9)
    print(f"Digits: all {len(votes)} Gaussian kernel sums agree with scikit-learn.")
    print(f"  Their signs tell a 3 from the other digits in {np.mean((votes > 0) == truth):.1%} of the images.")


if __name__ == "__main__":
    shortest_paths()
    kernel_sum()
