"""What the analyses of injected trials share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from icn_evals.analysis.cube import Cube
from icn_evals.stats.effects import average

MIN_MASS = 0.1
GARBLED = "No strength leaves a median answer mass of 10%. Use smaller strengths, or a model that answers as asked."
UNCHANGED = "The injection changed nothing. Use larger strengths, and vectors that are not zero."
NO_CHANGE = 1e-6
"""A KL divergence that rounding alone can give."""


def shifts(trials: pd.DataFrame) -> pd.Series:
    return trials["margin"] - trials["baseline"]


def answerable(trials: pd.DataFrame) -> pd.Series:
    """Trials at a layer and strength where the model still answers. A garbled model answers nothing."""
    return trials.groupby(["layer", "strength"])["mass"].transform("median") >= MIN_MASS


def faults(trials: pd.DataFrame, kept: pd.Series) -> list[str]:
    """For each layer in order, why its measurement did not work, or nothing."""
    divergences = Cube(trials, "layer").mean(trials["kl"], kept)
    return [GARBLED if np.isnan(kl) else UNCHANGED if kl < NO_CHANGE else "" for kl in divergences]


def poolings(
    cube: Cube, *arrays: np.ndarray, by_strength: bool = False
) -> Iterator[tuple[dict[str, Any], list[np.ndarray]]]:
    """Arrays [layers, strengths, units] as [units]: over everything, by layer, and perhaps by strength."""
    yield {}, [average(array, (0, 1)) for array in arrays]
    for index, layer in enumerate(cube.levels["layer"]):
        yield {"layer": layer}, [average(array[index], 0) for array in arrays]
    for index, strength in enumerate(cube.levels["strength"] if by_strength else ()):
        yield {"strength": strength}, [average(array[:, index], 0) for array in arrays]


def family_name(task: str, place: dict[str, Any]) -> str:
    return f"{task}, by {next(iter(place), 'model')}"
