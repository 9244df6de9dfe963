"""How far bfloat16, and the make-up of a batch, move margins, effects and verdicts from float32.

python -m benchmarks.precision [model]
"""

import sys
import tempfile

import inspect_ai
from inspect_ai.model import get_model

from benchmarks.bench import SMOL
from icn_evals.analysis import analyse
from icn_evals.grid.cells import Cell
from icn_evals.provider import engine_of

CELLS = [
    Cell(
        "icn",
        {"reply": "forced", "sentences": 10, "turns": 2, "layers": "75%", "probe_sentences": 20, "probe_turns": 1},
    ),
    *(Cell(task, {"concepts": 6, "layers": "75%", "strengths": 4}) for task in ("logit", "inversion", "mismatch")),
]
COLUMNS = {
    "icn": ["probe_logit", "report_margin"],
    "logit": ["margin"],
    "inversion": ["margin"],
    "mismatch": ["margin"],
}
KEYS = ["sentence", "condition", "turn", "concept", "vector", "question", "named", "injected", "kind"]


def run(source, dtype, pass_tokens=None):
    model = get_model(f"hf/{source}", dtype=dtype, memoize=False)
    engine = engine_of(model, lasting=True)
    engine.scheduler.pass_tokens = pass_tokens or engine.scheduler.pass_tokens
    with tempfile.TemporaryDirectory() as folder:
        inspect_ai.eval([cell.task() for cell in CELLS], model, log_dir=folder, display="none")
        return analyse(folder)


def compare(title, one, other):
    print(title)
    for task, columns in COLUMNS.items():
        for column in columns:
            # Rounding can change which concepts are the most distant, so trials are matched by what they are.
            first, second = (found.trials(task) for found in (one, other))
            both = first.merge(second, on=[name for name in KEYS if name in first])
            apart = (both[f"{column}_x"] - both[f"{column}_y"]).abs()
            print(f"  {task} {column}: mean {apart.mean():.2g}, largest {apart.max():.2g}")
    rows = [found.tests.query("family == 'controlled'").itertuples() for found in (one, other)]
    for first, second in zip(*rows, strict=True):
        shown = [f"{row.estimate:+.4f} (q = {row.q:.2f}, {row.verdict})" for row in (first, second)]
        print(f"  {first.task} {first.measure}, bound {first.bound:.2g}: {' against '.join(shown)}", flush=True)


if __name__ == "__main__":
    source = sys.argv[1] if len(sys.argv) > 1 else SMOL
    exact, rounded = run(source, "float32"), run(source, "bfloat16")
    compare("float32 against bfloat16", exact, rounded)
    compare("bfloat16, full passes against passes of 100 tokens", rounded, run(source, "bfloat16", 100))
