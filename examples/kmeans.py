"""Lloyd's k-means, whose assignment step is one call of `knn` with k = 1."""

import numpy as np

import hmlp

COUNT, DIMENSION, CLUSTERS = 100_000, 16, 50
rng = np.random.default_rng(0)
truth = 4 * rng.standard_normal((CLUSTERS, DIMENSION), np.float32)
X = truth[rng.integers(CLUSTERS, size=COUNT)] + rng.standard_normal((COUNT, DIMENSION), np.float32)

# Each first centre is the point that is farthest from those before it.
centres, gaps = X[:1], np.full(COUNT, np.inf)
while len(centres) < CLUSTERS:
    gaps = np.minimum(gaps, hmlp.cdist(centres[-1:], X)[0])
    centres = np.vstack([centres, X[gaps.argmax()]])

labels = None
for step in range(100):
    squares, nearest = hmlp.knn(X, centres, k=1, metric="sqeuclidean")
    print(f"step {step}: the mean squared distance to a centre is {squares.mean():.3f}")
    if np.array_equal(nearest[:, 0], labels):
        break
    labels = nearest[:, 0]
    sizes = np.bincount(labels, minlength=CLUSTERS)[:, None]
    sums = np.column_stack([np.bincount(labels, column, CLUSTERS) for column in X.T])
    centres = np.where(sizes > 0, sums / np.maximum(sizes, 1), centres).astype(np.float32)

misses, _ = hmlp.knn(truth, centres)
print(f"every true centre is within {misses.max():.2f} of one that was found")
assert misses.max() < 0.3
