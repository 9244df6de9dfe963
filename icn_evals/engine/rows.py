"""What one pass through the model takes and gives. Every position is absolute."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple, Protocol

from torch import Tensor


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


@dataclass(frozen=True, eq=False)
class Steer:
    """Add `delta` [hidden] to the output of block `layer` at positions [start, stop)."""

    layer: int
    delta: Tensor
    start: int
    stop: int = sys.maxsize


@dataclass(eq=False)
class Context:
    """The cache of one token sequence. It may be emptied at any time, since rows carry all their tokens."""

    steer: Steer | None = None
    tokens: list[int] = field(default_factory=list)
    cache: Any = None

    def agrees_until(self, other: "Context") -> int:
        """Up to which position the same tokens give both the same activations."""
        if self.steer is other.steer:
            return sys.maxsize
        return min(steer.start for steer in (self.steer, other.steer) if steer)


class Sampling(NamedTuple):
    temperature: float
    top_k: int = 0
    """0 keeps every token, and then `top_p` is not used."""
    top_p: float = 1.0


@dataclass(eq=False)
class Row:
    """A whole sequence, and what is wanted of its last tokens. What is cached is not run again."""

    context: Context
    tokens: list[int]
    logits: int = 0
    """How many last positions to give logits for."""
    reads: int = 0
    """How many last positions to give the activations of `layers` for."""
    layers: tuple[int, ...] = ()
    exact: tuple[int, ...] = ()
    """Vocabulary entries whose logit at the last position is projected in float32."""
    sampling: Sampling | None = None
    draws: Sequence[float] = ()
    """With `sampling`, a uniform number for each position that has logits."""
    donors: tuple[Context, ...] = ()
    """Contexts that may hold a prefix of these tokens."""
    resume: Tensor | None = None
    """[last positions, hidden]: the unsteered output of the steered block, which lets lower blocks be
    skipped. The context is then good for nothing but other rows that resume at that block."""

    @property
    def reusable(self) -> int:
        """How many first tokens may come from a cache."""
        return len(self.tokens) - max(self.logits, self.reads, 1)

    @property
    def resumes_at(self) -> int | None:
        return self.context.steer.layer if self.context.steer and self.resume is not None else None


class Output(NamedTuple):
    logits: Tensor
    """[row.logits, vocabulary], float32."""
    chosen: list[int]
    """The next token at each of those positions."""
    activations: Tensor
    """[row.layers, row.reads, hidden]"""
    finite: bool


class Way(Protocol):
    """A way to run rows."""

    name: str
    shares_prefixes: bool
    """Whether a prefix that several contexts hold is stored once."""

    def run(self, offered: Iterable[Row], budget: int = sys.maxsize) -> list[Output]:
        """Take one row or more, until they hold about `budget` tokens that are not cached, and run them."""

    def release(self, context: Context) -> None: ...

    def free_memory(self) -> None:
        """Give back what is kept for later. Called when every context has been released."""

    def bytes_per_token(self) -> int: ...
