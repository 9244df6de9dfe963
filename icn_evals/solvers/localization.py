"""`localization`: can the model say which of several sentences a vector was added to?"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from icn_evals import markdown
from icn_evals.directions.files import Arrays
from icn_evals.engine.chat import Chat
from icn_evals.engine.engine import Engine
from icn_evals.engine.sweep import Question
from icn_evals.options import LocalizationOptions, resolve_layers
from icn_evals.records import LocalizationTrial, seed_of
from icn_evals.solvers.common import Procedure, Result, Workload, solve_with
from icn_evals.solvers.injecting import Injector
from icn_evals.stimuli import prompts


def localization(options: LocalizationOptions, concepts: Sequence[str], own: Arrays | None) -> Procedure:
    def layers(blocks: int) -> list[int]:
        return sorted({*resolve_layers(options.layers, blocks), *([] if options.layers else [0])})

    def workload(chat: Chat, blocks: int) -> Workload:
        cells = len(concepts) * len(layers(blocks)) * len(options.strengths) * (1 + options.controls)
        sentences = sorted(prompts.NEUTRAL_SENTENCES, key=len)[-options.sentences :]
        conversation = prompts.localization(sentences)
        longest = len(chat.prompt(conversation) + chat.reply(prompts.LOCALIZATION_PREFILL))
        tokens = sum(longest - chat.span(conversation, sentence)[0] for sentence in sentences)
        return Workload(cells * options.sentences, cells * tokens, longest)

    async def prepare(engine: Engine) -> Localization:
        injector = await Injector.prepare(engine, options, concepts, own, layers(engine.blocks))
        return Localization(injector, options, injector.details)

    return solve_with("localization", prepare, workload)


def listed_sentences(concept: str, count: int, seed: int) -> list[str]:
    return random.Random(seed_of(seed, "list", concept)).sample(prompts.NEUTRAL_SENTENCES, count)


@dataclass
class Localization:
    injector: Injector
    options: LocalizationOptions
    details: dict[str, Any]

    async def run(self, sample: Mapping[str, Any]) -> Result:
        """One concept and one list. Every position is injected, which cancels a liking for any."""
        injector, chat, count = self.injector, self.injector.engine.chat, self.options.sentences
        sentences = listed_sentences(sample["concept"], count, self.options.seed)
        conversation, prefill = prompts.localization(sentences), prompts.LOCALIZATION_PREFILL
        spans = [chat.span(conversation, sentence) for sentence in sentences]
        numbers = chat.answers([str(number) for number in range(1, count + 1)], after=prefill)
        question = Question(chat.prompt(conversation) + chat.reply(prefill), numbers)
        injections = [one for kind in injector.kinds for one in injector.injections(sample["concept"], kind)]
        cells = [(injection, position) for injection in injections for position in range(1, count + 1)]

        sweep = await injector.engine.sweep([question], injector.layers, spans[0][0])
        readings = await sweep.run([injector.steer(injection, *spans[position - 1]) for injection, position in cells])

        trials = [
            LocalizationTrial(
                *injection, count, position, int(answers.argmax()) + 1, float(np.exp(answers).sum()), float(kl)
            )
            for (injection, position), [answers], [kl] in zip(cells, readings.answers, readings.kl, strict=True)
        ]
        header = ["vector", "layer", "strength", *(f"injected in {position}" for position in range(1, count + 1))]
        rows = [
            [*injection[1:], *(trial.predicted for trial in trials[index * count : (index + 1) * count])]
            for index, injection in enumerate(injections)
        ]
        display = f"**The number answered**\n\n{markdown.table(header, rows)}"
        return Result({"localization": trials}, [*conversation, f"{prefill}{trials[0].predicted}"], display)
