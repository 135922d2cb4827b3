"""The radial distribution function g(r) of a warm crystal, from a histogram of the distances between all atoms.

The box is periodic, so each distance is to the nearest image. The peaks of g are the lattice's shells of neighbours.
"""

import numpy as np

import hmlp

SIDE = 12  # Of the box, in spacings of its cubic lattice.
EDGES = np.linspace(0.5, 2.1, 33)  # They start above 0, which leaves out each atom's distance to itself.


def distance(x: np.ndarray, y: np.ndarray) -> float:
    offset = y - x
    return np.linalg.norm(offset - SIDE * np.rint(offset / SIDE))


def main() -> None:
    lattice = np.indices((SIDE,) * 3).reshape(3, -1).T
    atoms = lattice + np.random.default_rng(0).normal(scale=0.05, size=lattice.shape)
    counts = hmlp.pairwise(distance, atoms, reduce=hmlp.Histogram(EDGES))

    expected = np.zeros_like(counts)
    for atom in atoms:
        offsets = (atoms - atom + SIDE / 2) % SIDE - SIDE / 2
        expected += np.histogram(np.linalg.norm(offsets, axis=1), EDGES)[0]
    np.testing.assert_array_equal(counts, expected)

    shell_volumes = 4 / 3 * np.pi * np.diff(EDGES**3)
    g = counts / (len(atoms) ** 2 / SIDE**3 * shell_volumes)  # 1 for an ideal gas of the same density.
    print(f"{len(atoms) ** 2:,} distances, counted as NumPy counts them. The shells are at 1, 1.41, 1.73 and 2.")
    for r, height in zip((EDGES[:-1] + EDGES[1:]) / 2, g, strict=True):
        print(f"r = {r:.3f}  g = {height:4.2f}  {'#' * round(15 * height)}")


if __name__ == "__main__":
    main()
