"""A linear probe, and its form in a file: `weight.<layer>` [hidden] and `bias.<layer>` [1]."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from icn_evals.directions.files import Arrays
from icn_evals.errors import InputError


@dataclass(frozen=True)
class Probe:
    weight: np.ndarray
    """[hidden]"""
    bias: float

    def __call__(self, activations: np.ndarray) -> np.ndarray:
        """[..., hidden] to the logit of label 1."""
        return np.einsum("...h,h->...", activations, self.weight, dtype=np.float64) + self.bias


def to_arrays(probes: Mapping[int, Probe]) -> Arrays:
    arrays = {f"weight.{layer}": probe.weight for layer, probe in probes.items()}
    return arrays | {f"bias.{layer}": np.array([probe.bias]) for layer, probe in probes.items()}


def from_arrays(arrays: Arrays) -> dict[int, Probe]:
    probes = {}
    for name in arrays:
        match = re.fullmatch(r"(weight|bias)\.(\d+)", name)
        weight, bias = (arrays.get(f"{part}.{match[2] if match else ''}") for part in ("weight", "bias"))
        if match is None or weight is None or bias is None or weight.squeeze().ndim != 1 or bias.size != 1:
            raise InputError(
                "A probe file has weight.<layer> [hidden] and bias.<layer> [1] for each layer, "
                f"such as weight.12 and bias.12. The tensor {name!r} does not fit that."
            )
        probes[int(match[2])] = Probe(weight.ravel(), bias.item())
    return dict(sorted(probes.items()))
