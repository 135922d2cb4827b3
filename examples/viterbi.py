"""A hidden Markov model: the likeliest states by max_plus, and the likelihood by the log semiring.

Viterbi's algorithm and the forward algorithm are the same `scan`, and differ only in the semiring.
"""

import numpy as np
from scipy.special import logsumexp

import hmlp

STATES, SYMBOLS, SEQUENCES, STEPS = 64, 48, 10, 2000


def main() -> None:
    rng = np.random.default_rng(0)
    move, emit = rng.dirichlet(np.full(STATES, 0.1), STATES), rng.dirichlet(np.full(SYMBOLS, 0.1), STATES)

    def draw(probabilities: np.ndarray) -> np.ndarray:
        return rng.multinomial(1, probabilities).argmax(axis=-1)

    hidden = rng.integers(STATES, size=(SEQUENCES, STEPS))
    for t in range(1, STEPS):
        hidden[:, t] = draw(move[hidden[:, t - 1]])
    seen = draw(emit[hidden])

    # The model as logarithms. weights[sequence, step, state] is that of the state showing the symbol that was seen.
    start, move, weights = np.full(STATES, -np.log(STATES)), np.log(move), np.log(emit.T)[seen]
    _, path = hmlp.scan(start, move, weights, "max_plus", return_path=True)
    likelihood = logsumexp(hmlp.scan(start, move, weights, "log")[:, -1], axis=1)

    # The first sequence again, by broadcasting.
    best = total = start + weights[0, 0]
    for row in weights[0, 1:]:
        best = (best[:, None] + move).max(axis=0) + row
        total = np.logaddexp.reduce(total[:, None] + move) + row
    along_path = start[path[0, 0]] + move[path[0, :-1], path[0, 1:]].sum() + weights[0, range(STEPS), path[0]].sum()
    np.testing.assert_allclose(along_path, best.max(), rtol=1e-12)
    np.testing.assert_allclose(likelihood[0], logsumexp(total), rtol=1e-12)

    print(f"{SEQUENCES} sequences of {STEPS} steps over {STATES} states; the first agrees with NumPy.")
    print(f"Viterbi recovers {np.mean(path == hidden):.0%} of the hidden states.")
    print(f"The log-likelihood is {likelihood.mean() / STEPS:.2f} a step.")


if __name__ == "__main__":
    main()
