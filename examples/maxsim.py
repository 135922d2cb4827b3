"""Ranks documents of differing lengths by MaxSim, the late interaction of ColBERT.

A query and a document each have one vector for each token. The document's score is the sum, over the query's
tokens, of the best match among its own. The documents are a list, so none is padded.
"""

import numpy as np

import hmlp

DOCUMENTS, QUERY_TOKENS, WIDTH = 500, 16, 128
SOURCE = 123  # The document that the query is made from.


def maxsim(query: np.ndarray, documents: list[np.ndarray]) -> np.ndarray:
    best_matches = hmlp.pairwise(lambda q, d: q @ d, query, documents, "max")  # One array for each document.
    return np.sum(best_matches, axis=1)


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def main() -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(20, 200, DOCUMENTS)
    documents = [unit(rng.normal(size=(length, WIDTH))) for length in lengths]
    query = unit(documents[SOURCE][:QUERY_TOKENS] + rng.normal(scale=0.2, size=(QUERY_TOKENS, WIDTH)))
    scores = maxsim(query, documents)

    np.testing.assert_allclose(scores, [(query @ document.T).max(axis=1).sum() for document in documents], rtol=1e-5)
    ranking = np.argsort(-scores)
    assert ranking[0] == SOURCE

    print(f"{DOCUMENTS} documents of {lengths.min()} to {lengths.max()} tokens, all checked against NumPy. The best:")
    for number in ranking[:3]:
        print(f"document {number:3}, of {lengths[number]:3} tokens, scores {scores[number]:.2f}")


if __name__ == "__main__":
    main()
