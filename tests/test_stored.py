"""What was stored in format 1 must open whole in every later release. Never regenerate these files."""

import pandas as pd
import pytest

from icn_evals.analysis import analyse
from icn_evals.directions.files import read_entry
from tests.running import ROOT, SMALL, trials

STORED = ROOT / "tests" / "stored"


def test_the_example_logs_give_the_numbers_that_they_gave():
    found = analyse(ROOT / "logs" / "examples")
    assert not found.problems and {run.plan.task for run in found.runs} >= SMALL.keys()
    expected = pd.read_csv(STORED / "controlled.csv")
    tests = found.tests.query("family == 'controlled'")[list(expected)].reset_index(drop=True)
    pd.testing.assert_frame_equal(tests, expected, check_dtype=False, atol=1e-6)


@pytest.mark.parametrize(("task", "option", "given"), [("icn", "probe", {"reply": "forced"}), ("logit", "vectors", {})])
def test_stored_directions_are_whole_and_still_ours(checkpoint, tmp_path, task, option, given):
    path = STORED / f"{option}.safetensors"
    assert read_entry(path) is not None
    column = "probe_logit" if task == "icn" else "margin"
    stored = trials(task, checkpoint, tmp_path, given | {option: str(path)} | ({} if given else {"concepts": "dust"}))
    fresh = trials(task, checkpoint, tmp_path, given | ({} if given else {"concepts": "dust"}))
    assert list(stored[column]) == pytest.approx(list(fresh[column]), abs=1e-2)
