"""Searches a growing catalogue of int8 embeddings, where each shopper wants one category and has a budget.

The filter is a mask, so it applies before the ranking: each shopper gets the best matches that pass, however few do.
"""

import numpy as np

import hmlp

ITEMS, DIMENSION, CATEGORIES = 50_000, 256, 20
rng = np.random.default_rng(0)


def quantised(embeddings: np.ndarray) -> np.ndarray:
    """Cosines do not depend on a row's scale, so each row may use the whole range of int8."""
    return np.rint(127 * embeddings / abs(embeddings).max(axis=1, keepdims=True)).astype(np.int8)


embeddings = rng.standard_normal((ITEMS, DIMENSION), np.float32)
category, price = rng.integers(CATEGORIES, size=ITEMS), rng.uniform(1, 200, ITEMS)

index = hmlp.Neighbors(np.empty((0, DIMENSION), np.int8), "cosine")
for delivery in np.split(embeddings, 50):
    index.add(quantised(delivery))
print(index)

liked = rng.integers(ITEMS, size=4)
queries = quantised(embeddings[liked] + rng.standard_normal((4, DIMENSION)) / 2)
wanted, budget = category[liked], np.array([200, 50, 10, 0.5])
distances, found = index.knn(queries, k=3, mask=lambda i, j: category[j] == wanted[i] and price[j] <= budget[i])

for shopper, items in enumerate(found):
    items = items[items >= 0]  # -1 stands for a match that does not exist.
    offers = ", ".join(f"item {j} at {price[j]:.2f}" for j in items) or "nothing"
    print(f"category {wanted[shopper]:2}, at most {budget[shopper]:6.2f}: {offers}")

    passing = np.flatnonzero((category == wanted[shopper]) & (price <= budget[shopper]))
    by_hand = hmlp.cdist(queries[[shopper]], quantised(embeddings[passing]), "cosine")[0]
    assert np.array_equal(items, passing[by_hand.argsort()[:3]])
assert found[0, 0] == liked[0]
