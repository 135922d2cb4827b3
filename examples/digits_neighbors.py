"""Reads handwritten digits by their nearest neighbours, and saves digits_neighbors.png.

Each digit is classified by a vote among the others, so no split into training and test sets is needed.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import hmlp

X, labels = load_digits(return_X_y=True)
K = 5

for metric in ("hamming", "cityblock", "cosine", "euclidean"):
    distances, neighbors = hmlp.knn(X, k=K, metric=metric)  # Without Y, no digit is its own neighbour.
    guesses = np.array([np.bincount(votes).argmax() for votes in labels[neighbors]])
    print(f"{metric:>10}: {np.mean(guesses == labels):.1%} of {len(X)} digits are read correctly")

shown = [0, 1, 3, *np.flatnonzero(guesses != labels)[:3]]
figure, axes = plt.subplots(len(shown), 1 + K, figsize=(7, 7.5), layout="constrained")
for query, row in zip(shown, axes, strict=True):
    titles = [f"a {labels[query]}, read as {guesses[query]}"]
    titles += [f"{labels[j]} at {d:.1f}" for j, d in zip(neighbors[query], distances[query], strict=True)]
    for axis, digit, title in zip(row, [query, *neighbors[query]], titles, strict=True):
        axis.imshow(X[digit].reshape(8, 8), cmap="Blues" if digit == query else "Greys")
        axis.set_title(title, fontsize=9, color="black" if labels[digit] == labels[query] else "red")
        axis.set_axis_off()
figure.savefig("digits_neighbors.png")
