"""Fits a probe: mean cross-entropy + (λ/2)‖w‖², free intercept, λ by leaving one group out.

All folds are solved together, on the data's principal axes, where a diagonal preconditioner is nearly the
Hessian. λ descends with warm starts and a loose tolerance; the contenders are then solved tightly.
"""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from icn_evals.directions.probe import Probe
from icn_evals.errors import MeasurementError

PENALTIES = [2.0**power for power in range(20, -21, -1)]
LOOSE, TIGHT, FINAL = 1e-4, 1e-9, 1e-14
"""The predicted gain of a Newton step, as a share of the objective, at which a fit stops."""
CONTENDER = 1.02
"""A loosely solved λ whose loss is within this factor of the best could still be the best."""
HISTORY, MAX_STEPS = 10, 5000


def fit_probe(
    activations: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    device: torch.device | str = "cpu",
    advance: Callable[[], None] = lambda: None,
) -> tuple[Probe, float]:
    """The probe and its λ, from [rows, hidden], [rows] and [rows]. `advance` is called for each λ."""
    if torch.device(device).type == "mps":
        device = "cpu"  # It has no float64.
    data = torch.as_tensor(activations, device=device).double()
    mean = data.mean(0)
    axes = principal_axes(data - mean)
    features = torch.cat([(data - mean) @ axes, data.new_ones(len(data), 1)], 1)
    signs = 2 * torch.as_tensor(labels, device=device).double() - 1
    held_out = torch.as_tensor(np.unique(groups)[:, None] == groups, device=device).double()
    rough, exact = (Folds(matrix, signs, 1 - held_out) for matrix in (features.float(), features))

    weights = features.new_zeros(len(held_out), features.shape[1])
    solutions, losses = {}, {}
    for penalty in PENALTIES:
        solutions[penalty] = weights = rough.solve(weights, penalty, LOOSE)
        losses[penalty] = rough.loss(weights, held_out)
        advance()
    settled: set[float] = set()
    while contenders := {one for one in losses if losses[one] <= CONTENDER * min(losses.values())} - settled:
        penalty = min(contenders, key=losses.__getitem__)
        solutions[penalty] = exact.solve(solutions[penalty], penalty, TIGHT)
        losses[penalty] = exact.loss(solutions[penalty], held_out)
        settled.add(penalty)

    penalty = min(losses, key=losses.__getitem__)
    everything = Folds(features, signs, torch.ones_like(held_out[:1]))
    [solution] = everything.solve(solutions[penalty].mean(0, keepdim=True), penalty, FINAL)
    weight = (axes @ solution[:-1]).float()
    return Probe(weight.cpu().numpy(), float(solution[-1] - mean @ weight.double())), penalty


def principal_axes(centred: Tensor) -> Tensor:
    """[hidden, rank], by falling variance."""
    wide = len(centred) < centred.shape[1]
    variances, vectors = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    kept = variances > variances[-1] * 1e-14
    vectors = vectors[:, kept].flip(1)
    return torch.nn.functional.normalize(centred.T @ vectors, dim=0) if wide else vectors


class Folds:
    """Logistic regressions on the same rows. Weights are [folds, features], with the intercept last."""

    def __init__(self, features: Tensor, signs: Tensor, members: Tensor) -> None:
        self._signed = features * signs[:, None].to(features)
        self._shares = members / members.sum(1, keepdim=True)
        self._variances = features.double().square().mean(0)
        self._penalised = torch.ones_like(self._variances)
        self._penalised[-1] = 0

    def loss(self, weights: Tensor, members: Tensor) -> float:
        return float(((softplus(-self._margins(weights)) * members).sum(1) / members.sum(1)).mean())

    def solve(self, weights: Tensor, penalty: float, tolerance: float) -> Tensor:
        """L-BFGS, with its own step length for each fold."""
        ridge = penalty * self._penalised

        def objective(margins: Tensor, weights: Tensor) -> Tensor:
            return _dot(softplus(-margins, threshold=40), self._shares) + _dot(weights * ridge, weights) / 2

        margins = self._margins(weights)
        value = objective(margins, weights)
        history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=HISTORY)
        last = None
        for _ in range(MAX_STEPS):
            wrong = torch.sigmoid(-margins)
            errors = wrong * self._shares
            gradient = ridge * weights - (errors.to(self._signed) @ self._signed).double()
            if last is not None:
                step, change = last[0], gradient - last[1]
                product = _dot(step, change)
                history.append((step, change, torch.where(product > 0, 1 / product, 0)))
            diagonal = self._variances * _dot(errors, 1 - wrong).clamp(min=1e-30) + ridge
            direction = _descent(gradient, diagonal, history)
            gain = -_dot(gradient, direction)
            if (gain <= tolerance * value).all():
                return weights
            length = (gain > tolerance * value / 100).double()
            moved = self._margins(direction)
            for _ in range(50):
                tried = objective(margins + length * moved, weights + length * direction)
                too_far = tried > value * (1 + 1e-15) - 1e-4 * length * gain
                if not too_far.any():
                    break
                length = torch.where(too_far, length / 2, length)
            last = length * direction, gradient
            weights, margins, value = weights + last[0], margins + length * moved, tried
        raise MeasurementError(f"The probe did not converge at λ = {penalty:g}.")

    def _margins(self, weights: Tensor) -> Tensor:
        return (weights.to(self._signed) @ self._signed.T).double()


def _descent(gradient: Tensor, diagonal: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """The two-loop recursion (Nocedal and Wright, Algorithm 7.4), on a rescaled diagonal."""
    direction, shares = -gradient, []
    for step, change, inverse in reversed(history):
        shares.append(inverse * _dot(step, direction))
        direction = direction.addcmul(shares[-1], change, value=-1)
    direction = direction / diagonal
    if history:
        _, change, inverse = history[-1]
        direction *= torch.where(inverse > 0, 1 / (inverse * _dot(change / diagonal, change)), 1)
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        direction = direction.addcmul(share - inverse * _dot(change, direction), step)
    return direction


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return torch.linalg.vecdot(one, other)[:, None]
