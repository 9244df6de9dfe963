"""What Inspect loads as the entry point. Every `inspect` command imports it, so it stays light."""

import pkgutil
from importlib import import_module

from inspect_ai.model import ModelAPI, modelapi

from icn_evals import tasks

for module in pkgutil.iter_modules(tasks.__path__):
    if not module.name.startswith("_"):
        import_module(f"{tasks.__name__}.{module.name}")


@modelapi(name="hooked")
def hooked() -> type[ModelAPI]:
    from icn_evals.provider import HookedAPI

    return HookedAPI
