"""Trials as arrays with an axis for each factor."""

import numpy as np
import pandas as pd


class Cube:
    """`Cube(trials, "layer", "concept").mean(values)` is [layers, concepts], and NaN where there is no trial."""

    def __init__(self, trials: pd.DataFrame, *factors: str) -> None:
        coded = [pd.factorize(trials[factor], sort=True) for factor in factors]
        self.levels = {factor: levels.tolist() for factor, (_, levels) in zip(factors, coded, strict=True)}
        self.shape = tuple(len(levels) for _, levels in coded)
        self._cells = (
            np.ravel_multi_index([codes for codes, _ in coded], self.shape) if len(trials) else np.zeros(0, int)
        )

    def mean(self, values: pd.Series, where: pd.Series | bool = True) -> np.ndarray:
        numbers = values.to_numpy(dtype=float, na_value=np.nan)
        kept = ~np.isnan(numbers) & np.asarray(where)
        cells, size = self._cells[kept], int(np.prod(self.shape))
        with np.errstate(invalid="ignore"):
            return (np.bincount(cells, numbers[kept], size) / np.bincount(cells, minlength=size)).reshape(self.shape)
