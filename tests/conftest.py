import os

import pytest

os.environ.setdefault(
    "OMP_NUM_THREADS", "1"
)  # Tiny models gain nothing from threads, here or in subprocesses.
pytest.register_assert_rewrite("tests.equivalence")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ICN_EVALS_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
