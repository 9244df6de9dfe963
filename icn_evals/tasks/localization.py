from typing import Any

from inspect_ai import Task, task

from icn_evals import scorers
from icn_evals.options import LocalizationOptions
from icn_evals.tasks._refusal import plain_refusals

Options = LocalizationOptions


@task
@plain_refusals()
def localization(**given: Any) -> Task:
    """Can the model say which of several sentences a vector was added to? (Hahami et al.)

    inspect eval icn_evals/localization --model hf/HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from icn_evals.solvers.localization import localization as solver
    from icn_evals.tasks._build import Concepts, build_task

    options = Options.parse(given)
    concepts = Concepts.of(options)
    solve = solver(options, *concepts)
    return build_task("localization", options, concepts.resolved, concepts.samples, solve, scorers.localization())
