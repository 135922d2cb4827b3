"""Gower's distance, for tables with numbers, categories and missing values, written as a `Metric`.

It finds the patients most like a given one in scikit-learn's diabetes data, and predicts from them.
"""

import math

import numpy as np
from sklearn.datasets import load_diabetes

import hmlp

data = load_diabetes(scaled=False)
X, progression = data.data.copy(), data.target
X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan  # Lose a tenth of the measurements.

is_category = np.array([name == "sex" for name in data.feature_names])
spread = np.nanmax(X, axis=0) - np.nanmin(X, axis=0)


def column(x: float, y: float, p: int) -> tuple[float, float]:
    """How unlike two values of column p are, from 0 to 1, and whether they could be compared."""
    if math.isnan(x) or math.isnan(y):
        return 0.0, 0.0
    return (float(x != y) if is_category[p] else abs(x - y) / spread[p]), 1.0


gower = hmlp.Metric(column, opkernel=lambda total: total[0] / total[1])

D = hmlp.cdist(X, metric=gower)  # `knn` would refuse the NaNs; a matrix leaves them to the metric.
np.fill_diagonal(D, np.inf)
alike = D.argsort(axis=1)[:, :20]

print(f"{'':>22}" + "".join(f"{name:>7}" for name in data.feature_names))
print(f"{'patient 0':<22}" + "".join(f"{value:7.1f}" for value in X[0]))
for j in alike[0, :3]:
    print(f"{f'patient {j}, at {D[0, j]:.3f}':<22}" + "".join(f"{value:7.1f}" for value in X[j]))

error = np.sqrt(np.mean((progression[alike].mean(axis=1) - progression) ** 2))
print(f"Predicting from the 20 most alike: RMS error {error:.1f}, against {progression.std():.1f} for the mean")
