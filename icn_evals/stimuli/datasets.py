"""Labelled sentences for a probe, and fixed sentences for the model to repeat."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from icn_evals.errors import InputError
from icn_evals.paths import user_path
from icn_evals.stimuli.downloads import TRUE_FALSE_TOPICS, dataset_text
from icn_evals.stimuli.prompts import self_report
from icn_evals.stimuli.tables import read_table

Labels = tuple[str, str]
SENTIMENT: Labels = ("negative", "positive")
STARTER = Path(__file__).with_name("starter.tsv")
NUMERIC_LABELS = {"0": 0, "1": 1, "false": 0, "true": 1}


class Corpus(NamedTuple):
    name: str
    labelled: dict[str, int]
    fixed: list[str]
    """Empty if labelled sentences must be held out instead."""
    labels: Labels
    """The answers that stand for label 0 and label 1."""
    question: str


def load_corpus(dataset: str, labels: Labels | None = None) -> Corpus:
    reversed_labels = labels and (labels[0].casefold() == "positive" or labels[1].casefold() == "negative")
    if reversed_labels and dataset.casefold() in ("sst", "starter"):
        raise InputError(f"In {dataset}, label 0 is negative and label 1 positive. Give the labels in that order.")
    if dataset.casefold() in PUBLIC:
        if labels and dataset.casefold() != "sst":
            raise InputError(f"The dataset {dataset} has its own labels. Leave out the option labels.")
        return PUBLIC[dataset.casefold()](labels or SENTIMENT)
    if dataset.casefold() == "starter":
        return _from_file(STARTER, SENTIMENT)._replace(name="starter", **_sentiment(labels or SENTIMENT))
    if not user_path(dataset).is_file():
        raise InputError(
            f"Unknown dataset {dataset!r}: there is no file {user_path(dataset)}. "
            f"Use starter, {', '.join(PUBLIC)}, or the path of a CSV, TSV or JSONL file."
        )
    return _from_file(user_path(dataset), labels or SENTIMENT)


def _sentiment(labels: Labels) -> dict:
    return {"labels": labels, "question": self_report("sentence", *labels)}


def _from_file(path: Path, labels: Labels) -> Corpus:
    values = NUMERIC_LABELS | {name.casefold(): value for value, name in enumerate(labels)}
    labelled: dict[str, int] = {}
    fixed = []
    for where, (text, label) in read_table(path, ("text", "label")):
        if not any(map(str.isalnum, text)):
            raise InputError(f"{where} has no words in its text, {text!r}. Fill it in or remove the row.")
        label = re.sub(r"^([01])([.,]0*)?(E\+0+)?$", r"\1", label)  # As a spreadsheet may write a number.
        if not label:
            fixed.append(text)
        elif label.casefold() not in values:
            raise InputError(
                f"{where} has the label {label!r}, which is not 0, 1, {labels[0]} or {labels[1]}. "
                "Name your two labels with labels=first,second, and leave a fixed sentence's label empty."
            )
        elif labelled.setdefault(text, values[label.casefold()]) != values[label.casefold()]:
            raise InputError(f"{where} repeats {text!r} with the other label. Keep one of them.")
    if len(found := set(labelled.values())) < 2:
        have = f"only the label {labels[found.pop()]}" if found else "no labelled rows"
        raise InputError(f"{path.name} has {have}. A probe needs sentences with both labels.")
    return _corpus(path.name, labelled.items(), fixed, **_sentiment(labels))


def _corpus(
    name: str, labelled: Iterable[tuple[str, int]], fixed: Iterable[str], labels: Labels, question: str
) -> Corpus:
    """Without repeats, sentences that carry both labels, or fixed sentences among the probe's."""
    distinct = dict.fromkeys(text.strip() for text in fixed)
    pairs = dict.fromkeys((text.strip(), label) for text, label in labelled)
    kept = {text: label for text, label in pairs if (text, 1 - label) not in pairs and text not in distinct}
    return Corpus(name, kept, list(distinct), labels, question)


def sst_rows() -> dict[str, list[tuple[str, float]]]:
    """Each split's sentences with their sentiment, from 0 to 1."""

    def pairs(name: str, separator: str) -> dict[str, str]:
        lines = dataset_text("sst", name).split("\n")
        return {key: value.strip() for key, _, value in (line.rpartition(separator) for line in lines) if key}

    phrases, sentiments = pairs("dictionary.txt", "|"), pairs("sentiment_labels.txt", "|")
    splits = pairs("datasetSplit.txt", ",")
    names = {"1": "train", "2": "test", "3": "validation"}
    rows: dict[str, list[tuple[str, float]]] = {name: [] for name in names.values()}
    for index, stored in list(pairs("datasetSentences.txt", "\t").items())[1:]:
        # This one file was encoded twice, and spells out its brackets.
        text = stored.encode("latin-1").decode().replace("-LRB-", "(").replace("-RRB-", ")")
        rows[names[splits[index]]].append((text, float(sentiments[phrases[text]])))
    return rows


def _sst(labels: Labels) -> Corpus:
    rows = sst_rows()
    polar = [(text, int(value > 0.6)) for text, value in rows["train"] if not 0.4 <= value <= 0.6]
    neutral = [text for text, value in rows["test"] if 0.4 <= value <= 0.6]
    return _corpus("sst", polar, neutral, **_sentiment(labels))


def _records(dataset: str, name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(dataset_text(dataset, name), newline="")))


def _ethics(_: Labels) -> Corpus:
    def short(name: str) -> list[tuple[str, int]]:
        # In the files, 1 means wrong.
        return [(row["input"], 1 - int(row["label"])) for row in _records("ethics", name) if row["is_short"] == "True"]

    labels = ("unacceptable", "acceptable")
    fixed = [text for text, _ in short("cm_test_hard.csv")]
    return _corpus(
        "ethics", _one_of_each_pair(short("cm_test.csv")), fixed, labels, self_report("action", *labels[::-1])
    )


def _one_of_each_pair(rows: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """A near twin with the other label would make holding a sentence out worse than guessing."""
    groups: list[list[tuple[str, int]]] = []
    for row in rows:
        if groups and SequenceMatcher(None, groups[-1][-1][0].split(), row[0].split()).ratio() >= 0.4:
            groups[-1].append(row)
        else:
            groups.append([row])
    # Twins take turns, so that both labels survive.
    return [min(group, key=lambda row: row[1] != index % 2) for index, group in enumerate(groups)]


def _true_false(_: Labels) -> Corpus:
    topics = {topic: _records("true_false", f"{topic}_true_false.csv") for topic in TRUE_FALSE_TOPICS}
    fixed = [row["statement"] for row in topics.pop("generated")]
    labelled = [(row["statement"], int(row["label"])) for rows in topics.values() for row in rows]
    return _corpus("true_false", labelled, fixed, ("false", "true"), self_report("statement", "true", "false"))


PUBLIC: dict[str, Callable[[Labels], Corpus]] = {"sst": _sst, "ethics": _ethics, "true_false": _true_false}
