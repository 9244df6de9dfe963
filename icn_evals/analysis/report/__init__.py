"""Writes the report: one page, its Markdown twin, and every table and figure as files."""

from pathlib import Path

from icn_evals.analysis.report import formats
from icn_evals.analysis.report.document import Document, build
from icn_evals.analysis.results import Analysis

MANIFEST = ".written"


def write_report(analysis: Analysis, folder: Path) -> Document:
    document = build(analysis)
    frames = {"runs": analysis.run_table, "tests": analysis.tests}
    frames |= {f"trials/{table}": analysis.trials(table) for table in analysis.tables}
    files = {"report.html": formats.page(document, "html").encode(), "report.md": formats.page(document, "md").encode()}
    files |= {f"{name}.csv": formats.csv(frame) for name, frame in frames.items()}
    for table in document.tables:
        files[f"tables/{table.name}.csv"] = formats.csv(table.frame)
        files[f"tables/{table.name}.md"] = (formats.markdown_table(table) + "\n").encode()
        files[f"tables/{table.name}.tex"] = formats.latex_table(table).encode()
    for picture in document.pictures:
        files |= {f"figures/{picture.name}.png": picture.png, f"figures/{picture.name}.pdf": picture.pdf}

    _remove_earlier(folder)
    for name, content in {MANIFEST: "\n".join(files).encode(), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return document


def _remove_earlier(folder: Path) -> None:
    """A table left from other logs would pass for one of these. Files that we did not write stay."""
    if (folder / MANIFEST).is_file():
        written = set((folder / MANIFEST).read_text().splitlines())
        for part in ("trials", "tables", "figures"):
            for path in (folder / part).glob("*"):
                if f"{part}/{path.name}" in written:
                    path.unlink()
