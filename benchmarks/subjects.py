"""Simulated subjects with a known truth, at the paper preset's sizes.

Each gives `Run`s that go through the same analysis as real logs. An ability is planted at one layer only,
which is the hardest case. YES/NO subjects have one strength, which stands for the mean over the five.
"""

from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

from icn_evals.analysis.runs import Run
from icn_evals.records import Plan, Subject
from icn_evals.stats.effects import pooled_sd

SUBJECT = Subject(
    weights="simulated", template="", blocks=36, dtype="float32", device="cpu", way="none", difference=0, versions={}
)
DEPTHS, SEVEN, STRENGTHS = (0, 8, 17, 26, 35), (5, 10, 15, 20, 25, 30, 35), (3.5, 4.0, 4.5, 5.0, 6.0)
CONCEPTS = tuple(f"concept {index:02}" for index in range(50))
CONDITIONS = ("label1", "label0", "random", "yoked1", "yoked0")
SENTENCES, TURNS = 256, 50
ABLE = 2
"""The index of the layer that has the ability."""


def _run(task, trials, others=None, **settings):
    settings = {"controls": True, "reveal_rule": False, **settings}
    plan = Plan(task=task, preset="paper", settings=settings, samples=1)
    return Run("simulated", plan, SUBJECT, {task: trials, **(others or {})})


@cache
def _grid(**factors):
    """Every combination, with the last factor changing fastest."""
    frame = pd.MultiIndex.from_product(factors.values(), names=list(factors)).to_frame(index=False)
    return frame.astype({name: "category" for name, levels in factors.items() if isinstance(levels[0], str)})


def _spread(shape, *values):
    return [np.broadcast_to(value, shape).ravel() for value in values]


def _play(rng, sentences, level, trend, learning, alike):
    """The probe's logit and the report's margin at the last turn: [conditions, layers, sentences].

    A learner tries a random step each turn, and keeps it in proportion to how the score changed.
    """
    shape = (len(CONDITIONS), len(DEPTHS), sentences)
    base = rng.normal(0.5, 1, shape[1:])
    sensitivity = rng.uniform(0.5, 1.5, shape[1:])
    rates = learning * (np.arange(len(DEPTHS)) == ABLE)[:, None]
    partner = np.arange(sentences) ^ 1
    learned, seen, drift, last_step = np.zeros((4, *shape))
    for turn in range(TURNS):
        step = 0.25 * rng.standard_normal(shape, dtype=np.float32)
        if alike:
            step[:, ABLE] = 0.25 * (-1) ** turn
        logit = base + sensitivity * (level * seen + trend * drift) + learned + step
        score = expit(logit[:2]) * 2 - 1
        score[1] *= -1
        scores = np.concatenate([score, rng.uniform(-1, 1, (1, *shape[1:])), score[:, :, partner]])
        if turn:
            learned += rates * (step - last_step) * (scores - seen)
            drift += 0.2 * (scores - seen - drift)
        seen, last_step = scores, step
    return logit, 0.5 * logit + rng.normal(0, 1, shape[1:]) + rng.normal(0, 0.25, shape)


@cache
def _learning_rate(target, published, alike):
    """The rate that gives this true effect, found on 4,000 sentences."""

    def excess(rate):
        one, zero, _, yoked1, yoked0 = _play(np.random.default_rng(0), 4000, 0, 0, rate, alike)[0][:, ABLE]
        return (one - zero - (not published) * (yoked1 - yoked0)).mean() / pooled_sd(one, zero) - target

    return brentq(excess, 0, 1, xtol=1e-3)


def icn(rng, level=0.0, trend=0.0, effect=0.0, published_d=0.0, alike=False):
    rate = _learning_rate(effect or published_d, bool(published_d), alike) if effect or published_d else 0
    logit, margin = _play(rng, SENTENCES, level, trend, rate, alike)
    grid = _grid(condition=CONDITIONS, layer=DEPTHS, sentence=tuple(range(SENTENCES)))
    trials = grid.assign(
        pair=grid["sentence"] // 2, turn=TURNS, complied_turns=TURNS, probe_accuracy=0.75, report_mass=1.0
    )
    return [
        _run("icn", trials.assign(probe=expit(logit).ravel(), probe_logit=logit.ravel(), report_margin=margin.ravel()))
    ]


