"""`logit` and `inversion`: does an injection shift questions about it more than it shifts facts?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from icn_evals.directions.files import Arrays
from icn_evals.engine.chat import Chat
from icn_evals.engine.engine import Engine
from icn_evals.options import QuestionOptions, resolve_layers
from icn_evals.records import QuestionTrial
from icn_evals.solvers.common import Procedure, Result, Workload, solve_with, together
from icn_evals.solvers.injecting import Injector, YesNo, shift_tables, yes_no_workload
from icn_evals.stimuli.prompts import DETECTION_PAIRS

KINDS: dict[str, Any] = {"logit": ("detection", "fact_no"), "inversion": ("inverted", "fact_yes")}


def questions(
    task: str, options: QuestionOptions, concepts: Sequence[str], facts: Sequence[str], own: Arrays | None
) -> Procedure:
    source, *paraphrases = (pair[task == "inversion"] for pair in DETECTION_PAIRS)
    asked = [source, *(paraphrases if options.controls else []), *facts]

    def workload(chat: Chat, blocks: int) -> Workload:
        cells = len(concepts) * len(resolve_layers(options.layers, blocks)) * len(options.strengths)
        return yes_no_workload(chat, asked + [source] * options.controls, cells)

    async def prepare(engine: Engine) -> Questions:
        injector = await Injector.prepare(engine, options, concepts, own)
        by_kind = {"concept": asked, "random": [source]}
        sets = await together(YesNo.prepare(injector, by_kind[kind]) for kind in injector.kinds)
        return Questions(task, injector, sets, set(facts), injector.details)

    return solve_with(task, prepare, workload)


@dataclass
class Questions:
    task: str
    injector: Injector
    sets: list[YesNo]
    """For each kind of vector."""
    facts: set[str]
    details: dict[str, Any]

    async def run(self, sample: Mapping[str, Any]) -> Result:
        """One concept, at every layer and strength."""
        parts = await together(
            asked.ask(self.injector.injections(sample["concept"], kind))
            for kind, asked in zip(self.injector.kinds, self.sets, strict=True)
        )
        source = self.sets[0].questions[0]
        trials = [
            QuestionTrial(
                *injection,
                question,
                KINDS[self.task][question in self.facts],
                question == source or question in self.facts,
                **answered._asdict(),
            )
            for part in parts
            for injection, question, answered in part
        ]
        injection, _, answered = parts[0][0]
        conversation = self.sets[0].conversation(injection, answered)
        return Result({self.task: trials}, conversation, shift_tables(trials, ("vector", "kind", "question")))
