"""Gravity between every pair of bodies: a `pairwise` function that gives a vector, summed over the other bodies."""

import numpy as np

import hmlp

BODIES = 5_000
SOFTENING = 0.05  # Keeps close pairs finite, and makes a body's pull on itself zero.


def accelerations(positions: np.ndarray, mass: np.ndarray) -> np.ndarray:
    def pull(x: np.ndarray, y: np.ndarray, i: int, j: int) -> np.ndarray:
        r2 = np.sum((y - x) ** 2) + SOFTENING**2
        return mass[j] / (r2 * np.sqrt(r2)) * (y - x)

    return hmlp.pairwise(pull, positions, reduce="sum")


def main() -> None:
    rng = np.random.default_rng(0)
    positions, mass = rng.normal(size=(BODIES, 3)), rng.uniform(0.5, 1.5, BODIES) / BODIES
    result = accelerations(positions, mass)

    some = slice(None, None, 50)
    offsets = positions - positions[some, None]
    strength = mass / ((offsets**2).sum(axis=2) + SOFTENING**2) ** 1.5
    np.testing.assert_allclose(result[some], (strength[..., None] * offsets).sum(axis=1), atol=1e-12)
    net_force = np.linalg.norm(mass @ result)
    assert net_force < 1e-12, "every pull has an equal and opposite one"

    print(f"{BODIES**2:,} pulls, with no matrix of them; {len(offsets)} bodies checked against NumPy.")
    print(f"The net force on the cluster is {net_force:.0e}.")


if __name__ == "__main__":
    main()