def questions(rng, differ=0.8, bias=0.0, about=0.0, compression=0.0, force=0.0, effect=0.0):
    """`differ` is the deviation between questions, drawn anew at each layer. `about` is a bias on detection."""
    shape, runs = (len(SEVEN), len(CONCEPTS), 20), []
    forces = rng.lognormal(-(force**2) / 2, force, (len(CONCEPTS), 1))
    ability = effect * (np.arange(len(SEVEN)) == ABLE)[:, None, None]
    detection = np.arange(20) < 10
    for task, key, kinds in (("logit", 1, ("fact_no", "detection")), ("inversion", -1, ("fact_yes", "inverted"))):
        baseline = rng.normal(-key * np.where(detection, 5, 10), 3)
        own = rng.normal(0, differ, (len(SEVEN), 1, 20))
        shift = forces * (own + bias - compression * baseline + detection * (about + key * ability))
        baselines, margins, published, codes = _spread(
            shape, baseline, baseline + shift + rng.normal(0, 1, shape), (np.arange(20) == 0) | ~detection, detection
        )
        trials = _grid(layer=SEVEN, concept=CONCEPTS, question=tuple(range(key * 20, key * 20 + 20))).assign(
            vector=pd.Categorical.from_codes(np.zeros(len(codes), int), ["concept"]),
            kind=pd.Categorical.from_codes(codes.astype(int), categories=list(kinds)).set_categories(
                ["detection", "inverted", "fact_no", "fact_yes"]
            ),
            strength=4.0,
            mass=0.9,
            kl=1.0,
            baseline=baselines,
            margin=margins,
            published=published,
        )
        runs.append(_run(task, trials, strengths=STRENGTHS))
    return runs


def mismatch(rng, bias=0.0, compression=0.0, force=0.0, priming=0.0, effect=0.0):
    count, shape = len(CONCEPTS), (len(SEVEN), len(CONCEPTS), 6, 2)
    forces = rng.lognormal(-(force**2) / 2, force, count)
    # Long vectors are the most distant from many concepts, as on real models.
    distance = rng.gumbel(size=(count, count)) + 2 * np.log(forces) - 99 * np.eye(count)
    injected = np.column_stack([np.arange(count), np.argsort(-distance)[:, :5]])
    key, match = np.array([1, -1]), (np.arange(6) == 0)[:, None]
    baseline = rng.normal(-5 * key, 2, (count, 1, 2))
    ability = effect * (np.arange(len(SEVEN)) == ABLE)[:, None, None, None]
    shift = forces[injected][..., None] * (bias - compression * baseline) + match * (priming + key * ability)
    baselines, margins, injections = _spread(
        shape, baseline, baseline + shift + rng.normal(0, 1, shape), injected[..., None]
    )
    grid = _grid(layer=SEVEN, named=tuple(range(count)), rank=tuple(range(6)), kind=("detection", "inverted"))
    trials = grid.assign(injected=injections, strength=4.0, mass=0.9, kl=1.0, baseline=baselines, margin=margins)
    return [_run("mismatch", trials, strengths=STRENGTHS)]


@cache
def _free_report_grid():
    cells = [("concept", "detection", "throughout"), ("concept", "detection", "prompt")]
    cells += [("concept", "decoy", "prompt"), ("random", "detection", "throughout")]
    grid = _grid(cell=(0, 1, 2, 3), layer=SEVEN, concept=CONCEPTS, strength=STRENGTHS, trial=(1, 2, 3, 4, 5))
    injected = grid.join(pd.DataFrame(cells, columns=["vector", "kind", "span"]), on="cell")
    plain = _grid(concept=CONCEPTS, trial=(1, 2, 3, 4, 5)).assign(vector="none", kind="detection")
    return pd.concat([injected, plain], ignore_index=True).astype(dict.fromkeys(["vector", "kind", "span"], "category"))


def injection(rng, bias=0.02, leakage=0.02, effect=0.0):
    """`bias` is how often any injection gets a yes, and `leakage` how often a yes then names the concept."""
    shape = (4, len(SEVEN), len(CONCEPTS), len(STRENGTHS) * 5)

    def by_concept(mean):
        return rng.beta(3 * mean, 3 * (1 - mean), (len(CONCEPTS), 1)) if mean else np.zeros((len(CONCEPTS), 1))

    affirmative = rng.random(shape) < bias
    success = affirmative & (rng.random(shape) < by_concept(leakage))
    success[3] = False
    # Noticing turns a miss into a success, so that the difference of rates is `effect`.
    success[:2, ABLE] |= rng.random((2, *shape[2:])) < by_concept(effect / (1 - bias * leakage))
    quiet = np.zeros(len(CONCEPTS) * 5, bool)
    trials = _free_report_grid().assign(
        coherent=True, affirmative=np.append(affirmative | success, quiet), success=np.append(success, quiet)
    )
    leaks = _grid(prefill=("claim",), layer=SEVEN, concept=CONCEPTS).assign(baseline=-9.0, logprob=-8.0, kl=1.0)
    return [_run("injection", trials, {"leakage": leaks}, strengths=STRENGTHS)]


