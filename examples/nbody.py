"""Gravity between every pair of bodies: a gkrm whose rows each add up three components."""

import math

import numpy as np

from hmlp import gkrm, opN, opT

BODIES = 5_000
SOFTENING = 0.05  # Keeps close pairs finite, and makes a body's pull on itself zero.


def accelerations(positions: np.ndarray, mass: np.ndarray) -> np.ndarray:
    x, y, z = positions.T.copy()

    def pull(squared_distance: float, i: int, j: int) -> tuple[float, float, float]:
        r2 = squared_distance + SOFTENING**2
        strength = mass[j] / (r2 * math.sqrt(r2))
        return strength * (x[j] - x[i]), strength * (y[j] - y[i]), strength * (z[j] - z[i])

    components = gkrm(opN, opT, positions, positions, op2=lambda a, b: (a - b) ** 2, opkernel=pull)
    return np.stack(components, axis=1)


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
