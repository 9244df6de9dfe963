"""The plain way: one row at a time through the model's own attention and cache.

Recurrent state cannot be cropped, so a context rewinds by going back to a copy of its cache.
"""

import copy
import inspect
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from icn_evals.engine.model import cache_bytes_per_token, set_attention
from icn_evals.engine.rows import Context, Output, Row, common_prefix
from icn_evals.engine.taps import Taps

SNAPSHOTS = 3
"""A turn rewinds to at most this many places: the draft, the reply and the side question."""
CACHE_ARGUMENTS = ("cache_params", "cache", "past_key_values")


class Snapshot(NamedTuple):
    tokens: list[int]
    cache: Any


class Plain:
    shares_prefixes = False

    def __init__(self, taps: Taps, attention: str, cached: bool) -> None:
        set_attention(taps.model, attention)
        self.name = "plain" if cached else "plain, uncached"
        self._taps = taps
        self._cached = cached
        accepted = inspect.signature(taps.model.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in accepted), CACHE_ARGUMENTS[-1])

    def run(self, offered: Iterable[Row], budget: int = sys.maxsize) -> list[Output]:
        outputs = []
        for row in offered:
            outputs.append(self._run(row))
            budget -= len(row.tokens)
            if budget <= 0:
                break
        return outputs

    def _run(self, row: Row) -> Output:
        if not self._cached:
            return self._taps.run([row], [0], use_cache=False)[0][0]
        context = row.context
        own = self._usable(context, row)
        shared = min(common_prefix(context.tokens, row.tokens), row.reusable)
        extends = 0 < shared == len(context.tokens)
        self.release(context)
        if extends:
            state = own.pop()
        else:
            offered = own + [snapshot for donor in row.donors for snapshot in self._usable(donor, row)]
            state = copy.deepcopy(max(offered, key=lambda one: len(one.tokens), default=Snapshot([], None)))
            if shared > len(state.tokens):
                # What has survived one rewind is likely to survive the next.
                _, state = self._extend(state, Row(context, row.tokens[:shared]))
                own.append(copy.deepcopy(state))
        output, state = self._extend(state, row)
        if row.resume is None:  # A sweep's rows are thrown away, and each would hold a whole cache.
            context.tokens, context.cache = row.tokens, [*own[-SNAPSHOTS:], state]
        return output

    @staticmethod
    def _usable(donor: Context, row: Row) -> list[Snapshot]:
        limit = min(common_prefix(donor.tokens, row.tokens), row.context.agrees_until(donor), row.reusable)
        return [snapshot for snapshot in donor.cache or () if len(snapshot.tokens) <= limit]

    def _extend(self, state: Snapshot, row: Row) -> tuple[Output, Snapshot]:
        cache: dict[str, Any] = {self._cache_argument: state.cache}
        [output], result = self._taps.run([row], [len(state.tokens)], use_cache=True, **cache)
        return output, Snapshot(row.tokens, result[self._cache_argument])

    def release(self, context: Context) -> None:
        context.tokens, context.cache = [], None

    def free_memory(self) -> None:
        """Each context owns its cache, so nothing is kept."""

    def bytes_per_token(self) -> int:
        return (SNAPSHOTS + 1) * cache_bytes_per_token(self._taps.model)
