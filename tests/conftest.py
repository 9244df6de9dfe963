import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from threads, here or in subprocesses.
pytest.register_assert_rewrite("tests.equivalence", "tests.running")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ICN_EVALS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Inspect's name for a tiny random Llama."""
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def loads(monkeypatch):
    """Each time that weights are loaded."""
    import transformers

    calls, load = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: calls.append(a) or load(*a, **k)
    )
    return calls
