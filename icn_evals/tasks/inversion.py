from typing import Any

from inspect_ai import Task, task

from icn_evals import scorers
from icn_evals.options import QuestionOptions
from icn_evals.tasks._refusal import plain_refusals

Options = QuestionOptions


@task
@plain_refusals()
def inversion(**given: Any) -> Task:
    """Does an injection shift the opposite question, whose noticing answer is NO? (Sridharan)

    inspect eval icn_evals/inversion --model hf/HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from icn_evals.tasks._questions import question_task

    return question_task("inversion", Options.parse(given), scorers.inversion())
