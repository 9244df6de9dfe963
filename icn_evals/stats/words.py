"""How well words alone predict a label."""

import math
import re
from collections import Counter
from collections.abc import Sequence


def word_margin(examples: Sequence[tuple[str, int]], sentence: str) -> float:
    """Log-odds of label 1, by multinomial naive Bayes with add-one smoothing. No examples give 0."""
    counts: list[Counter[str]] = [Counter(), Counter()]
    for text, label in examples:
        counts[label].update(_words(text))
    vocabulary = counts[0].keys() | counts[1].keys()
    known = [word for word in _words(sentence) if word in vocabulary]

    def evidence(label: int) -> float:
        total = counts[label].total() + len(vocabulary)
        prior = math.log(1 + sum(own == label for _, own in examples))
        return prior + sum(math.log((counts[label][word] + 1) / total) for word in known)

    return evidence(1) - evidence(0)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
