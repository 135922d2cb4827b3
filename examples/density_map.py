"""The density of a million points at each of them, to six digits, as a picture.

The points are an orbit of a strange attractor, so they crowd along folds and leave gaps. The exact sum would have
1e12 terms.
"""

import math
import time

import matplotlib.pyplot as plt
import numpy as np

import hmlp

WIDTH, RTOL = 0.03, 1e-6


def attractor(orbits: int, steps: int) -> np.ndarray:
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, orbits))
    visited = []
    for _ in range(steps + 20):
        x, y = np.sin(-1.4 * y) + np.cos(-1.4 * x), np.sin(1.6 * x) + 0.7 * np.cos(1.6 * y)
        visited.append(np.column_stack([x, y]))
    return np.concatenate(visited[20:])  # The first steps only approach it.


def main() -> None:
    points = attractor(10_000, 100)
    gamma, mass = 0.5 / WIDTH**2, 2 * math.pi * WIDTH**2 * len(points)

    start = time.perf_counter()
    density = hmlp.kernel_sum(points, gamma=gamma, rtol=RTOL) / mass
    print(f"{len(points):,} densities in {time.perf_counter() - start:.1f} s")

    checked = np.argsort(density)[np.linspace(0, len(points) - 1, 200).astype(int)]  # From the loneliest point on.
    error = abs(density[checked] * mass / hmlp.kernel_sum(points[checked], points, gamma=gamma) - 1).max()
    print(f"The greatest relative error among {len(checked)} of them is {error:.1e}")
    assert error <= RTOL

    counts, totals = (np.histogram2d(*points.T, 800, weights=each)[0].T for each in (None, density))
    figure, axes = plt.subplots(figsize=(7, 6), layout="constrained")
    picture = axes.imshow(np.ma.divide(totals, counts), origin="lower", norm="log", cmap="magma_r")
    axes.set_axis_off()
    figure.colorbar(picture, label="density")
    figure.savefig("density_map.png", dpi=130)
    print("Wrote density_map.png")


if __name__ == "__main__":
    main()
