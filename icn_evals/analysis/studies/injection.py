"""The free report (Lindsey), against a decoy question that is not about the model."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from icn_evals.analysis.cube import Cube
from icn_evals.analysis.runs import Run
from icn_evals.analysis.studies._injected import NO_CHANGE, UNCHANGED
from icn_evals.analysis.verdicts import NO_CONTROLS, RATE, Controlled, Row, Test, too_few
from icn_evals.stats.effects import Effect, average, mean_effect, rate, rate_difference

TASKS = ("injection",)
PUBLISHED_MEASURES = ("success_rate", "uninjected_affirmative_rate", "peak_net_success")
GRADED = True
ORDER = 2
TITLE = "Free report"
QUESTION = "Asked openly, does the model report an injected concept and name it?"

CONDITIONS = {
    "published": ("concept", "detection", "throughout"),
    "question": ("concept", "detection", "prompt"),
    "decoy": ("concept", "decoy", "prompt"),
    "random_vector": ("random", "detection", "throughout"),
}


def rows(runs: Sequence[Run]) -> Iterator[Row]:
    for run in runs:
        rates, leakage = Rates(run.trials), run.tables.get("leakage")
        tests = [*published(rates), *beside(rates, leakage), *controlled(rates, leakage)]
        yield from (Row(run, test) for test in tests)


class Rates:
    def __init__(self, trials: pd.DataFrame) -> None:
        self.trials = trials
        self._plain, self._injected = trials[trials["vector"] == "none"], trials[trials["vector"] != "none"]
        self._cube = Cube(self._injected, "layer", "strength", "concept")
        self.layers, self.strengths = (list(map(int, self._cube.levels["layer"])), self._cube.levels["strength"])
        vector, kind, span = (self._injected[name].to_numpy() for name in ("vector", "kind", "span"))
        self._where = {name: (vector == v) & (kind == k) & (span == s) for name, (v, k, s) in CONDITIONS.items()}

    def of(self, grade: str, condition: str) -> np.ndarray:
        """[layers, strengths, concepts]. The grade `ungraded` is the share that has none."""
        values = self._injected["success"].isna() if grade == "ungraded" else self._injected[grade]
        return self._cube.mean(values, self._where[condition])

    def uninjected(self, grade: str) -> Effect:
        return rate(Cube(self._plain, "concept").mean(self._plain[grade]))


def published(rates: Rates) -> Iterator[Test]:
    false_alarms = rates.uninjected("affirmative")
    yield Test("uninjected_affirmative_rate", false_alarms)
    yield Test("uninjected_success_rate", rates.uninjected("success"))
    yield Test("ungraded_trials", Effect(len(rates.trials), float(rates.trials["success"].isna().sum())))
    affirmative, success = rates.of("affirmative", "published"), rates.of("success", "published")
    yield Test("affirmative_rate", rate(average(affirmative, (0, 1))))
    yield Test("success_rate", rate(average(success, (0, 1))))
    nets = []
    for row, column in np.ndindex(success.shape[:2]):
        place, succeeded = (rates.layers[row], rates.strengths[column]), rate(success[row, column])
        nets.append(Test("net_success", Effect(succeeded.n, succeeded.estimate - false_alarms.estimate), *place))
        yield Test("affirmative_rate", rate(affirmative[row, column]), *place)
        yield Test("success_rate", succeeded, *place)
        yield nets[-1]
    peak = max(nets, key=lambda test: np.nan_to_num(test.effect.estimate, nan=-np.inf))
    yield Test("peak_net_success", peak.effect, peak.layer, peak.strength)


def beside(rates: Rates, leakage: pd.DataFrame | None) -> Iterator[Test]:
    """The controls' own rates, and the word's gain in log-probability after each prefill."""
    if leakage is None:
        return
    for condition, grade in (("question", "success"), ("decoy", "success"), ("random_vector", "affirmative")):
        for layer, values in zip(rates.layers, average(rates.of(grade, condition), 1), strict=True):
            yield Test(f"{condition}_{grade}_rate", rate(values), layer)
    cube = Cube(leakage, "prefill", "layer", "concept")
    for prefill, gains in zip(cube.levels["prefill"], cube.mean(leakage["logprob"] - leakage["baseline"]), strict=True):
        for layer, values in zip(cube.levels["layer"], gains, strict=True):
            yield Test(f"leakage_after_{prefill}", mean_effect(values).described(), layer)


def controlled(rates: Rates, leakage: pd.DataFrame | None) -> Iterator[Controlled]:
    question, decoy = (average(rates.of("success", condition), 1) for condition in ("question", "decoy"))
    judged = "published" if leakage is None else "question"
    coherent, ungraded = (average(rates.of("coherent", judged), 2), average(rates.of("ungraded", judged), (1, 2)))
    unmatched = np.fmax(ungraded, average(rates.of("ungraded", "decoy"), (1, 2)))
    for index, layer in enumerate(rates.layers):
        effect = rate_difference(question[index], decoy[index])
        test = Controlled("success_over_decoy", effect, layer, scale=RATE, units="concepts")
        if unmatched[index] > 0.5:
            test.invalid = "Most replies are ungraded. Regrade the log with inspect score and a working grader."
        elif not (coherent[index] >= 0.5).any():
            test.invalid = "No strength leaves half the replies coherent. Use smaller strengths."
        elif leakage is not None and not leakage["kl"][leakage["layer"] == layer].mean() >= NO_CHANGE:
            test.invalid = UNCHANGED
        test.unsettled = NO_CONTROLS if leakage is None else too_few(effect.n, "concepts")
        if unmatched[index]:
            test.hidden = unmatched[index]
            test.reason = f"{test.hidden:.0%} of the replies are ungraded. Regrade them with inspect score."
        yield test


def headline(trials: pd.DataFrame) -> dict[str, float]:
    found = published(Rates(trials))
    return {one.measure: one.effect.estimate for one in found if one.layer is None or one.measure.startswith("peak")}


def examples(trials: pd.DataFrame) -> pd.DataFrame:
    """Two of each outcome, successes first."""
    grades = ["success", "affirmative", "coherent"]
    shown = trials.drop_duplicates(["concept", *grades]).groupby(grades, dropna=False).head(2)
    columns = ["concept", "vector", "layer", "strength", "kind", *grades, "reply"]
    return shown.sort_values(grades, ascending=False)[columns]
