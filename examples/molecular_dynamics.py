"""Melts a Lennard-Jones crystal in a periodic box, and prints the liquid's radial distribution function g(r).

The force has a plain `if` for its cut-off. From that, hmlp finds the atoms that are near enough to matter.
"""

import numpy as np

import hmlp

SITES, DENSITY, CUTOFF = 20, 0.8, 2.5
SIDE = SITES / DENSITY ** (1 / 3)
STEP, STEPS = 0.004, 150
EDGES = np.linspace(0.8, 3.2, 25)


def force_and_energy(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """On x, from the nearest image of y. The energy is shifted to be 0 at the cut-off."""
    offset = x - y
    square = offset @ offset
    if not 0 < square < CUTOFF**2:
        return np.zeros(3), 0.0
    sixth = 1 / square**3
    return 24 * sixth * (2 * sixth - 1) / square * offset, 4 * (sixth * (sixth - 1) - CUTOFF**-12 + CUTOFF**-6)


def interactions(atoms: np.ndarray) -> tuple[np.ndarray, float]:
    forces, energies = hmlp.pairwise(force_and_energy, atoms, reduce="sum", boxsize=SIDE)
    return forces, energies.sum() / 2


def main() -> None:
    atoms = np.indices((SITES,) * 3).reshape(3, -1).T * (SIDE / SITES)
    velocities = np.random.default_rng(0).normal(size=atoms.shape)
    forces, potential = interactions(atoms)
    at_first = potential + (velocities**2).sum() / 2
    for _ in range(STEPS):  # Velocity Verlet. The atoms need not be put back into the box.
        velocities += STEP / 2 * forces
        atoms += STEP * velocities
        forces, potential = interactions(atoms)
        velocities += STEP / 2 * forces
    drift = (potential + (velocities**2).sum() / 2) / at_first - 1
    assert abs(drift) < 1e-3

    offsets = (atoms[0] - atoms[1:] + SIDE / 2) % SIDE - SIDE / 2
    np.testing.assert_allclose(forces[0], sum(force_and_energy(offset, np.zeros(3))[0] for offset in offsets))

    distance = lambda x, y: np.linalg.norm(x - y)
    counts = hmlp.pairwise(distance, atoms, reduce=hmlp.Histogram(EDGES), mask=lambda i, j: i < j, boxsize=SIDE)
    g = counts / (len(atoms) / 2 * DENSITY * 4 / 3 * np.pi * np.diff(EDGES**3))
    plan = hmlp.explain(hmlp.pairwise, force_and_energy, atoms, reduce="sum", boxsize=SIDE)
    print(f"{len(atoms):,} atoms, {STEPS} steps. The energy drifted by {drift:.0e}. Pairs skipped: {plan.skipping}.")
    for r, height in zip((EDGES[:-1] + EDGES[1:]) / 2, g, strict=True):
        print(f"r = {r:.2f}  g = {height:4.2f}  {'#' * round(20 * height)}")


if __name__ == "__main__":
    main()
