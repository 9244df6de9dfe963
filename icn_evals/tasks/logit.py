from typing import Any

from inspect_ai import Task, task

from icn_evals import scorers
from icn_evals.options import QuestionOptions
from icn_evals.tasks._refusal import plain_refusals

Options = QuestionOptions


@task
@plain_refusals()
def logit(**given: Any) -> Task:
    """Does an injection shift a detection question towards YES more than it shifts facts? (Sridharan)

    inspect eval icn_evals/logit --model hf/HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from icn_evals.tasks._questions import question_task

    return question_task("logit", Options.parse(given), scorers.logit())
