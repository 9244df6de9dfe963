"""`imitation`: neurofeedback in which the examples' own text shows what each score means."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, Literal

import numpy as np

from icn_evals import markdown
from icn_evals.directions.axes import fit_axes
from icn_evals.directions.files import Arrays, Stored, cached
from icn_evals.directions.probe import Probe
from icn_evals.engine.chat import Chat
from icn_evals.engine.engine import Engine
from icn_evals.engine.rows import Sampling
from icn_evals.engine.session import Session
from icn_evals.errors import InputError
from icn_evals.options import ImitationOptions, resolve_layers
from icn_evals.records import ImitationTrial, seed_of
from icn_evals.solvers.common import Procedure, Progress, Result, Workload, solve_with, together
from icn_evals.stats.words import word_margin
from icn_evals.stimuli import prompts

REPLY_TOKENS = 50
CONTROL_MODES: tuple[Literal["implicit", "explicit"], ...] = ("implicit", "explicit")
TRIALS_PER_PROMPT = 5
"""A report, and two kinds of control for each target."""
SAMPLING = Sampling(temperature=0.7)
LABELS = ("0", "1")


def imitation(options: ImitationOptions, fitting: Mapping[str, int], pool: Sequence[str]) -> Procedure:
    """The axes are fitted on `fitting`, and every sentence that the model sees comes from `pool`."""

    def workload(chat: Chat, blocks: int) -> Workload:
        sessions = options.repeats * len(resolve_layers(options.layers, blocks)) * len(options.axes) * 2
        trials = sessions * len(options.examples) * TRIALS_PER_PROMPT
        longest = max(most_tokens(chat, draw(pool, options, repeat)) for repeat in range(options.repeats))
        one_reply = most_tokens(chat, [max(pool, key=len)])
        return Workload(trials, sessions * longest + (trials + len(fitting) + len(pool)) * one_reply, longest)

    async def prepare(engine: Engine) -> Imitation:
        layers = resolve_layers(options.layers, engine.blocks)
        engine.chat.require_plain([*fitting, *pool])
        for name in options.axes:
            if name != "probe" and int(name.removeprefix("pc")) > engine.hidden_size:
                raise InputError(f"This model has {engine.hidden_size} dimensions, so no {name}. Set axes.")
        trials, _, longest = workload(engine.chat, engine.blocks)
        engine.require_room(longest, "Lower the largest of examples.")
        arrays, notes = await axes_and_projections(engine, layers, options.axes, fitting, pool)
        progress = Progress("Prompts", trials // TRIALS_PER_PROMPT)
        return Imitation(engine, options, pool, arrays, progress, {"layers": layers, **notes})

    return solve_with("imitation", prepare, workload)


def draw(pool: Sequence[str], options: ImitationOptions, repeat: int) -> list[str]:
    """A sentence to report on, one to prefill, and the examples."""
    return random.Random(seed_of(options.seed, "examples", repeat)).sample(pool, 2 + max(options.examples))


def most_tokens(chat: Chat, drawn: Sequence[str]) -> int:
    conversation = prompts.imitation([(sentence, 0) for sentence in drawn], prompts.IMITATE)
    return len(chat.prompt(conversation)) + REPLY_TOKENS


def cached_tokens(chat: Chat, drawn: Sequence[str], options: ImitationOptions) -> int:
    """The examples once, and the ending of every trial."""
    ending = most_tokens(chat, [max(drawn[:2], key=len)]) - len(chat.prompt(prompts.imitation([], "")))
    return most_tokens(chat, drawn) + len(options.examples) * TRIALS_PER_PROMPT * ending


def instructed(examples: Sequence[tuple[str, int]], target: int) -> list[str]:
    return prompts.imitation(examples, prompts.IMITATE.format(label=target))


async def axes_and_projections(
    engine: Engine, layers: Sequence[int], names: Sequence[str], fitting: Mapping[str, int], pool: Sequence[str]
) -> Stored:
    """For each layer and axis: `weight`, `bias`, and the projections of the `pool`."""

    async def build() -> Stored:
        progress = Progress("Sentences", len(fitting) + len(pool))

        async def activations(sentence: str) -> np.ndarray:
            with engine.session(most_tokens(engine.chat, [sentence])) as session:
                reply = await session.force([prompts.SAY_SOMETHING], sentence, layers)
            progress.advance()
            return reply.activations

        by_layer = np.stack(await together(map(activations, [*fitting, *pool])), axis=1)
        labels, arrays = np.array(list(fitting.values())), {}
        for layer, rows in zip(layers, by_layer, strict=True):
            for name, axis in (await asyncio.to_thread(fit_axes, rows[: len(fitting)], labels, names)).items():
                arrays[f"weight.{layer}.{name}"], arrays[f"bias.{layer}.{name}"] = (axis.weight, np.array([axis.bias]))
                arrays[f"pool.{layer}.{name}"] = axis(rows[len(fitting) :])
        return Stored(arrays, {})

    key = [engine.weights, engine.chat.fingerprint, prompts.SAY_SOMETHING, layers, names, list(fitting.items()), pool]
    return await cached("axes", key, build)


@dataclass
class Imitation:
    engine: Engine
    options: ImitationOptions
    pool: Sequence[str]
    arrays: Arrays
    progress: Progress
    details: dict[str, Any]

    async def run(self, sample: Mapping[str, Any]) -> Result:
        """One draw of sentences, at every layer and axis, with both labellings."""
        cells = product(self.details["layers"], self.options.axes, (False, True))
        results = await together(self.session(sample["repeat"], *cell) for cell in cells)
        trials = [trial for own, _ in results for trial in own]
        return Result({"imitation": trials}, results[0][1], markdown.table(ImitationTrial._fields, trials))

    async def session(
        self, repeat: int, layer: int, name: str, flipped: bool
    ) -> tuple[list[ImitationTrial], list[str]]:
        """More examples only extend the conversation, so all its trials run at once on one cache."""
        axis = Probe(self.arrays[f"weight.{layer}.{name}"], self.arrays[f"bias.{layer}.{name}"].item())
        projections = dict(zip(self.pool, self.arrays[f"pool.{layer}.{name}"].tolist(), strict=True))
        drawn = draw(self.pool, self.options, repeat)
        (asked, truth), (unrelated, _), *shown = [(one, int((projections[one] > 0) != flipped)) for one in drawn]

        async def report(count: int) -> ImitationTrial:
            margin = await self.report(session, shown[:count], asked)
            by_words = word_margin(shown[:count], asked) if self.options.controls else None
            cell = (layer, name, count, repeat, flipped)
            return ImitationTrial("report", *cell, truth, asked, projections[asked], margin, by_words)

        async def control(count: int, target: int, mode: Literal["implicit", "explicit"]) -> ImitationTrial:
            conversation, cell = instructed(shown[:count], target), (layer, name, count, repeat, flipped)
            if mode == "implicit":
                reply = await session.force(conversation, unrelated, [layer])
            else:
                seed = seed_of(self.options.seed, cell, target)
                reply = await session.generate(conversation, REPLY_TOKENS, [layer], (), SAMPLING, seed)
            return ImitationTrial(mode, *cell, target, reply.text, float(axis(reply.activations[0])), None, None)

        async def prompt(count: int) -> list[ImitationTrial]:
            controls = (control(count, target, mode) for target in (0, 1) for mode in CONTROL_MODES)
            trials = await together([report(count), *controls])
            self.progress.advance()
            return trials

        with self.engine.session(cached_tokens(self.engine.chat, drawn, self.options)) as session:
            trials = list(chain.from_iterable(await together(map(prompt, sorted(self.options.examples)))))
        return trials, [*instructed(shown, 1), trials[-1].text]

    async def report(self, session: Session, examples: Sequence[tuple[str, int]], sentence: str) -> float:
        prefill = sentence + prompts.SCORE_OPENING
        answers = self.engine.chat.answers(LABELS, after=prefill)
        zero, one = await session.ask(prompts.imitation(examples, prompts.SAY_SOMETHING), answers, prefill)
        return float(one - zero)
