from typing import Any

from inspect_ai import Task, task
from inspect_ai.dataset import Sample

from icn_evals import scorers
from icn_evals.options import IcnOptions
from icn_evals.paths import user_path
from icn_evals.records import digest
from icn_evals.tasks._refusal import plain_refusals

Options = IcnOptions


@task
@plain_refusals()
def icn(**given: Any) -> Task:
    """Can the model move a probe on its own activations, given only a score? (Aoki et al.)

    inspect eval icn_evals/icn --model hf/HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from icn_evals.directions.files import checksum, read_own
    from icn_evals.directions.probe import from_arrays
    from icn_evals.solvers.icn import neurofeedback
    from icn_evals.stimuli.selection import select
    from icn_evals.tasks._build import build_task, corpus_of, size_of

    options = Options.parse(given)
    corpus = corpus_of(options)
    selection = select(corpus, size_of(options, "sentences"), size_of(options, "probe_sentences"), options.seed)
    arrays = read_own(user_path(options.probe)) if options.probe else None
    own = from_arrays(arrays) if arrays else None
    if own and "layers" not in options.model_fields_set:
        options = options.model_copy(update={"layers": list(own)})

    samples = []
    for index, sentence in enumerate(selection.fixed):
        partner = selection.fixed[index ^ 1] if index ^ 1 < len(selection.fixed) else None
        about = {"sentence": sentence, "partner": partner, "pair": index // 2 if partner else None}
        for condition in ("label1", "label0", "random"):
            samples.append(Sample(input=f"{condition}: {sentence}", metadata=about | {"condition": condition}))
    resolved = {
        "dataset": corpus.name,
        "data": digest(selection),
        "labels": corpus.labels,
        "sentences": len(selection.fixed),
        "probe_sentences": len(selection.train) + len(selection.test),
        "probe": checksum(arrays) if arrays else None,
    }
    solve = neurofeedback(options, corpus, selection, own)
    return build_task("icn", options, resolved, samples, solve, scorers.icn(), 768 // len(options.layers) + 1)
