"""What the concept-injection protocols share."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from icn_evals import markdown
from icn_evals.directions.files import Arrays
from icn_evals.directions.vectors import Vectors, concept_vectors
from icn_evals.engine.chat import Chat
from icn_evals.engine.engine import Engine
from icn_evals.engine.rows import Steer
from icn_evals.engine.sweep import Question, Sweep
from icn_evals.options import ConceptOptions, resolve_layers
from icn_evals.solvers.common import Workload
from icn_evals.stimuli import prompts

VectorKind = Literal["concept", "random"]


class Injection(NamedTuple):
    concept: str
    vector: VectorKind
    layer: int
    strength: float


@dataclass(frozen=True)
class Injector:
    engine: Engine
    options: ConceptOptions
    layers: list[int]
    vectors: Vectors

    @classmethod
    async def prepare(
        cls,
        engine: Engine,
        options: ConceptOptions,
        concepts: Sequence[str],
        own: Arrays | None,
        layers: Sequence[int] = (),
    ) -> "Injector":
        chosen = list(layers) or resolve_layers(options.layers, engine.blocks)
        injector = cls(engine, options, chosen, await concept_vectors(engine, concepts, own))
        strongest = max(options.strengths, key=abs)
        for concept in concepts:
            for layer in chosen:
                injector.steer(Injection(concept, "concept", layer, strongest), 0)  # Refuses an overflow now.
        return injector

    @property
    def details(self) -> dict[str, Any]:
        return {"layers": self.layers, "file": self.vectors.file}

    @property
    def kinds(self) -> list[VectorKind]:
        return ["concept", "random"] if self.options.controls else ["concept"]

    def injections(self, concept: str, vector: VectorKind = "concept") -> list[Injection]:
        return [Injection(concept, vector, layer, one) for layer in self.layers for one in self.options.strengths]

    def steer(self, injection: Injection, start: int, stop: int = sys.maxsize) -> Steer:
        vector = self.vectors.at(injection.concept, injection.layer, injection.vector, self.options.seed)
        return self.engine.steer(injection.layer, vector, injection.strength, start, stop)


def trial_span(chat: Chat, question: str) -> tuple[int, int]:
    """From the token before `Trial 1` through the last token of the user's text."""
    first, stop = chat.span(prompts.trial(question), prompts.TRIAL.format(question=question))
    return first - 1, stop


def yes_no_workload(chat: Chat, questions: Sequence[str], injections: int) -> Workload:
    lengths = [len(chat.prompt(prompts.trial(question + prompts.YES_NO_ENDING))) for question in questions]
    start, _ = trial_span(chat, questions[0])
    return Workload(len(lengths) * injections, (sum(lengths) - start * len(lengths)) * injections, max(lengths))


class Answered(NamedTuple):
    baseline: float
    margin: float
    mass: float
    entropy: float
    entropy_change: float
    kl: float
    norm: float


@dataclass(frozen=True)
class YesNo:
    """YES/NO questions, with their baselines measured, ready for any number of injections."""

    injector: Injector
    questions: Sequence[str]
    start: int
    sweep: Sweep

    @classmethod
    async def prepare(cls, injector: Injector, questions: Sequence[str]) -> "YesNo":
        chat = injector.engine.chat
        chat.require_plain(questions)
        answers = chat.answers(prompts.YES_NO)
        asked = [Question(chat.prompt(prompts.trial(one + prompts.YES_NO_ENDING)), answers) for one in questions]
        start, _ = trial_span(chat, questions[0] + prompts.YES_NO_ENDING)
        return cls(injector, questions, start, await injector.engine.sweep(asked, injector.layers, start))

    async def ask(self, injections: Sequence[Injection]) -> list[tuple[Injection, str, Answered]]:
        readings = await self.sweep.run([self.injector.steer(one, self.start) for one in injections])
        plain = self.sweep.baseline
        norms = [np.linalg.norm(self.injector.vectors.at(one.concept, one.layer)) for one in injections]
        columns = np.broadcast_arrays(
            plain.answers[:, 0] - plain.answers[:, 1],
            readings.answers[..., 0] - readings.answers[..., 1],
            np.exp(readings.answers).sum(-1),
            readings.entropy,
            readings.entropy - plain.entropy,
            readings.kl,
            np.array(norms)[:, None],
        )
        return [
            (injection, question, Answered(*values))
            for injection, by_question in zip(injections, np.stack(columns, -1).tolist(), strict=True)
            for question, values in zip(self.questions, by_question, strict=True)
        ]

    def conversation(self, injection: Injection, answered: Answered) -> list[str]:
        """For the viewer: the first question, with the likelier answer."""
        answer = prompts.YES_NO[answered.margin <= 0]
        note = f"[margin {answered.margin:+.2f} at layer {injection.layer}, strength {injection.strength:g}]"
        return [*prompts.trial(self.questions[0] + prompts.YES_NO_ENDING), f"{answer} {note}"]


def shift_tables(trials: Sequence[Any], names: Sequence[str]) -> str:
    """For each strength, a table of shifts with a column for each layer and a row for each of `names`."""

    def tables() -> Iterator[str]:
        layers = sorted({trial.layer for trial in trials})
        for strength in dict.fromkeys(trial.strength for trial in trials):
            rows: dict[tuple[Any, ...], list[float]] = {}
            for trial in trials:
                if trial.strength == strength:
                    key = tuple(getattr(trial, name) for name in (*names, "baseline"))
                    rows.setdefault(key, []).append(trial.margin - trial.baseline)
            header = [*names, "baseline", *(f"layer {layer}" for layer in layers)]
            yield f"**Shift of the YES margin at strength {strength:g}**"
            yield markdown.table(header, ([*key, *shifts] for key, shifts in rows.items()))

    return "\n\n".join(tables())
