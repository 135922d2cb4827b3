"""Learns a Gaussian process's length scales without forming K, and saves gaussian_process.png.

With a = K⁻¹y, the gradient of the negative log likelihood is (tr(K⁻¹ dK) - aᵀ dK a) / 2. Conjugate gradients give
a, and K⁻¹z for a few random probes z that estimate the trace. Both terms are then the gradient of one kernel sum.
"""

import matplotlib.pyplot as plt
import torch

import hmlp.torch as ht

POINTS, PROBES, STEPS, NOISE = 800, 7, 30, 0.1

torch.manual_seed(0)
X = torch.rand(POINTS, 3, dtype=torch.float64)
y = torch.sin(12 * X[:, 0]) + torch.sin(4 * X[:, 1]) + NOISE**0.5 * torch.randn(POINTS)  # X[:, 2] has no say.
log_scales = torch.full((3,), -1.0, dtype=torch.float64, requires_grad=True)


def times_k(V: torch.Tensor) -> torch.Tensor:
    return ht.kernel_sum(X / log_scales.exp(), weights=V, gamma=0.5) + NOISE * V


@torch.no_grad()
def solve(B: torch.Tensor) -> torch.Tensor:
    """K⁻¹B, by conjugate gradients on all the columns at once."""
    solution, residual, direction = torch.zeros_like(B), B, B
    while (squares := residual.square().sum(0)).max() > 1e-4 * POINTS:
        product = times_k(direction)
        step = squares / (direction * product).sum(0)
        solution, residual = solution + step * direction, residual - step * product
        direction = residual + residual.square().sum(0) / squares * direction
    return solution


optimizer, history = torch.optim.Adam([log_scales], lr=0.1), []
for _ in range(STEPS):
    probes = torch.randn(POINTS, PROBES, dtype=torch.float64).sign()
    a, solved = solve(torch.cat([y[:, None], probes], 1)).split([1, PROBES], 1)
    loss = (torch.cat([-a, solved / PROBES], 1) * times_k(torch.cat([a, probes], 1))).sum() / 2
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    history.append(log_scales.detach().exp())

quick, slow, idle = history[-1].tolist()
assert 2 * quick < slow < idle / 2
print(f"Length scales: {quick:.2f} for sin(12 x), {slow:.2f} for sin(4 x), and {idle:.2f} for the idle coordinate")

figure, axis = plt.subplots(figsize=(6, 4), layout="constrained")
axis.semilogy(torch.stack(history), label=["sin(12 x)", "sin(4 x)", "idle"])
axis.set(xlabel="step", ylabel="length scale")
axis.legend()
figure.savefig("gaussian_process.png")
print("Saved gaussian_process.png")
