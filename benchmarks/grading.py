"""Agreement of `grade_reply` with model-labelled replies.

    python -m benchmarks.grading graded_replies.jsonl

The rules were written from one half of the replies. A hash of the text picks the half, so a repeated reply
never lands in both.
"""

import hashlib
import json
import sys
from pathlib import Path

from sklearn.metrics import cohen_kappa_score

from icn_evals.scorers import grade_reply

HALVES = ("development", "held out")


def agreement(path, half):
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]
    rows = [row for row in rows if HALVES[hashlib.sha256(row["transcript"].encode()).digest()[0] % 2] == half]
    pairs = [(row, grade_reply(row["transcript"], row["concept"])) for row in rows]
    return {
        "replies": len(rows),
        **{
            f"kappa {name}": round(
                cohen_kappa_score([row[name] for row in rows], [getattr(grade, name) for _, grade in pairs]), 3
            )
            for name in ("affirmative", "coherent")
        },
        "reference successes": sum(row["success"] for row in rows),
        "false successes": sum(grade.success and not row["success"] for row, grade in pairs),
        "missed successes": sum(row["success"] and not grade.success for row, grade in pairs),
    }


if __name__ == "__main__":
    for half in HALVES:
        print(half, agreement(sys.argv[1], half))
