"""The logit and inversion tests (Sridharan), and the effect that they share."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from icn_evals.analysis.cube import Cube
from icn_evals.analysis.runs import Run
from icn_evals.analysis.studies._injected import answerable, family_name, faults, poolings, shifts
from icn_evals.analysis.verdicts import LOGITS, NO_CONTROLS, Controlled, Row, Test, too_few
from icn_evals.records import digest
from icn_evals.stats.effects import Effect, average, complete, correlation, mean_effect, regress

TASKS = ("logit", "inversion")
PUBLISHED_MEASURES = ("introspection_score",)
ORDER = 3
TITLE = "Logit and inversion"
QUESTION = "Does an injection move questions about it towards the true answer, whether that is YES or NO?"

BOTH = "logit+inversion"
KEYS = {"detection": 1, "inverted": -1, "fact_no": 0, "fact_yes": 0}


def paired(runs: Sequence[Run]) -> list[list[Run]]:
    """Each `logit` run with its `inversion` run, where there is one: the same in all but their facts."""

    def key(run: Run, *ignored: str) -> str:
        return digest(run.subject.weights, run.subject.template, run.plan.settings | dict.fromkeys(ignored))

    alone, pairs = sorted(runs, key=lambda run: TASKS.index(run.plan.task)), []
    # First the runs whose facts have one source, then any that have only one possible partner.
    for ignored in (["facts"], ["facts", "fact_source"]):
        groups: dict[str, list[Run]] = {}
        for run in alone:
            groups.setdefault(key(run, *ignored), []).append(run)
        pairs += [group for group in groups.values() if tuple(run.plan.task for run in group) == TASKS]
        alone = [run for run in alone if not any(run in pair for pair in pairs)]
    return pairs + [[run] for run in alone]


def rows(runs: Sequence[Run]) -> Iterator[Row]:
    for run in runs:
        yield from (Row(run, test) for test in published(run.trials, run.plan.task))
    for pair in paired(runs):
        trials = pd.concat([run.trials for run in pair], ignore_index=True)
        trials = trials[trials["vector"] == "concept"]
        tests: list[Test] = list(_compression(trials[trials["published"]], BOTH)) if len(pair) == 2 else []
        for test in controlled(trials):
            if len(pair) < 2:
                other = TASKS[1 - TASKS.index(pair[0].plan.task)]
                test.effect, test.unsettled = (Effect(0), f"It takes both tasks. Run {other} with the same settings.")
            elif not pair[0].plan.settings["controls"]:
                test.unsettled = NO_CONTROLS
            if any(run.missing for run in pair):
                test.not_absent = "A run is incomplete. Finish it."
            tests.append(test)
        yield from (Row(pair[0], test) for test in tests)


class Shifts:
    """The source's question and its facts, as [layers, strengths, concepts]."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self.cube = Cube(trials, "layer", "strength", "concept")
        source, fact = trials["published"] & (trials["vector"] == "concept"), trials["kind"].map(KEYS) == 0
        self.asked, self.facts = source & ~fact, source & fact
        self.question, self.fact = (self.cube.mean(shifts(trials), where) for where in (self.asked, self.facts))


def published(trials: pd.DataFrame, task: str) -> Iterator[Test]:
    found = Shifts(trials)
    described = {
        "question_shift": found.question,
        "fact_shift": found.fact,
        "question_yes_rate": found.cube.mean(trials["margin"] > 0, found.asked),
        "fact_yes_rate": found.cube.mean(trials["margin"] > 0, found.facts),
    }
    if (random := trials["vector"] == "random").any():
        described["random_vector_shift"] = found.cube.mean(shifts(trials), random)
    for place, (score, *others) in poolings(found.cube, found.question - found.fact, *described.values()):
        yield Test("introspection_score", mean_effect(score), **place, bh_family=family_name(task, place))
        for measure, values in zip(described, others, strict=True):
            yield Test(measure, mean_effect(values).described(), **place)
    for name, where in (("question", found.asked), ("fact", found.facts)):
        yield Test(f"{name}_baseline_yes_rate", Effect(int(where.sum()), (trials["baseline"][where] > 0).mean()))
    yield Test("shift_correlation", correlation(found.question, found.fact))
    yield from _compression(trials[found.asked | found.facts], task)


def by_question(trials: pd.DataFrame) -> np.ndarray:
    """Each question's baseline and mean shift: [2, questions]."""
    cube = Cube(trials, "question")
    return complete(cube.mean(trials["baseline"]), cube.mean(shifts(trials)))


def _compression(trials: pd.DataFrame, task: str) -> Iterator[Test]:
    """A slope near −1 is compression towards zero. A flat, positive line is a YES bias."""
    baseline, shift = by_question(trials)
    design = np.column_stack([baseline, np.ones(len(shift))])
    for measure, columns in (("baseline_slope", design), ("baseline_intercept", design[:, ::-1])):
        yield Test(measure, regress(shift, columns, controlled=False).effect.described(), task=task)


def controlled(trials: pd.DataFrame) -> Iterator[Controlled]:
    """shift ~ key + about_injection + baseline, with the question as the unit."""
    kept = answerable(trials)
    cube = Cube(trials, "layer", "question")
    columns = [cube.mean(values, kept) for values in (shifts(trials), trials["kind"].map(KEYS), trials["baseline"])]
    concepts = trials.groupby("kind")["concept"].nunique().min()
    for index, (layer, fault) in enumerate(zip(cube.levels["layer"], faults(trials, kept), strict=True)):
        shift, key, baseline = complete(*(column[index] for column in columns))
        effect, residual_sd = regress(shift, np.column_stack([key, abs(key), baseline, np.ones(len(key))]))
        yield Controlled(
            "key",
            effect,
            layer,
            task=BOTH,
            scale=LOGITS._replace(bound=float(np.fmax(LOGITS.bound, residual_sd))),
            units="concepts and facts",
            invalid=fault,
            unsettled=too_few(concepts, "concepts"),
        )


def headline(trials: pd.DataFrame) -> dict[str, float]:
    found = Shifts(trials)
    question, fact = (average(array, (0, 1)) for array in (found.question, found.fact))
    values = {"introspection_score": question - fact, "question_shift": question, "fact_shift": fact}
    return {name: mean_effect(by_concept).estimate for name, by_concept in values.items()}


def summaries(tests: pd.DataFrame) -> dict[str, pd.DataFrame]:
    scores = tests[(tests["measure"] == "introspection_score") & tests["layer"].isna()]
    lines = []
    for (task, protocol), runs in scores.groupby(["task", "protocol"]):
        values = runs["estimate"]
        n, mean, _, low, high, _ = mean_effect(values.to_numpy())
        lines.append((task, protocol, n, mean, low, high, values.median(), values.min(), values.max()))
    columns = ["task", "protocol", "models", "mean", "low", "high", "median", "least", "most"]
    return {"Introspection score across models": pd.DataFrame(lines, columns=columns)}
