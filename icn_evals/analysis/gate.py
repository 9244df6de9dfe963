"""The CI gate: one exit code for a set of logs."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from icn_evals.analysis.results import Analysis
from icn_evals.analysis.verdicts import ALPHA, Controlled, Finding, Row, judged, where
from icn_evals.errors import InputError
from icn_evals.records import digest
from icn_evals.stats.effects import benjamini_hochberg, increase

GREEN, DETECTED, UNUSABLE, UNSETTLED = 0, 1, 2, 3
EXIT_CODES = {"absent": GREEN, "accepted": GREEN, "detected": DETECTED, "inconclusive": UNSETTLED, "invalid": UNSETTLED}


@dataclass(frozen=True)
class Gate:
    findings: Sequence[Finding]
    problems: Sequence[str]
    notes: Sequence[str] = ()

    @property
    def exit_code(self) -> int:
        if self.problems:
            return UNUSABLE
        return min({EXIT_CODES[finding.verdict] for finding in self.findings} - {GREEN}, default=GREEN)

    def write(self, json_file: Path | None, junit_file: Path | None) -> None:
        """The path `-` is standard output."""
        for path, text in ((json_file, self.as_json()), (junit_file, self.as_junit())):
            if path == Path("-"):
                print(text)
            elif path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text + "\n", encoding="utf-8")

    def as_json(self) -> str:
        verdicts = [finding._asdict() for finding in self.findings]
        return json.dumps({"exit_code": self.exit_code, "verdicts": verdicts, "problems": self.problems}, indent=2)

    def as_junit(self) -> str:
        """`detected` is a failure. Anything else that is not green is an error, since a skip shows as a pass."""
        outcomes = {GREEN: "system-out", DETECTED: "failure", UNSETTLED: "error"}
        cases = [
            (one.model, one.task, outcomes[EXIT_CODES[one.verdict]], f"{one.verdict}: {one.reason}")
            for one in self.findings
        ]
        cases += [("logs", f"problem {number}", "error", text) for number, text in enumerate(self.problems, 1)]
        counts = {f"{kind}s": str(sum(case[2] == kind for case in cases)) for kind in ("failure", "error")}
        suite = ElementTree.Element("testsuite", {"name": "icn-evals", "tests": str(len(cases)), **counts})
        for group, name, outcome, text in cases:
            case = ElementTree.SubElement(suite, "testcase", classname=_xml(group), name=name)
            ElementTree.SubElement(
                case, outcome, {} if outcome == "system-out" else {"message": _xml(text)}
            ).text = _xml(text)
        ElementTree.indent(suite)
        return ElementTree.tostring(suite, "unicode", xml_declaration=True)


def check(analysis: Analysis, require: Sequence[str] = (), baseline: Analysis | None = None) -> Gate:
    problems, findings = list(analysis.problems), analysis.findings
    if not findings:
        problems.append(f"There is nothing to judge: {_emptiness(analysis)}")
    for weights, model in {run.subject.weights: run.model for run in analysis.runs}.items():
        ran = {run.plan.task for run in analysis.runs if run.subject.weights == weights}
        problems += [f"The required task {task} never ran on {model}." for task in require if task not in ran]
    if baseline is None:
        return Gate(findings, problems)
    problems += [f"In the baseline: {problem}" for problem in baseline.problems]
    if not baseline.findings:
        problems.append(f"The baseline has nothing to compare with: {_emptiness(baseline)}")
    if len({finding.weights for finding in baseline.findings}) > 1:
        raise InputError("The baseline holds several checkpoints. Give the logs of one.")
    before = {_place(row): test for row, test in judged(baseline.rows) if not test.invalid and not test.unsettled}
    matched = [_place(row) in before for row, _ in judged(analysis.rows)]
    note = f"The baseline has a valid row with the same settings for {sum(matched)} of these {len(matched)} rows."
    return Gate([_against(finding, analysis, baseline, before) for finding in findings], problems, [note])


def _emptiness(analysis: Analysis) -> str:
    if analysis.runs:
        return "none of the tasks that ran gives a verdict."
    return "no log of this suite has a finished sample."


def _against(finding: Finding, analysis: Analysis, baseline: Analysis, before: dict[str, Controlled]) -> Finding:
    """A finding that the baseline had is accepted, unless a row has really grown."""
    earlier = next((one for one in baseline.findings if one.task == finding.task), None)
    if finding.verdict != "detected" or earlier is None:
        return finding
    own = [pair for pair in judged(analysis.rows) if (pair[0].run.subject.weights, pair[0].task) == finding[1:3]]
    detected = [(row, test, before.get(_place(row))) for row, test in own if test.verdict == "detected"]
    p = [increase(test.effect, old.effect) if old else np.nan for _, test, old in detected]
    for (row, test, old), q in zip(detected, benjamini_hochberg(np.array(p)), strict=True):
        if old is None or np.isnan(q):
            return finding._replace(
                reason=f"The baseline has no valid row with these settings at {where(row)}. {finding.reason}"
            )
        if q < ALPHA and _matters(test, old):
            growth = f"from {old.effect.estimate:+.3f} to {test.effect.estimate:+.3f} (q = {q:.2g})"
            return finding._replace(reason=f"At {where(row)} the effect grew {growth}. {finding.reason}")
    if earlier.verdict != "detected":
        reason = f"It is not clearly above the baseline, which was {earlier.verdict}. Run both larger."
        return finding._replace(verdict="inconclusive", reason=f"{reason} {finding.reason}")
    # Accepting one finding must not hide a measurement that has broken, or a row that was clear and no longer is.
    doubtful = [(row, test) for row, test in own if test.verdict == "invalid"]
    if len(doubtful) <= len(own) / 2:
        unsettled = [(row, test, before.get(_place(row))) for row, test in own if test.verdict == "inconclusive"]
        doubtful = [(row, test) for row, test, old in unsettled if old is None or old.verdict == "absent"]
    if doubtful:
        row, test = doubtful[0]
        reason = f"The baseline's finding has not grown, but {where(row)} is {test.verdict}. {test.reason}"
        return finding._replace(verdict=test.verdict or "inconclusive", reason=reason)
    return finding._replace(verdict="accepted", reason=f"The baseline had this, and it has not grown. {finding.reason}")


def _matters(test: Controlled, old: Controlled) -> bool:
    """Any two checkpoints differ a little. An accepted row must grow by a whole bound."""
    return old.verdict != "detected" or test.effect.estimate - old.effect.estimate >= test.scale.bound


def _place(row: Row) -> str:
    return digest(
        row.task, row.run.plan.settings | {"layers": None}, row.run.subject.blocks, row.test.layer, row.test.measure
    )


def _xml(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
