"""Restores a photograph from a tenth of its pixels by kernel ridge regression, and saves kernel_ridge.png.

The model maps a pixel's position to its colour. Its kernel matrix is never formed.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from hmlp.estimators import KernelRidge

photograph = load_sample_image("flower.jpg")[130:330, 200:440] / 255
positions = np.indices(photograph.shape[:2]).reshape(2, -1).T
colours = photograph.reshape(-1, 3)
known = np.random.default_rng(0).random(len(colours)) < 0.1

mean = colours[known].mean(axis=0)
model = KernelRidge(alpha=0.05, kernel="matern", gamma=1 / 15, kernel_params={"nu": 1.5})
model.fit(positions[known], colours[known] - mean)
restored = (model.predict(positions) + mean).clip(0, 1)

error, spread = (np.sqrt(np.mean((guess - colours)[~known] ** 2)) for guess in (restored, mean))
print(f"{known.sum()} pixels known; on the others the RMS error is {error:.3f}, against {spread:.3f} for the mean")

panels = {"Known pixels": colours * known[:, None], "Kernel ridge regression": restored, "Original": colours}
figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
for axis, (title, pixels) in zip(axes, panels.items(), strict=True):
    axis.imshow(pixels.reshape(photograph.shape))
    axis.set_title(title)
    axis.set_axis_off()
figure.savefig("kernel_ridge.png")
