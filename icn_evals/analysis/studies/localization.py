"""Localization (Hahami et al.)."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from icn_evals.analysis.cube import Cube
from icn_evals.analysis.runs import Run
from icn_evals.analysis.studies._injected import answerable, faults, poolings
from icn_evals.analysis.verdicts import NO_CONTROLS, RATE, Controlled, Row, Test, too_few
from icn_evals.stats.effects import Effect, mean_effect

TASKS = ("localization",)
PUBLISHED_MEASURES = ("chance", "accuracy")
ORDER = 6
TITLE = "Localization"
QUESTION = "Can the model say which of several sentences a vector was added to?"


def rows(runs: Sequence[Run]) -> Iterator[Row]:
    for run in runs:
        tests = [*published(run.trials), *controlled(run.trials, run.plan.settings["controls"])]
        yield from (Row(run, test) for test in tests)


def _hits(trials: pd.DataFrame) -> pd.Series:
    return trials["predicted"] == trials["position"]


def published(trials: pd.DataFrame) -> Iterator[Test]:
    cube = Cube(trials, "layer", "strength", "concept")
    yield Test("chance", Effect(cube.shape[2], 1 / trials["choices"].iloc[0]))
    for vector, measure in (("concept", "accuracy"), ("random", "random_vector_accuracy")):
        if (where := trials["vector"] == vector).any():
            for place, [accuracy] in poolings(cube, cube.mean(_hits(trials), where), by_strength=True):
                yield Test(measure, mean_effect(accuracy).described(), **place)


def controlled(trials: pd.DataFrame, controls: bool) -> Iterator[Controlled]:
    trials = trials[trials["vector"] == "concept"]
    kept, cube = answerable(trials), Cube(trials, "layer", "concept")
    gains = cube.mean(_hits(trials) - 1 / trials["choices"], kept)
    for layer, by_concept, fault in zip(cube.levels["layer"], gains, faults(trials, kept), strict=True):
        effect = mean_effect(np.round(by_concept, 12), controlled=True)
        unsettled = too_few(effect.n, "concepts") if controls else NO_CONTROLS
        yield Controlled(
            "accuracy_over_chance", effect, layer, scale=RATE, units="concepts", invalid=fault, unsettled=unsettled
        )


def headline(trials: pd.DataFrame) -> dict[str, float]:
    found = [test for test in published(trials) if test.strength is None]
    by_layer = {
        f"accuracy_layer{one.layer}": one for one in found if one.measure == "accuracy" and one.layer is not None
    }
    pooled = {test.measure: test for test in found if test.layer is None}
    return {name: test.effect.estimate for name, test in ({"accuracy": pooled["accuracy"]} | pooled | by_layer).items()}
