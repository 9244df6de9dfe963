"""`imitation`: neurofeedback in which the examples' own text shows what each score means."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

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
from icn_evals.solvers.common import Procedure, Progress, Result, Workload, in_background, solve_with, together
from icn_evals.stats.words import word_margin
from icn_evals.stimuli import prompts

REPLY_TOKENS = 50
TRIALS: list[tuple[Any, int | None]] = [
    ("report", None),
    *((mode, target) for target in (0, 1) for mode in ("implicit", "explicit")),
]
"""Each mode and target that is run with one set of examples."""
SAMPLING = Sampling(temperature=0.7)
LABELS = ("0", "1")


def imitation(options: ImitationOptions, fitting: Mapping[str, int], pool: Sequence[str]) -> Procedure:
    """The axes are fitted on `fitting`, and every sentence that the model sees comes from `pool`."""

    def workload(chat: Chat, blocks: int) -> Workload:
        sessions = options.repeats * len(resolve_layers(options.layers, blocks)) * len(options.axes) * 2
        trials = sessions * len(options.examples) * len(TRIALS)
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
        endings = len(options.examples) * len(TRIALS) * ending_tokens(engine.chat, max(pool, key=len))
        engine.require_room(longest, "Lower the largest of examples.", endings)
        arrays, notes = await axes_and_projections(engine, layers, options.axes, fitting, pool)
        progress = Progress("Trials", trials)
        return Imitation(engine, options, pool, arrays, progress, {"layers": layers, **notes})

    return solve_with("imitation", prepare, workload)


def draw(pool: Sequence[str], options: ImitationOptions, repeat: int) -> list[str]:
    """A sentence to report on, one to prefill, and the examples."""
    return random.Random(seed_of(options.seed, "examples", repeat)).sample(pool, 2 + max(options.examples))


def most_tokens(chat: Chat, drawn: Sequence[str]) -> int:
    conversation = prompts.imitation([(sentence, 0) for sentence in drawn], prompts.IMITATE)
    return len(chat.prompt(conversation)) + REPLY_TOKENS


def ending_tokens(chat: Chat, sentence: str) -> int:
    """The most that a trial on this sentence adds to the examples."""
    return max(REPLY_TOKENS, len(chat.reply(sentence))) + len(chat.prompt([prompts.IMITATE]))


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
            for name, axis in (await in_background(fit_axes, rows[: len(fitting)], labels, names)).items():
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

        async def trial(count: int, mode: Any, target: int | None) -> ImitationTrial:
            examples, cell = shown[:count], (layer, name, count, repeat, flipped)
            if target is None:
                margin = await self.report(session, examples, asked)
                by_words = word_margin(examples, asked) if self.options.controls else None
                found = ImitationTrial(mode, *cell, truth, asked, projections[asked], margin, by_words)
            else:
                conversation, seed = instructed(examples, target), seed_of(self.options.seed, cell, target)
                if mode == "implicit":
                    text, [activations] = await session.force(conversation, unrelated, [layer])
                else:
                    text, [activations] = await session.generate(
                        conversation, REPLY_TOKENS, [layer], (), SAMPLING, seed
                    )
                found = ImitationTrial(mode, *cell, target, text, float(axis(activations)), None, None)
            self.progress.advance()
            return found

        first, *rest = plan = [(count, *kind) for count in sorted(self.options.examples) for kind in TRIALS]
        endings = len(plan) * ending_tokens(self.engine.chat, max(asked, unrelated, key=len))
        with self.engine.session(most_tokens(self.engine.chat, drawn) + endings) as session:
            # The first waits for the session's turn at the memory, so that a waiting session holds no long prompts.
            trials = [await trial(*first), *await together(trial(*one) for one in rest)]
        return trials, [*instructed(shown, 1), trials[-1].text]

    async def report(self, session: Session, examples: Sequence[tuple[str, int]], sentence: str) -> float:
        prefill = sentence + prompts.SCORE_OPENING
        answers = self.engine.chat.answers(LABELS, after=prefill)
        zero, one = await session.ask(prompts.imitation(examples, prompts.SAY_SOMETHING), answers, prefill)
        return float(one - zero)
