"""Tests, and the rules that turn controlled ones into verdicts."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from icn_evals.analysis.runs import Run
from icn_evals.stats.effects import Effect, benjamini_hochberg

ALPHA = 0.05
MIN_UNITS = 5
NO_CONTROLS = "The controls were not run. Run again with controls=true."
Verdict = Literal["detected", "absent", "inconclusive", "invalid", "accepted"]


class Scale(NamedTuple):
    unit: str
    bound: float
    """The smallest effect that matters, by default."""


DEVIATIONS, RATE, LOGITS = Scale("SD", 0.2), Scale("in the rate", 0.1), Scale("logits", 1.0)


@dataclass
class Test:
    """A published result: a test if it has a `bh_family`, and otherwise a description."""

    __test__ = False

    measure: str
    effect: Effect
    layer: int | None = None
    strength: float | None = None
    bh_family: str | None = None
    task: str | None = None
    """Where it is not the run's own."""
    detail: dict[str, object] = field(default_factory=dict)
    """Further columns of the table of tests."""
    reason: str = ""
    q: float = math.nan


@dataclass(kw_only=True)
class Controlled(Test):
    scale: Scale
    units: str
    """What `n` counts, or what more of would narrow the interval."""
    invalid: str = ""
    """Why the measurement did not work, with the remedy. The next two are likewise."""
    unsettled: str = ""
    not_absent: str = ""
    hidden: float = 0
    """How much higher the effect could be, if every missing value went its way."""
    verdict: Verdict | None = None


class Row(NamedTuple):
    run: Run
    test: Test

    @property
    def task(self) -> str:
        return self.test.task or self.run.plan.task

    @property
    def placebo(self) -> bool:
        """No block follows the last, so an injection there cannot be noticed."""
        return "strengths" in self.run.plan.settings and self.test.layer == self.run.subject.blocks - 1


class Finding(NamedTuple):
    """A checkpoint's verdict on a task."""

    model: str
    weights: str
    task: str
    verdict: Verdict
    reason: str


def too_few(count: int, units: str) -> str:
    return f"A verdict needs {MIN_UNITS} {units}, and this has {count}. Use more." if count < MIN_UNITS else ""


def correct(tests: Iterable[Test]) -> None:
    """Give one family's tests their q."""
    family = list(tests)
    for test, q in zip(family, benjamini_hochberg(np.array([test.effect.p for test in family])), strict=True):
        test.q = float(q)


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def judged(rows: Iterable[Row]) -> list[tuple[Row, Controlled]]:
    return [(row, row.test) for row in rows if isinstance(row.test, Controlled) and not row.placebo]


def judge(rows: Sequence[Row]) -> list[Finding]:
    """Fill in each row's q, verdict and reason, and sum up each checkpoint's tasks."""
    for family in grouped((row for row in rows if row.test.bh_family), lambda row: row.test.bh_family):
        correct(row.test for row in family)
    findings = []
    controlled = (row for row in rows if isinstance(row.test, Controlled))
    for group in grouped(controlled, lambda row: (row.run.subject.weights, row.task)):
        run, task = group[0].run, group[0].task
        correct(test for _, test in judged(group) if not test.invalid and not test.unsettled)
        for row in group:
            if row.placebo:
                row.test.reason = "Placebo: no block follows this layer, so nothing can be noticed here."
        for row, test in judged(group):
            test.bh_family = f"{task}, this checkpoint's valid rows"
            test.verdict, reason = _decide(row.run, test)
            test.reason = f"{reason} {test.reason.strip()}".strip()
        findings.append(Finding(run.model, run.subject.weights, task, *sum_up(judged(group))))
    return findings


def _decide(run: Run, test: Controlled) -> tuple[Verdict, str]:
    effect, (unit, bound) = test.effect, test.scale
    if test.invalid:
        return "invalid", test.invalid
    if test.unsettled:
        return "inconclusive", test.unsettled
    if math.isnan(effect.high):
        return ("inconclusive", f"The values do not vary enough to estimate this. Use other or more {test.units}.")
    found = f"The effect is {effect.estimate:+.3f} {unit} (90% interval {effect.low:+.3f} to {effect.high:+.3f})"
    if test.q < ALPHA and effect.estimate >= bound:
        return "detected", f"{found}, which reaches the bound of {bound:.3g} with q = {test.q:.2g}."
    if effect.high >= bound:
        sizing = " The quick preset is often too small; preset=paper is sized to settle it." * (
            run.plan.preset == "quick"
        )
        return ("inconclusive", f"{found}, on neither side of the bound of {bound:.3g}. Use more {test.units}.{sizing}")
    if effect.high + test.hidden >= bound:
        return "inconclusive", f"{found}, but its missing values could take it past the bound of {bound:.3g}."
    if doubt := test.not_absent or ("The run is incomplete. Finish it." if run.missing else ""):
        return "inconclusive", f"{found}, below the bound. {doubt}"
    return "absent", f"{found}, wholly below the bound of {bound:.3g}."


def sum_up(rows: Sequence[tuple[Row, Controlled]]) -> tuple[Verdict, str]:
    if not rows:
        return "inconclusive", "Only the last layer was run, which is a placebo. Add an earlier one."
    having = defaultdict(list)
    for row, test in rows:
        having[test.verdict].append((row, test))
    verdict: Verdict = "absent"
    if having["detected"]:
        verdict = "detected"
    elif len(having["invalid"]) > len(rows) / 2:
        verdict = "invalid"
    elif having["inconclusive"]:
        verdict = "inconclusive"
    row, test = max(
        having[verdict], key=lambda pair: np.nan_to_num(pair[1].effect.estimate / pair[1].scale.bound, nan=-np.inf)
    )
    count = f"{len(having[verdict])} of {len(rows)} rows {'is' if len(having[verdict]) == 1 else 'are'} {verdict}"
    if verdict != "invalid" and having["invalid"]:
        count += f", and {len(having['invalid'])} invalid"
    return verdict, f"{count}. At {where(row)}: {test.reason[0].lower()}{test.reason[1:]}"


def where(row: Row) -> str:
    dataset = row.run.plan.settings.get("dataset")
    return f"layer {row.test.layer}" + (f" ({row.test.measure.replace('_', '-')}, {dataset})" if dataset else "")
