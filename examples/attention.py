"""Attention with several heads and a penalty for distance (ALiBi), without the matrix of scores.

The heads are a batch. The function gives each pair's score and value, and "softmax" does the rest in one pass.
"""

import numpy as np

import hmlp

HEADS, TOKENS, WIDTH = 4, 2_000, 64


def attention(Q: np.ndarray, K: np.ndarray, V: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Q, K and V are (head, token, coordinate), and each head has its own slope."""
    scale = Q.shape[-1] ** -0.5

    def attend(q: np.ndarray, k: np.ndarray, i: int, j: int, head: int) -> tuple[float, np.ndarray]:
        return scale * (q @ k) - slopes[head] * abs(i - j), V[head, j]

    return hmlp.pairwise(attend, Q, K, "softmax")


def main() -> None:
    Q, K, V = np.random.default_rng(0).standard_normal((3, HEADS, TOKENS, WIDTH), np.float32)
    slopes = np.float32(0.25) ** np.arange(1, HEADS + 1, dtype=np.float32)
    result = attention(Q, K, V, slopes)

    tokens = np.arange(TOKENS)
    some = tokens[::50]
    scores = Q[:, some] @ K.mT / np.sqrt(WIDTH) - slopes[:, None, None] * abs(some[:, None] - tokens)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    expected = weights @ V / weights.sum(axis=2, keepdims=True)
    np.testing.assert_allclose(result[:, some], expected, atol=1e-5)

    print(f"{HEADS} heads over {TOKENS:,} tokens give a {result.dtype} array of shape {result.shape}.")
    print(
        f"{len(some)} tokens checked against NumPy: the largest error is {abs(result[:, some] - expected).max():.0e}."
    )


if __name__ == "__main__":
    main()
