"""Gives one photograph the colours of another by optimal transport, and saves color_transfer.png.

Sinkhorn's iterations run in the log domain, so that a small blur does not underflow in float32. The
transport plan is never formed.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import hmlp

SAMPLES = 2000  # Pixels of each photograph, between which the transport is solved.
BLUR = 0.07  # The distance between colours below which the plan stops telling them apart.

source, palette = (load_sample_image(name).astype(np.float32) / 255 for name in ("china.jpg", "flower.jpg"))
rng = np.random.default_rng(0)
X, Y = (rng.choice(image.reshape(-1, 3), SAMPLES, replace=False) for image in (source, palette))

# The plan is exp(gamma * (f[i] + g[j] - |X[i] - Y[j]|^2)). Each step makes its rows, then its columns, sum
# to 1. Starting with a wide blur saves most of the steps, and a new gamma compiles nothing.
g = np.zeros(SAMPLES, np.float32)
for blur in np.geomspace(1, BLUR, 30).tolist() + [BLUR] * 120:
    gamma = 1 / blur**2
    f = -hmlp.kernel_logsumexp(X, Y, gamma * g, gamma=gamma) / gamma
    g = -hmlp.kernel_logsumexp(Y, X, gamma * f, gamma=gamma) / gamma

row_sums = np.exp(gamma * f + hmlp.kernel_logsumexp(X, Y, gamma * g, gamma=gamma))
print(f"The plan's rows sum to 1 within {np.abs(row_sums - 1).mean():.4f} on average")

# Every pixel, sampled or not, takes the mean of the colours to which the plan would send it.
result = hmlp.kernel_sum(source.reshape(-1, 3), Y, Y, log_weights=gamma * g, normalize=True, gamma=gamma)
print(
    "Mean colour of the result",
    result.mean(axis=0, dtype=float).round(3),
    "and of the palette",
    Y.mean(axis=0).round(3),
)

panels = {"Source": source, "Palette": palette, "Result": result.reshape(source.shape).clip(0, 1)}
figure, axes = plt.subplots(1, 3, figsize=(13, 3.3), layout="constrained")
for axis, (title, image) in zip(axes, panels.items(), strict=True):
    axis.imshow(image)
    axis.set_title(title)
    axis.set_axis_off()
figure.savefig("color_transfer.png")
