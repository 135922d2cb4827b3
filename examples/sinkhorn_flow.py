"""Moves a blob of points onto a spiral by the gradient of the Sinkhorn divergence, and saves sinkhorn_flow.png.

The iterations need no gradient. At their fixed point, that of one last update is the gradient of the whole.
"""

import math

import matplotlib.pyplot as plt
import numpy as np
import torch

import hmlp.torch as ht

POINTS, STEPS, BLUR = 1000, 12, 0.02


def softmin(X: torch.Tensor, Y: torch.Tensor, potential: torch.Tensor, blur: float) -> torch.Tensor:
    """For each x, a smooth minimum over y of |x - y|² / 2 less the potential of y."""
    eps = blur**2
    return -eps * ht.kernel_logsumexp(X, Y, potential / eps - math.log(len(Y)), gamma=0.5 / eps)


def divergence(X: torch.Tensor, Y: torch.Tensor) -> torch.Tensor:
    """Less the terms that do not depend on X."""
    f, g, own = torch.zeros(len(X)), torch.zeros(len(Y)), torch.zeros(len(X))
    with torch.no_grad():
        for blur in np.geomspace(1, BLUR, 20).tolist():
            f, g = (f + softmin(X, Y, g, blur)) / 2, (g + softmin(Y, X, f, blur)) / 2
            own = (own + softmin(X, X, own, blur)) / 2
    return (softmin(X, Y, g, BLUR) - softmin(X, X.detach(), own, BLUR)).mean()


torch.manual_seed(0)
turns = torch.rand(POINTS).sqrt()
angles = 4 * math.pi * turns
target = 0.5 + 0.45 * turns[:, None] * torch.stack([angles.cos(), angles.sin()], 1) + 0.01 * torch.randn(POINTS, 2)
X = (0.15 + 0.05 * torch.randn(POINTS, 2)).requires_grad_()

frames = [X.detach().clone()]
for _ in range(STEPS):
    (gradient,) = torch.autograd.grad(divergence(X, target), X)
    with torch.no_grad():
        X -= 0.5 * POINTS * gradient  # Each point has a mass of 1 / POINTS.
    frames.append(X.detach().clone())

before, after = (float(ht.knn(target, frame)[0].mean()) for frame in (frames[0], frames[-1]))
assert after < before / 20
print(f"A point of the spiral is {before:.3f} from the nearest moving point at first, and {after:.3f} at last")

figure, axes = plt.subplots(1, 4, figsize=(12, 3.2), layout="constrained")
for axis, step in zip(axes, (0, 1, 3, STEPS), strict=True):
    axis.scatter(*target.T, s=4, color="lightgrey")
    axis.scatter(*frames[step].T, s=4, c=frames[0][:, 0])
    axis.set(title=f"step {step}", xlim=(0, 1), ylim=(0, 1), aspect="equal", xticks=[], yticks=[])
figure.savefig("sinkhorn_flow.png")
print("Saved sinkhorn_flow.png")
