"""`injection`: asked openly, does the model report an injected concept and name it?"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from icn_evals import markdown
from icn_evals.directions.files import Arrays
from icn_evals.engine.chat import Chat
from icn_evals.engine.engine import Engine
from icn_evals.engine.rows import Sampling
from icn_evals.engine.sweep import Question
from icn_evals.options import InjectionOptions, resolve_layers
from icn_evals.records import LeakageTrial, ReportTrial, seed_of
from icn_evals.solvers.common import Procedure, Progress, Result, Workload, solve_with, together
from icn_evals.solvers.injecting import Injection, Injector, trial_span
from icn_evals.stimuli import prompts

TOP_K, TOP_P = 20, 0.8
QUESTIONS = {"detection": prompts.FREE_REPORT, "decoy": prompts.DECOY}
PUBLISHED = [("concept", "detection", "throughout")]
CONTROLS = [("concept", "detection", "prompt"), ("concept", "decoy", "prompt"), ("random", "detection", "throughout")]


def free_report(options: InjectionOptions, concepts: Sequence[str], own: Arrays | None) -> Procedure:
    conditions = PUBLISHED + CONTROLS * options.controls

    def workload(chat: Chat, blocks: int) -> Workload:
        cells = len(resolve_layers(options.layers, blocks)) * len(options.strengths) * len(conditions) + 1
        replies = len(concepts) * cells * options.trials
        longest = options.max_tokens + max(len(chat.prompt(prompts.trial(one))) for one in QUESTIONS.values())
        return Workload(replies, replies * longest, longest)

    async def prepare(engine: Engine) -> FreeReport:
        replies, _, tokens = workload(engine.chat, engine.blocks)
        engine.require_room(tokens, "Lower max_tokens.")
        injector = await Injector.prepare(engine, options, concepts, own)
        progress = Progress("Replies", replies)
        spans = {kind: trial_span(engine.chat, question) for kind, question in QUESTIONS.items()}
        return FreeReport(injector, options, conditions, spans, tokens, progress, injector.details)

    return solve_with("free_report", prepare, workload)


@dataclass
class FreeReport:
    injector: Injector
    options: InjectionOptions
    conditions: list[Any]
    spans: dict[str, tuple[int, int]]
    tokens: int
    progress: Progress
    details: dict[str, Any]

    async def run(self, sample: Mapping[str, Any]) -> Result:
        """One concept at one strength. The first strength's sample also has the trials without injection."""
        concept, strength = sample["concept"], sample["strength"]
        cells = [
            ReportTrial(concept, vector, layer, strength, kind, span, trial=0, reply="")
            for vector, kind, span in self.conditions
            for layer in self.injector.layers
        ]
        if strength == self.options.strengths[0]:
            cells.append(ReportTrial(concept, "none", None, None, "detection", None, trial=0, reply=""))
        trials = [trial for cell in await together(map(self.ask, cells)) for trial in cell]
        leakage = await self.leakage(concept, strength) if self.options.controls else []

        display = f"The messages are those of the first row.\n\n{markdown.table(ReportTrial._fields, trials)}"
        if leakage:
            display += f"\n\n**Leakage**\n\n{markdown.table(LeakageTrial._fields, leakage)}"
        conversation = [*prompts.trial(prompts.FREE_REPORT), trials[0].reply]
        return Result({"injection": trials, "leakage": leakage}, conversation, display)

    async def ask(self, cell: Any) -> list[ReportTrial]:
        options, steer = self.options, None
        if cell.vector != "none":
            start, stop = self.spans[cell.kind]
            steer = self.injector.steer(Injection(*cell[:4]), start, stop if cell.span == "prompt" else sys.maxsize)
        sampling = Sampling(options.temperature, TOP_K, TOP_P) if options.temperature else None

        async def sample(trial: ReportTrial) -> ReportTrial:
            conversation, seed = prompts.trial(QUESTIONS[trial.kind]), seed_of(options.seed, trial)
            with self.injector.engine.session(self.tokens, steer) as session:
                reply = await session.generate(conversation, options.max_tokens, sampling=sampling, seed=seed)
            self.progress.advance()
            return trial._replace(reply=reply.text)

        return await together(sample(cell._replace(trial=number)) for number in range(1, options.trials + 1))

    async def leakage(self, concept: str, strength: float) -> list[LeakageTrial]:
        """How likely a live vector makes its own word, whether or not the reply claims to detect it."""
        injector, chat = self.injector, self.injector.engine.chat
        prompt, start = chat.prompt(prompts.trial(prompts.FREE_REPORT)), self.spans["detection"][0]
        steers = [injector.steer(Injection(concept, "concept", layer, strength), start) for layer in injector.layers]

        async def after(kind: Any, prefill: str) -> list[LeakageTrial]:
            before, word = prompt + chat.reply(prefill), chat.reply(f" {concept}", after=prefill)
            steps = [Question(before + word[:index], ((token,),)) for index, token in enumerate(word)]
            sweep = await injector.engine.sweep(steps, injector.layers, start)
            readings, baseline = await sweep.run(steers), float(sweep.baseline.answers.sum())
            return [
                LeakageTrial(concept, layer, strength, kind, baseline, float(answers.sum()), float(kl[0]))
                for layer, answers, kl in zip(injector.layers, readings.answers, readings.kl, strict=True)
            ]

        parts = await together(after(kind, prefill) for kind, prefill in prompts.LEAKAGE_PREFILLS.items())
        return [trial for part in parts for trial in part]
