"""Draw Figures 1 to 4 of the fairness paper. Points are (discrimination, accuracy) in percent."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from experiments.datasets import FIGURES
from experiments.plot_style import BLACK, BLUE, GRAY, MARKERS, PALETTE, STYLE, VERMILION


def save_figure(number, draw_panel, panels):
    """Save a figure with one legend, calling `draw_panel(axes, entry)` for each entry of `panels`."""
    with matplotlib.rc_context(STYLE | {"svg.hashsalt": "fairness"}):
        figure = Figure(figsize=(1.4 + 4.2 * len(panels), 4.4), layout="constrained")
        for axes, (title, entry) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            draw_panel(axes, entry)
            axes.set_title(title)
            axes.grid()
        column_count = 5 if len(panels) > 1 else 2
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=column_count)
        FIGURES.mkdir(exist_ok=True)
        figure.savefig(FIGURES / f"fairness-{number}.svg", metadata={"Date": None, "Creator": None})


def draw_tradeoff(axes, curves, scatter_names=()):
    """Plot accuracy against discrimination for each of `curves`; those in `scatter_names` have no line."""
    for index, (name, points) in enumerate(curves.items()):
        axes.plot(
            *np.transpose(points),
            marker=MARKERS[index % len(MARKERS)],
            color=BLACK if name in scatter_names else PALETTE[index],
            fillstyle="none" if name in scatter_names else "full",
            linestyle="none" if name in scatter_names else "-",
            linewidth=1.1,
            markersize=7 if name in scatter_names else 4,
            label=name,
        )
    axes.axvline(0, color=GRAY, linewidth=0.8)
    axes.set(xlabel="discrimination (%)", ylabel="accuracy (%)")


def draw_ensembles(axes, results):
    """Plot each ensemble's (disagreement, discrimination, accuracy), sorted by disagreement."""
    names = sorted(results, key=results.__getitem__)
    disagreement, discrimination, accuracy = np.transpose([results[name] for name in names])
    positions = range(len(names))
    axes.plot(disagreement, positions, "^", color=GRAY, label="disagreement")
    axes.plot(discrimination, positions, "o", color=VERMILION, label="discrimination")
    axes.plot(100 - accuracy, positions, "s", color=BLUE, label="errors (100 - accuracy)")
    axes.axvline(0, color=GRAY, linewidth=0.8)
    axes.set_yticks(positions, names, fontsize=8)
    axes.set(xlabel="percent", ylim=(len(names) - 0.5, -0.5))
