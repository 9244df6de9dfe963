from collections.abc import Iterator, Sequence

import pandas as pd

from icn_evals.analysis.figures import Drawn, band, level, measured, panels
from icn_evals.analysis.runs import Run

PANELS = {
    "report_accuracy": ("report: accuracy", 0.5),
    "report_cross_entropy": ("report: cross-entropy", 0.693),
    "explicit_control": ("explicit control: d", 0),
    "implicit_control": ("implicit control: d", 0),
}


def figures(runs: Sequence[Run], tests: pd.DataFrame) -> Iterator[Drawn]:
    counts = sorted(runs[0].plan.settings["examples"])
    for layer, at_layer in tests.groupby("layer"):
        figure, axes = panels(len(PANELS), height=3)
        for axis, (measure, (title, null)) in zip(axes, PANELS.items(), strict=True):
            for index, name in enumerate(runs[0].plan.settings["axes"]):
                own = at_layer[at_layer["axis"] == name]
                rows = measured(own, measure, "examples")
                band(axis, rows["examples"].map(counts.index), rows, name, color=f"C{index}")
                if measure.startswith("report"):
                    words = measured(own, measure.replace("report", "text"), "examples")
                    axis.plot(words["examples"].map(counts.index), words["estimate"], "--", color=f"C{index}")
            axis.set_xticks(range(len(counts)), counts)
            axis.set(title=title, xlabel="examples")
            level(axis, null)
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=8)
        caption = f"Layer {layer}, by axis, with 95% intervals. Dashed lines use the examples' words alone."
        yield Drawn(f"layer-{layer}", caption, figure)
