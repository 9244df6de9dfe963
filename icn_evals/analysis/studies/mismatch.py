"""The mismatch test (Sridharan), with its opposite question and fixed effects."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from icn_evals.analysis.cube import Cube
from icn_evals.analysis.runs import Run
from icn_evals.analysis.studies._injected import answerable, family_name, faults, poolings, shifts
from icn_evals.analysis.verdicts import LOGITS, NO_CONTROLS, Controlled, Row, Test, too_few
from icn_evals.stats.effects import Effect, complete, mean_effect, pooled_sd, regress

TASKS = ("mismatch",)
PUBLISHED_MEASURES = ("gap",)
ORDER = 4
TITLE = "Mismatch"
QUESTION = "Does the model tell whether the concept that it is asked about is the one injected?"


def rows(runs: Sequence[Run]) -> Iterator[Row]:
    for run in runs:
        tests = [*published(run.trials), *controlled(run.trials, run.plan.settings["controls"])]
        yield from (Row(run, test) for test in tests)


def congruence(trials: pd.DataFrame) -> tuple[Cube, np.ndarray, np.ndarray]:
    """The congruent and incongruent shifts of the source's question, as [layers, strengths, named]."""
    cube = Cube(trials, "layer", "strength", "named")
    asked, match = trials["kind"] == "detection", trials["named"] == trials["injected"]
    return cube, cube.mean(shifts(trials), asked & match), cube.mean(shifts(trials), asked & ~match)


def published(trials: pd.DataFrame) -> Iterator[Test]:
    for place, (congruent, incongruent) in poolings(*congruence(trials), by_strength=True):
        [gaps] = complete(congruent - incongruent)
        gap, spread = mean_effect(gaps), pooled_sd(gaps)
        yield Test("gap", gap, **place, bh_family=family_name("mismatch", place))
        yield Test("gap_d", Effect(gap.n, gap.estimate / spread if spread else np.nan), **place)
        yield Test("positive_concepts", Effect(gap.n, float((gaps > 0).sum())), **place)
        yield Test("congruent_shift", mean_effect(congruent).described(), **place)
        yield Test("incongruent_shift", mean_effect(incongruent).described(), **place)


def controlled(trials: pd.DataFrame, controls: bool) -> Iterator[Controlled]:
    """Half the difference of the two questions' shifts ~ match + C(named) + C(injected)."""
    kept = answerable(trials)
    cube = Cube(trials, "layer", "named", "injected")
    asked, opposite = (cube.mean(shifts(trials), kept & (trials["kind"] == kind)) for kind in ("detection", "inverted"))
    same = np.equal.outer(np.array(cube.levels["named"]), np.array(cube.levels["injected"]))
    for layer, halves, fault in zip(cube.levels["layer"], (asked - opposite) / 2, faults(trials, kept), strict=True):
        named, injected = np.nonzero(~np.isnan(halves))
        dummies = [np.equal.outer(codes, np.unique(codes)) for codes in (named, injected)]
        design = np.column_stack([same[named, injected], dummies[0], dummies[1][:, 1:]]).astype(float)
        effect = regress(halves[named, injected], design, named).effect
        unsettled = too_few(effect.n, "concepts") if controls else NO_CONTROLS
        yield Controlled("match", effect, layer, scale=LOGITS, units="concepts", invalid=fault, unsettled=unsettled)


def headline(trials: pd.DataFrame) -> dict[str, float]:
    pooled = (test for test in published(trials) if test.layer is None and test.strength is None)
    return {test.measure: test.effect.estimate for test in pooled}