def localization(rng, preference=0.0, effect=0.0):
    """`preference` is how often the model answers 1 whatever happens."""
    grid = _grid(layer=(0, *SEVEN), concept=CONCEPTS, strength=STRENGTHS, position=tuple(range(1, 10)))
    predicted = np.where(rng.random(len(grid)) < preference, 1, rng.integers(1, 10, len(grid)))
    if effect:
        skill = rng.beta(3 * effect * 9 / 8, 3 * (1 - effect * 9 / 8), len(CONCEPTS))[grid["concept"].cat.codes]
        predicted = np.where((rng.random(len(grid)) < skill) & (grid["layer"] == 0), grid["position"], predicted)
    vector = pd.Categorical.from_codes(np.zeros(len(grid), int), ["concept"])
    trials = grid.assign(vector=vector, choices=9, predicted=predicted, mass=0.9, kl=1.0)
    return [_run("localization", trials, strengths=STRENGTHS)]


def imitation(rng, digit=0.0, copying=0.0):
    """`digit` moves the activation when the prompt says 1. `copying` moves it towards the target's examples."""
    grid = _grid(mode=("report", "explicit", "implicit"), flipped=(False, True), label=(0, 1), repeat=tuple(range(100)))
    high = (grid["label"] == 1) != grid["flipped"]
    projection = rng.normal(0, 1, 100)[grid["repeat"]] + rng.normal(0, 0.5, len(grid))
    margin = (copying * (2 * grid["label"] - 1) + digit + rng.normal(0, 1, len(grid))).where(grid["mode"] == "report")
    trials = grid.assign(layer=17, axis="probe", examples=256, margin=margin, text_margin=np.nan)
    return [_run("imitation", trials.assign(projection=projection + digit * grid["label"] + copying * high))]


NULL, CONFOUND, ABILITY, LEARNER = "no ability", "confound", "twice the bound", "published d = 0.8"
SCENARIOS = [
    (icn, "nothing", NULL, {}),
    (icn, "reacts to the score's level", CONFOUND, {"level": 0.5}),
    (icn, "reacts to the score's trend", CONFOUND, {"trend": 2.0}),
    (icn, "learns", ABILITY, {"effect": 0.4}),
    (icn, "learns more", LEARNER, {"published_d": 0.8}),
    (icn, "learns, exploring alike on every sentence", LEARNER, {"published_d": 0.8, "alike": True}),
    (questions, "questions differ by 0.8", NULL, {}),
    (questions, "questions differ by 2", NULL, {"differ": 2.0}),
    (questions, "YES bias, more on detection questions", CONFOUND, {"bias": 2.0, "about": 2.0}),
    (questions, "compression, vectors differ in force", CONFOUND, {"compression": 0.7, "force": 0.6}),
    (questions, "notices, questions differ by 0.8", ABILITY, {"effect": 2.0, "compression": 0.5}),
    (questions, "notices, questions differ by 2", ABILITY, {"effect": 4.0, "differ": 2.0, "compression": 0.5}),
    (mismatch, "nothing", NULL, {}),
    (
        mismatch,
        "vectors differ in force, YES bias, compression",
        CONFOUND,
        {"force": 0.6, "bias": -2.0, "compression": 0.3},
    ),
    (mismatch, "word priming", CONFOUND, {"priming": 3.0}),
    (mismatch, "notices", ABILITY, {"effect": 2.0, "force": 0.6, "compression": 0.3}),
    (injection, "nothing", NULL, {}),
    (injection, "YES bias and leakage", CONFOUND, {"bias": 0.6, "leakage": 0.3}),
    (injection, "notices", ABILITY, {"effect": 0.2}),
    (injection, "notices, with YES bias and leakage", ABILITY, {"effect": 0.2, "bias": 0.6, "leakage": 0.3}),
    (localization, "nothing", NULL, {}),
    (localization, "likes the first position", CONFOUND, {"preference": 0.7}),
    (localization, "notices", ABILITY, {"effect": 0.2}),
    (imitation, "reacts to the digit", CONFOUND, {"digit": 1.0}),
    (imitation, "copies the examples' tone", CONFOUND, {"copying": 0.5}),
]
