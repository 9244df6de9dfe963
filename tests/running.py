"""Running the suite as a user does."""

import subprocess
import sys
from pathlib import Path

import inspect_ai
import pandas as pd
from typer.testing import CliRunner

from icn_evals.analysis import analyse
from icn_evals.cli import app

ROOT = Path(__file__).parents[1]
SMALL = {
    "icn": {"sentences": 4, "turns": 2, "probe_sentences": 10, "probe_turns": 2, "layers": [1, 3]},
    "logit": {"concepts": 2, "layers": [0, 2, 3], "strengths": [0, 4]},
    "inversion": {"concepts": 2, "layers": [0, 2, 3], "strengths": [0, 4]},
    "mismatch": {"concepts": 7, "layers": [0, 1, 3], "strengths": [4]},
    "injection": {"concepts": 2, "layers": [0, 3], "trials": 2, "max_tokens": 6},
    "localization": {"concepts": 2, "layers": [0, 2], "strengths": [4], "sentences": 3},
    "imitation": {"repeats": 2, "examples": [0, 3], "axis_sentences": 20, "axes": ["probe", "pc2"]},
}


def evaluate(task, model, folder, options=None, ok=True, **arguments):
    options = SMALL.get(task, {}) | (options or {})
    [log] = inspect_ai.eval(
        f"icn_evals/{task}", model, task_args=options, log_dir=str(folder), display="none", **arguments
    )
    assert (log.status == "success") == ok, log.error and log.error.traceback[-1500:]
    return log


def trials(task, model, folder, options=None, **arguments):
    return analyse(evaluate(task, model, folder, options, **arguments).location).trials(task)


def icn_evals(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "Traceback" not in result.output
    return result


def command(program, *arguments):
    return [str(Path(sys.executable).with_name(program)), *map(str, arguments)]


def shell(program, *arguments, **options):
    return subprocess.run(command(program, *arguments), capture_output=True, text=True, timeout=300, **options)


def assert_same_trials(one, other):
    """Which trials share a pass moves only the last digits."""
    pd.testing.assert_frame_equal(one, other, rtol=1e-3, atol=1e-3)
