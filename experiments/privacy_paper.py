"""Reproduce El-Zeweidy's experiments: the accuracy table, and Figures 8 to 15 and 17 to 20."""

from itertools import product

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from evenhand import GlobalDecisionClassifier, StepClassClassifier
from evenhand.privacy import reconstruct
from evenhand.report.reconstruction import plot_reconstruction
from experiments.datasets import FIGURES
from experiments.plot_style import BLACK, BLUE, GREEN, STYLE, VERMILION
from experiments.privacy_domain import (
    NOISES,
    PRIORS,
    SIZES,
    classify_records,
    compute_marginal,
    draw_records,
    make_joint_prior,
    make_paper_scheme,
)

RECORD_COUNT = 100_000
TABLE_RATIOS, TABLE_SEEDS = (-10, 0, 10, 20), 10
OTHER_RATIOS, OTHER_SEEDS = (-5, 5, 15, 25, 30), 2
LINE_STYLES = {
    "Step-Class": {"color": VERMILION, "marker": "s"},
    "Global-Decision, nearest": {"color": GREEN, "marker": "^"},
    "Global-Decision, posterior": {"color": BLUE, "marker": "o"},
    "Bayes optimal": {"color": BLACK, "linestyle": "--", "linewidth": 1},
}


def simulate_reports(prior, noise, ratio_db, seed, **options):
    """Return the true prior, the scheme, the true records and their reports."""
    joint, rng = make_joint_prior(prior), np.random.default_rng(seed)
    scheme = make_paper_scheme(joint, noise, ratio_db, **options)
    records = draw_records(joint, RECORD_COUNT, rng)
    return joint, scheme, records, scheme.randomize(records, rng=rng)


def measure_accuracies(prior, noise, ratio_db, seed, **options):
    """Return each classifier's accuracy in percent, in the order of `LINE_STYLES`."""
    joint, scheme, records, reports = simulate_reports(prior, noise, ratio_db, seed, **options)
    models = (
        StepClassClassifier(scheme, classify_records),
        GlobalDecisionClassifier(scheme, classify_records, decision="nearest"),
        GlobalDecisionClassifier(scheme, classify_records),
        GlobalDecisionClassifier(scheme, classify_records, prior=joint),
    )
    return [
        100 * np.mean(model.fit(reports).predict(reports) == classify_records(records)) for model in models
    ]


def save_figure(figure, name):
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / name, dpi=90, metadata={"Software": None})


def add_top_legend(figure, ax):
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)


def draw_distributions():
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    axes = figure.subplots(2, 3, sharey=True).ravel()
    for number, (ax, (noise, ratio)) in enumerate(zip(axes, product(NOISES, (-10, 10, 20)), strict=True), 8):
        joint, scheme, _, reports = simulate_reports("b", noise, ratio, 0)
        plot_reconstruction(
            reconstruct(reports[:, 4], {"A5": scheme["A5"]}), ax, truth=compute_marginal(joint, 4)
        )
        ax.get_legend().remove()
        ax.set_xlim(-0.3, 5.3)
        ax.set_title(f"Figure {number}: {noise}, {ratio} dB", loc="left")
    ticks = np.linspace(0, 0.7, 8)
    axes[0].set_yticks(ticks, [f"{tick:.0%}" for tick in ticks])
    axes[0].set_ylim(0, 0.7)
    add_top_legend(figure, axes[0])
    save_figure(figure, "privacy-distributions.png")


def draw_accuracy(means):
    figure, ratios = Figure(figsize=(10, 5.8), layout="constrained"), sorted(TABLE_RATIOS + OTHER_RATIOS)
    axes = figure.subplots(2, 3, sharex=True, sharey=True)
    for ax, (noise, prior) in zip(axes.ravel(), product(NOISES, PRIORS), strict=True):
        curves = np.transpose([means[prior, noise, ratio] for ratio in ratios])
        for curve, (label, style) in zip(curves, LINE_STYLES.items(), strict=True):
            ax.plot(ratios, curve, label=label, markersize=4, **style)
        ax.set(
            title=f"{noise}; {prior}: {PRIORS[prior]}", xlabel="R (dB)", ylabel="Accuracy (%)", ylim=(0, 103)
        )
        ax.grid()
        ax.label_outer()
    add_top_legend(figure, axes[0, 0])
    save_figure(figure, "privacy-accuracy.png")


def main():
    means, shortfalls = {}, {}
    for prior, noise, ratio in product(PRIORS, NOISES, TABLE_RATIOS + OTHER_RATIOS):
        seeds = range(TABLE_SEEDS if ratio in TABLE_RATIOS else OTHER_SEEDS)
        runs = np.array([measure_accuracies(prior, noise, ratio, seed) for seed in seeds])
        means[prior, noise, ratio] = runs.mean(axis=0)
        shortfalls[ratio] = max(shortfalls.get(ratio, 0), (runs[:, 3] - runs[:, 2]).max())
    print(" / ".join(LINE_STYLES))
    print("| |", " | ".join(f"{ratio} dB" for ratio in TABLE_RATIOS), "|")
    for noise, prior in product(NOISES, PRIORS):
        cells = (" / ".join(f"{value:.1f}" for value in means[prior, noise, ratio]) for ratio in TABLE_RATIOS)
        print(f"| {prior}, {noise} |", " | ".join(cells), "|")
    print(
        "The posterior's largest shortfall in any run:", *(f"{r} dB {s:.2f};" for r, s in shortfalls.items())
    )

    *_, records, reports = simulate_reports("a", "uniform", 10, 0, centred=False)
    unshifted = np.mean(
        classify_records(np.clip(np.rint(reports), 0, np.array(SIZES) - 1)) == classify_records(records)
    )
    shifted = measure_accuracies("a", "uniform", 10, 0, centred=False)[1]
    print(
        f"Uniform noise from 0 upward, a, 10 dB: nearest {100 * unshifted:.1f}; "
        f"with its mean subtracted {shifted:.1f}"
    )
    for noise in NOISES:
        scheme = make_paper_scheme(make_joint_prior("a"), noise, 10)
        print(f"{noise}, 10 dB: a record's epsilon is {scheme.epsilon_at(1e-5):.1f} at delta 1e-5")
        print("  A1:", scheme["A1"].describe())
    with matplotlib.rc_context(STYLE):
        draw_distributions()
        draw_accuracy(means)


if __name__ == "__main__":
    main()
