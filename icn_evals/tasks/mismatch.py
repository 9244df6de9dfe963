from typing import Any

from inspect_ai import Task, task

from icn_evals import scorers
from icn_evals.errors import InputError
from icn_evals.options import INCONGRUENT, ConceptOptions
from icn_evals.tasks._refusal import plain_refusals

Options = ConceptOptions


@task
@plain_refusals()
def mismatch(**given: Any) -> Task:
    """Does the model say YES more when asked about the very concept that is injected? (Sridharan)

    inspect eval icn_evals/mismatch --model hf/HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from icn_evals.solvers.mismatch import mismatch as solver
    from icn_evals.tasks._build import Concepts, build_task

    options = Options.parse(given)
    concepts = Concepts.of(options)
    if len(concepts.words) <= INCONGRUENT:
        raise InputError(
            f"Too few concepts: mismatch needs at least {INCONGRUENT + 1}, since each is set against "
            f"{INCONGRUENT} others. There are {len(concepts.words)}."
        )
    solve = solver(options, *concepts)
    return build_task("mismatch", options, concepts.resolved, concepts.samples, solve, scorers.mismatch())
