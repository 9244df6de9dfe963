"""One module for each study, found by its presence here. It has:

- `TASKS`, the names of its tasks, and for the report `TITLE`, `QUESTION` and `PUBLISHED_MEASURES`;
- `rows(runs)`, the published and controlled tests of those tasks' runs;
- `headline(trials)`, a few of the same numbers for Inspect's summary.

It may also have `summaries(tests)` for tables across runs, `examples(trials)` for a few replies, `paired(runs)`
for runs that are shown together, `GRADED` if its scorer grades replies, its `ORDER` and `PUBLISHED_NOTE` in the
report, and a module of the same name in `figures`.
"""

import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from itertools import chain
from types import ModuleType

import pandas as pd

from icn_evals.records import Columns


@cache
def studies() -> dict[str, ModuleType]:
    """By task."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    modules = [import_module(f"{__name__}.{name}") for name in names]
    modules.sort(key=lambda module: getattr(module, "ORDER", len(names)))
    return {task: module for module in modules for task in module.TASKS}


def is_graded(task: str) -> bool:
    return getattr(studies()[task], "GRADED", False)


def joined(tables: Sequence[Columns]) -> pd.DataFrame:
    return pd.DataFrame({name: list(chain.from_iterable(table[name] for table in tables)) for name in tables[0]})


def headline_of(task: str, tables: Sequence[Columns]) -> dict[str, float]:
    return studies()[task].headline(joined(tables))
