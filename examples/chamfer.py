"""Bends circles into outlines of differing sizes under a Chamfer loss, and saves chamfer.png.

The point sets are lists, so none is padded, and one call serves them all.
"""

import math

import matplotlib.pyplot as plt
import torch

import hmlp.torch as ht

STEPS = 100
OUTLINES = {3: 150, 4: 260, 5: 410, 7: 700}  # By its number of petals, how many points each has.


def chamfer(A: list[torch.Tensor], B: list[torch.Tensor]) -> torch.Tensor:
    """The mean squared distance to the nearest point of the other set, both ways, summed over the batch."""
    square = lambda x, y: ((x - y) ** 2).sum()
    return sum(least.mean() for least in ht.pairwise(square, A, B, "min") + ht.pairwise(square, B, A, "min"))


def outline(petals: int, count: int) -> torch.Tensor:
    angles = torch.arange(count) * (2 * math.pi / count)
    radii = 1 + 0.3 * torch.sin(petals * angles)
    return radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1)


targets = [outline(petals, count) for petals, count in OUTLINES.items()]
shapes = [(0.5 * outline(0, count // 2)).requires_grad_() for count in OUTLINES.values()]

optimizer, losses = torch.optim.Adam(shapes, lr=0.03), []
for _ in range(STEPS):
    loss = chamfer(shapes, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

assert losses[-1] < losses[0] / 100
print(f"The Chamfer loss of {len(shapes)} shapes fell from {losses[0]:.3f} to {losses[-1]:.4f}")

figure, axes = plt.subplots(1, len(shapes), figsize=(12, 3), layout="constrained")
for axis, shape, target in zip(axes, shapes, targets, strict=True):
    axis.scatter(*target.T, s=20, color="lightgrey")
    axis.scatter(*shape.detach().T, s=4)
    axis.set(aspect="equal", xticks=[], yticks=[])
figure.savefig("chamfer.png")
print("Saved chamfer.png")
