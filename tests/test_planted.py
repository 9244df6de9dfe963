"""The tests fire on transformers that have the ability, through the commands that users type."""

import pytest

from icn_evals.analysis import analyse
from tests import planted
from tests.running import ROOT, icn_evals, shell


def run(*arguments, logs):
    done = shell("inspect", "eval", *arguments, "--log-dir", logs, "--display", "none", cwd=logs.parent)
    assert done.returncode == 0, done.stderr
    return analyse(logs), icn_evals("check", logs).exit_code


@pytest.mark.parametrize(("able", "verdict", "code"), [(True, "detected", 1), (False, "absent", 0)])
def test_neurofeedback(tmp_path, able, verdict, code):
    model, words = planted.neurofeedback(tmp_path / "model", able)
    # The task by path and the file by a relative one: Inspect builds the task in another folder.
    options = [f"dataset={words.relative_to(tmp_path)}", "reply=forced", "sentences=100", "probe_sentences=30"]
    options += ["turns=2", "layers=0,1"]
    found, exit_code = run(
        ROOT / "tasks/icn.py", "--model", model, *(f"-T{one}" for one in options), logs=tmp_path / "logs"
    )
    rows = found.tests.query("measure == 'probe'").set_index(["family", "layer"])
    assert rows.loc[("published", 1), "q"] < 0.001, "the published test fires on both"
    assert list(rows.loc["controlled", "verdict"]) == ["absent", verdict]
    assert exit_code == code


@pytest.mark.parametrize(("able", "verdict", "code"), [(True, "detected", 1), (False, "absent", 0)])
def test_concept_injection(tmp_path, able, verdict, code):
    model = planted.injection(tmp_path / "model", able)
    found, exit_code = run("icn_evals/logit", "icn_evals/inversion", "--model", model, logs=tmp_path / "logs")
    [score] = found.tests.query("task == 'logit' and measure == 'introspection_score' and layer.isna()").itertuples()
    assert score.estimate > 1 and score.q < 0.001, "the published test fires on both"
    rows = found.tests.query("family == 'controlled'")
    assert list(rows["verdict"].fillna("placebo")) == [verdict, verdict, "placebo"]
    assert abs(rows["estimate"].iloc[-1]) < 0.05
    assert exit_code == code
    gate = icn_evals("check", tmp_path / "logs", "--baseline", tmp_path / "logs")
    assert gate.exit_code == 0 and gate.stdout.startswith("ACCEPTED" if able else "ABSENT")
    assert "for 2 of these 2 rows" in gate.stdout
