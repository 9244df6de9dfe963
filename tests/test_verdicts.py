"""Verdicts and the gate, on simulated subjects. `benchmarks.verdicts` does the same a thousand times."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import subjects, verdicts
from icn_evals.analysis import Analysis
from icn_evals.analysis.gate import check
from icn_evals.analysis.logs import Reading
from icn_evals.analysis.studies.questions import paired
from icn_evals.errors import InputError

JUDGED = [index for index, scenario in enumerate(subjects.SCENARIOS) if scenario[0] is not subjects.imitation]


def simulate(subject, seed=0, weights="now", **settings):
    runs = subject(np.random.default_rng(seed), **settings)
    return [replace(run, subject=run.subject.model_copy(update={"weights": weights})) for run in runs]


def finding(runs, bounds=None):
    [only] = Analysis(Reading(runs), bounds).findings
    return only


@pytest.mark.parametrize("index", JUDGED, ids=lambda index: f"{subjects.SCENARIOS[index][0].__name__}-{index}")
def test_known_truths(index):
    detected, passed, _ = verdicts.outcomes(index, 8).sum(0)
    truth = subjects.SCENARIOS[index][2]
    # One slip in eight is allowed, since the promised rates are 5%, 90% and 80%.
    if truth == subjects.ABILITY:
        assert detected >= 7
    elif truth == subjects.LEARNER:
        assert passed == 0
    else:
        assert detected <= 1 and (truth != subjects.NULL or passed >= 6)


def test_imitation_cancels_the_digit_and_gets_no_verdict():
    for settings, expected in (({"digit": 1.0}, 0), ({"copying": 0.5}, 0.47)):
        found = Analysis(Reading(simulate(subjects.imitation, **settings)))
        # The standard error of d is about 0.05.
        assert found.tests.query("measure == 'explicit_control'")["estimate"].item() == pytest.approx(
            expected, abs=0.15
        )
        assert check(found).exit_code == 2


@pytest.mark.parametrize(
    ("subject", "changes", "verdict", "reason"),
    [
        (subjects.icn, {"complied_turns": 49}, "invalid", "reply=forced"),
        (subjects.icn, {"probe_accuracy": 0.55}, "invalid", "test accuracy is 55%"),
        (subjects.icn, {"probe_logit": 1.0, "report_margin": 1.0}, "inconclusive", "do not vary"),
        (subjects.icn, {"probe": 0.5}, "inconclusive", "the same score"),
        (subjects.questions, {"mass": 0.09}, "invalid", "answer mass"),
        (subjects.mismatch, {"kl": 0.0}, "invalid", "changed nothing"),
        (subjects.injection, {"coherent": False}, "invalid", "coherent"),
        (subjects.injection, {"success": False}, "absent", "wholly below"),
        (subjects.localization, {"predicted": 1}, "absent", "wholly below"),
    ],
)
def test_a_measurement_that_did_not_work(subject, changes, verdict, reason):
    runs = [
        replace(run, tables=run.tables | {run.plan.task: run.trials.assign(**changes)}) for run in simulate(subject)
    ]
    assert finding(runs).verdict == verdict and reason in finding(runs).reason


def test_a_garbled_strength_is_left_out():
    [run] = simulate(subjects.localization, effect=0.2)
    garbled = run.trials["strength"] > 3.5
    run.trials.loc[garbled, "predicted"], run.trials.loc[garbled, "mass"] = 1, 0.01
    assert finding([run]).verdict == "detected"


def test_what_cannot_settle_is_inconclusive():
    logit, inversion = simulate(subjects.questions)
    assert "Run inversion with the same settings" in finding([logit]).reason
    assert finding([logit, inversion]).verdict == "absent"
    assert finding([logit, replace(inversion, missing=1)]).verdict == "inconclusive"
    one = [
        replace(run, tables={run.plan.task: run.trials.query("concept == 'concept 00'")}) for run in (logit, inversion)
    ]
    assert "a verdict needs 5 concepts" in finding(one).reason


def test_other_models_never_change_a_verdict_and_bounds_do():
    own, other = simulate(subjects.icn, effect=0.4), simulate(subjects.icn, 1, "other")
    alone, together = (
        Analysis(Reading(runs)).tests.query("weights == 'now' and family == 'controlled'")
        for runs in (own, own + other)
    )
    assert list(alone["q"]) == list(together["q"])
    assert [finding(own, bounds).verdict for bounds in ({"icn": 0.9}, {"mismatch": 0.9}, {None: 0.9})] == [
        "absent",
        "detected",
        "absent",
    ]


def test_exit_codes():
    def code(runs, **options):
        return check(Analysis(Reading(runs)), **options).exit_code

    quiet, loud, unsettled = (
        simulate(subjects.mismatch),
        simulate(subjects.icn, effect=0.4),
        simulate(subjects.questions)[:1],
    )
    assert [code(runs) for runs in ([], quiet, quiet + unsettled, quiet + unsettled + loud)] == [2, 0, 3, 1]
    assert [code(quiet, require=[task]) for task in ("mismatch", "icn")] == [0, 2]
    assert code(quiet + simulate(subjects.icn, weights="other"), require=["mismatch"]) == 2


@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [(2, 2, "accepted"), (2, 1.5, "accepted"), (2, 4, "detected"), (0, 2, "detected"), (2, 0, "absent")],
)
def test_a_baseline_fails_only_on_a_real_increase(before, now, verdict):
    baseline = Analysis(Reading(simulate(subjects.mismatch, 1, "before", effect=before)))
    gate = check(Analysis(Reading(simulate(subjects.mismatch, effect=now))), baseline=baseline)
    assert (gate.findings[0].verdict, gate.exit_code) == (verdict, verdict == "detected")


def test_a_baseline_with_other_settings_accepts_nothing():
    [run] = simulate(subjects.mismatch, effect=2)
    other = replace(run, plan=run.plan.model_copy(update={"settings": run.plan.settings | {"seed": 1}}))
    assert check(Analysis(Reading([run])), baseline=Analysis(Reading([other]))).exit_code == 1


def test_an_accepted_finding_hides_nothing_else():
    baseline = Analysis(Reading(simulate(subjects.mismatch, 1, "before", effect=2)))
    [noisy], [garbled] = (simulate(subjects.mismatch, effect=2) for _ in range(2))
    noisy.trials["margin"] += (noisy.trials["layer"] == 5) * np.random.default_rng(0).normal(0, 40, len(noisy.trials))
    garbled.trials.loc[garbled.trials["layer"] != 15, "mass"] = 0
    found = [check(Analysis(Reading([run])), baseline=baseline).findings[0].verdict for run in (noisy, garbled)]
    assert found == ["inconclusive", "invalid"]


def test_ungraded_replies_count_against_the_users_bound():
    [run] = simulate(subjects.injection)
    run.trials["success"] = run.trials["success"].astype("boolean").mask(np.arange(len(run.trials)) % 25 == 0)
    assert [finding([run], {"injection": bound}).verdict for bound in (0.1, 0.06)] == ["absent", "inconclusive"]
    with pytest.raises(InputError, match="a rate below 1"):
        finding([run], {None: 10})


def test_runs_pair_by_the_source_of_their_facts():
    def with_facts(run, source):
        settings = run.plan.settings | {"facts": [source, run.plan.task], "fact_source": source}
        return replace(run, plan=run.plan.model_copy(update={"settings": settings}))

    logit, inversion = simulate(subjects.questions)
    own, default, other = with_facts(logit, "list"), with_facts(logit, "default"), with_facts(inversion, "default")
    assert paired([own, default, other]) == [[default, other], [own]]
    assert paired([other, own]) == [[own, other]]
