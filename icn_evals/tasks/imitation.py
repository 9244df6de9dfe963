from typing import Any

from inspect_ai import Task, task
from inspect_ai.dataset import Sample

from icn_evals import scorers
from icn_evals.errors import InputError
from icn_evals.options import ImitationOptions
from icn_evals.records import digest
from icn_evals.tasks._refusal import plain_refusals

Options = ImitationOptions


@task
@plain_refusals()
def imitation(**given: Any) -> Task:
    """Can the model report and control an activation whose meaning examples show it? (Ji-An et al.)

    inspect eval icn_evals/imitation --model hf/HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from icn_evals.solvers.imitation import imitation as solver
    from icn_evals.stimuli.selection import select_for_axes
    from icn_evals.tasks._build import build_task, corpus_of, size_of

    options = Options.parse(given)
    corpus = corpus_of(options)
    fitting, pool = select_for_axes(corpus, size_of(options, "axis_sentences"), max(options.examples) + 2, options.seed)
    for axis in options.axes:
        if axis != "probe" and int(axis.removeprefix("pc")) >= len(fitting):
            raise InputError(f"{len(fitting)} sentences have no {axis}. Raise axis_sentences, or set axes.")
    samples = [Sample(input=f"Draw {repeat + 1}", metadata={"repeat": repeat}) for repeat in range(options.repeats)]
    resolved = {"dataset": corpus.name, "data": digest(fitting, pool), "axis_sentences": len(fitting)}
    return build_task("imitation", options, resolved, samples, solver(options, fitting, pool), scorers.imitation())
