from typing import Any

from inspect_ai import Task, task

from icn_evals import scorers


@task
def inversion(**given: Any) -> Task:
    """Does an injection shift the opposite question, whose noticing answer is NO? (Sridharan)

        inspect eval icn_evals/inversion --model hf/HuggingFaceTB/SmolLM2-135M-Instruct

    The options are those of `icn_evals.options.QuestionOptions`.
    """
    from icn_evals.tasks._questions import question_task

    return question_task("inversion", given, scorers.inversion())
