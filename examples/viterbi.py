"""A hidden Markov model: the likeliest states by max_plus, and the likelihood by the log semiring.

Many sequences advance together, so each step is one matrix product: (sequences × states) by
(states × states). The two algorithms differ only in the semiring.
"""

import numpy as np
from scipy.special import logsumexp

import hmlp

STATES, SYMBOLS, SEQUENCES, STEPS = 64, 48, 100, 50


def viterbi(start: np.ndarray, move: np.ndarray, emit: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The likeliest states, as (step, sequence). The model is given as logarithms of probabilities."""
    score, came_from = start + emit[seen[0]], []
    for symbols in seen[1:]:
        score, previous = hmlp.matmul(score, move, "max_plus", return_arg=True)
        score += emit[symbols]
        came_from.append(previous)
    path = [score.argmax(axis=1)]
    for previous in reversed(came_from):
        path.append(previous[np.arange(len(previous)), path[-1]])
    return np.array(path[::-1])


def forward(start: np.ndarray, move: np.ndarray, emit: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Each sequence's log-likelihood, summed over every path."""
    score = start + emit[seen[0]]
    for symbols in seen[1:]:
        score = hmlp.matmul(score, move, "log") + emit[symbols]
    return logsumexp(score, axis=1)


def main() -> None:
    rng = np.random.default_rng(0)
    move, emit = rng.dirichlet(np.full(STATES, 0.1), STATES), rng.dirichlet(np.full(SYMBOLS, 0.1), STATES)

    def draw(probabilities: np.ndarray) -> np.ndarray:
        return rng.multinomial(1, probabilities).argmax(axis=-1)

    hidden = [rng.integers(STATES, size=SEQUENCES)]
    for _ in range(STEPS - 1):
        hidden.append(draw(move[hidden[-1]]))
    seen = draw(emit[np.array(hidden)])
    start, move, emit = np.full(STATES, -np.log(STATES)), np.log(move), np.log(emit.T)

    path, likelihood = viterbi(start, move, emit, seen), forward(start, move, emit, seen)

    # The same recurrences by broadcasting.
    best = total = start + emit[seen[0]]
    for symbols in seen[1:]:
        best = (best[:, :, None] + move).max(axis=1) + emit[symbols]
        total = logsumexp(total[:, :, None] + move, axis=1) + emit[symbols]
    along_path = start[path[0]] + move[path[:-1], path[1:]].sum(axis=0) + emit[seen, path].sum(axis=0)
    np.testing.assert_allclose(along_path, best.max(axis=1), rtol=1e-12)
    np.testing.assert_allclose(likelihood, logsumexp(total, axis=1), rtol=1e-12)

    print(f"{SEQUENCES} sequences of {STEPS} steps over {STATES} states agree with NumPy and SciPy.")
    print(f"Viterbi recovers {np.mean(path == hidden):.0%} of the hidden states.")
    print(f"The log-likelihood is {likelihood.mean() / STEPS:.2f} a step.")


if __name__ == "__main__":
    main()
