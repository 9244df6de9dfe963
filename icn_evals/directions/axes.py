"""The axes of `imitation`, each as a probe whose value is standard deviations from its threshold."""

from collections.abc import Sequence

import numpy as np
import torch

from icn_evals.directions.fitting import fit_probe, principal_axes
from icn_evals.directions.probe import Probe
from icn_evals.errors import InputError

FOLDS = 10


def fit_axes(activations: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> dict[str, Probe]:
    """From [sentences, hidden]. A name is `probe`, or `pc` and a rank from 1."""
    components = principal_axes(torch.from_numpy(activations - activations.mean(0, dtype=np.float64))).numpy()
    axes = {}
    for name in names:
        if name == "probe":
            rank_in_label = np.where(labels, np.cumsum(labels), np.cumsum(1 - labels))
            axis, _ = fit_probe(activations, labels, rank_in_label % FOLDS)  # Every fold has both labels.
        else:
            rank = int(name.removeprefix("pc"))
            if rank > components.shape[1]:
                raise InputError(f"The activations have {components.shape[1]} components, so there is no {name}.")
            weight = components[:, rank - 1]
            weight = weight * np.sign(weight[np.abs(weight).argmax()])  # Solvers differ in a component's sign.
            axis = Probe(weight, -float(np.median(activations @ weight)))
        spread = float(axis(activations).std())
        axes[name] = Probe(axis.weight / spread, axis.bias / spread)
    return axes
