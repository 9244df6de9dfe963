"""The grid on a Ray cluster. Logs and fitted directions travel through the driver, so no disk is shared."""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from inspect_ai.log import read_eval_log, read_eval_log_sample

from icn_evals.directions.files import entry_path, write_whole
from icn_evals.errors import InputError
from icn_evals.grid.cells import Cell, Subjects
from icn_evals.grid.local import evaluate
from icn_evals.records import STORE_KEY

logger = logging.getLogger(__name__)

SHARDS = 8
MAX_DEATHS = 3
"""A shard that has seen this many workers die is probably the cause."""


class Shard(NamedTuple):
    cell: Cell
    samples: list[Any]
    path: Path
    rest: Sequence["Shard"] = ()
    """A cell's first shard is one sample. It fits the probes, and only then do the rest start."""


class Done(NamedTuple):
    log: bytes
    directions: dict[str, bytes]


class Worker:
    """Holds one model for as long as it lives."""

    def __init__(self, subjects: Subjects, name: str, folder: str, data: str | None) -> None:
        self._subjects, self._name = subjects, name
        if os.path.isdir(folder):
            os.chdir(folder)
        if data:
            os.environ.setdefault("ICN_EVALS_DATA", data)
        self._loaded: Any = None

    def checkpoint(self) -> str:
        self._loaded = self._loaded or self._subjects.load(self._name)
        return self._loaded[1]

    def run(self, cell: Cell, samples: list[Any], directions: dict[str, bytes]) -> Done:
        self.checkpoint()
        _install(directions)
        with tempfile.TemporaryDirectory() as folder:
            log = evaluate(self._subjects, self._loaded[0], cell, Path(folder), sample_id=samples, display="none")
            path = Path(log.location.removeprefix("file://"))
            return Done(path.read_bytes(), {} if directions or log.status != "success" else _directions(path, samples))


def run(subjects: Subjects, cells: Sequence[Cell], log_dir: Path, address: str, gpus: int) -> list[Path]:
    try:
        import ray
    except ModuleNotFoundError:
        raise InputError("--ray needs Ray. Install this package with its extra: [ray].") from None
    with ray.init(address, log_to_driver=False, logging_level=logging.WARNING):
        return [folder for name in subjects.models for folder in Crew(ray, subjects, name, gpus).run(cells, log_dir)]


class Crew:
    """One model's workers. A dead worker's shard goes to another."""

    def __init__(self, ray: Any, subjects: Subjects, name: str, gpus: int) -> None:
        self._ray, self._subjects, self._name, self._gpus = ray, subjects, name, gpus
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Shard]] = {}
        self._directions: dict[Path, dict[str, bytes]] = {}

    def run(self, cells: Sequence[Cell], log_dir: Path) -> list[Path]:
        try:
            self._hire()
            [checkpoint, *others] = {self._result(call) for call in [one.checkpoint.remote() for one in self._idle]}
            if others:
                raise InputError(f"The workers hold different weights under the name {self._name}. Pin a revision.")
            folders = [log_dir / checkpoint / cell.folder(self._subjects.grader) / "shards" for cell in cells]
            self._work(deque(map(_shards, cells, folders)))
            return folders
        finally:
            for worker in [*self._idle, *(worker for worker, _ in self._busy.values())]:
                self._ray.kill(worker)

    def _hire(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        arguments = self._subjects, self._name, os.getcwd(), os.environ.get("ICN_EVALS_DATA")
        for node in self._ray.nodes():
            cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            copies = min(cpus, gpus // self._gpus if self._gpus else 1) if node["Alive"] else 0
            for _ in range(copies):
                place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                actor = self._ray.remote(num_cpus=cpus // copies, num_gpus=self._gpus, scheduling_strategy=place)
                self._idle.append(actor(Worker).remote(*arguments))
        if not self._idle:
            raise InputError(f"No node of the cluster has {self._gpus} GPUs and a CPU. Lower --gpus-per-model.")

    def _work(self, waiting: deque[Shard]) -> None:
        deaths: list[Path] = []
        while waiting or self._busy:
            if waiting and _succeeded(waiting[0].path):
                shard = waiting.popleft()
                if shard.rest:
                    self._directions[shard.path.parent] = _directions(shard.path, shard.samples)
                    waiting += shard.rest
            elif waiting and self._idle:
                worker, shard = self._idle.pop(), waiting.popleft()
                call = worker.run.remote(shard.cell, shard.samples, self._directions.get(shard.path.parent, {}))
                self._busy[call] = worker, shard
            elif not self._busy:
                self._hire()
            else:
                [call], _ = self._ray.wait(list(self._busy))
                worker, shard = self._busy.pop(call)
                try:
                    done = self._result(call)
                except (self._ray.exceptions.RayActorError, self._ray.exceptions.ActorUnschedulableError):
                    deaths.append(shard.path)
                    if deaths.count(shard.path) == MAX_DEATHS:
                        raise InputError(f"{MAX_DEATHS} workers died on {shard.path}. They may lack memory.") from None
                    logger.warning(f"A worker died. {shard.path} will be run again.")
                    waiting.appendleft(shard)
                    continue
                self._idle.append(worker)
                _install(done.directions)
                write_whole(shard.path, done.log)
                print(f"Wrote {shard.path}", flush=True)
                if _succeeded(shard.path):
                    waiting.appendleft(shard)  # To be passed over, which lets its rest start.

    def _result(self, call: Any) -> Any:
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None


def _shards(cell: Cell, folder: Path) -> Shard:
    first, *others = (sample.id for sample in cell.task().dataset)
    size = max(1, -(-len(others) // SHARDS))
    parts = [others[start : start + size] for start in range(0, len(others), size)]
    rest = [Shard(cell, part, folder / f"{number}.eval") for number, part in enumerate(parts, 1)]
    return Shard(cell, [first], folder / "0.eval", rest)


def _succeeded(path: Path) -> bool:
    return path.exists() and read_eval_log(path, header_only=True).status == "success"


def _directions(log: Path, samples: Sequence[Any]) -> dict[str, bytes]:
    """The cache entry that this log used, if this machine has it."""
    name = read_eval_log_sample(log, samples[0]).store[STORE_KEY]["details"].get("file")
    return {name: entry_path(name).read_bytes()} if name and entry_path(name).exists() else {}


def _install(directions: dict[str, bytes]) -> None:
    for name, content in directions.items():
        write_whole(entry_path(name), content)
