"""`logit` and `inversion` differ only in their questions."""

from inspect_ai import Task
from inspect_ai.scorer import Scorer

from icn_evals.options import QuestionOptions
from icn_evals.solvers.questions import questions
from icn_evals.stimuli.concepts import fact_source, load_facts
from icn_evals.tasks._build import Concepts, build_task


def question_task(name: str, options: QuestionOptions, scorer: Scorer) -> Task:
    concepts, facts = Concepts.of(options), load_facts(options.facts, answer=name == "inversion")
    solver = questions(name, options, concepts.words, facts, concepts.vectors)
    return build_task(
        name,
        options,
        concepts.resolved | {"facts": facts, "fact_source": fact_source(options.facts)},
        concepts.samples,
        solver,
        scorer,
        4,
    )
