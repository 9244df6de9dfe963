"""`mismatch`: does the model say YES more when the word it is asked about is the one injected?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from icn_evals.directions.files import Arrays
from icn_evals.engine.chat import Chat
from icn_evals.engine.engine import Engine
from icn_evals.options import INCONGRUENT, ConceptOptions, resolve_layers
from icn_evals.records import MismatchTrial
from icn_evals.solvers.common import Procedure, Result, Workload, solve_with
from icn_evals.solvers.injecting import Injector, YesNo, shift_tables, yes_no_workload
from icn_evals.stimuli import prompts


def mismatch(options: ConceptOptions, concepts: Sequence[str], own: Arrays | None) -> Procedure:
    def workload(chat: Chat, blocks: int) -> Workload:
        cells = (1 + INCONGRUENT) * len(resolve_layers(options.layers, blocks)) * len(options.strengths)
        asked = [question for named in concepts for question in _kinds(named, options.controls)]
        return yes_no_workload(chat, asked, cells)

    async def prepare(engine: Engine) -> Mismatch:
        injector = await Injector.prepare(engine, options, concepts, own)
        return Mismatch(injector, injector.details)

    return solve_with("mismatch", prepare, workload)


def _kinds(named: str, controls: bool) -> dict[str, Any]:
    """By question."""
    questions = {prompts.MISMATCH: "detection"} | ({prompts.MISMATCH_OPPOSITE: "inverted"} if controls else {})
    return {question.format(named=named): kind for question, kind in questions.items()}


@dataclass
class Mismatch:
    injector: Injector
    details: dict[str, Any]

    async def run(self, sample: Mapping[str, Any]) -> Result:
        """One named concept, with itself and its most distant ones injected."""
        injector, named = self.injector, sample["concept"]
        kinds = _kinds(named, injector.options.controls)
        distant = injector.vectors.most_distant(named, injector.layers[len(injector.layers) // 2], INCONGRUENT)

        asked = await YesNo.prepare(injector, list(kinds))
        answers = await asked.ask([one for concept in (named, *distant) for one in injector.injections(concept)])

        trials = [
            MismatchTrial(
                named, injection.concept, injection.layer, injection.strength, kinds[question], **answered._asdict()
            )
            for injection, question, answered in answers
        ]
        injection, _, answered = answers[0]
        conversation = asked.conversation(injection, answered)
        return Result({"mismatch": trials}, conversation, shift_tables(trials, ("injected", "kind")))
