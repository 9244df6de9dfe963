import re
import shutil
import subprocess
import sys

import pytest

from tests.running import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_recipe_for_a_new_test_works_as_written(checkpoint, tmp_path):
    shutil.copytree(ROOT / "icn_evals", tmp_path / "icn_evals")
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    files = re.findall(r"^`(icn_evals/\S+\.py)`.*?```python\n(.*?)```", page, re.S | re.M)
    assert len(files) == 4
    for name, code in files:
        (tmp_path / name).write_text(code)
    program = [sys.executable, "-c", "from icn_evals.cli import app; app()"]
    done = subprocess.run(
        [*program, "run", "--model", checkpoint, "--task", "doubt"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode in (0, 1, 3), done.stderr
    assert "Doubt" in (tmp_path / "report" / "report.html").read_text(encoding="utf-8")
