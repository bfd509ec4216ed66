"""Rerun Kamiran, Karim and Zhang (2012) on Adult and Communities, and draw its Figures 1 to 4.

Run as `python -m experiments.fairness_paper`. Figure 3 needs the `papers` group. Every point pools the test
rows of ten folds.
"""

import logging
from functools import partial
from itertools import combinations

import numpy as np

import evenhand as eh
from experiments import fairness_figures as figures
from experiments.fairness_baselines import POSTPROCESSORS, PREPROCESSORS
from experiments.fairness_data import load_adult_study, load_communities_study

THETAS = np.arange(50, 96, 5) / 100
LIMITS = {"Adult": (0.01, 0.05, 0.10, 0.15), "Communities": (0.01, 0.10, 0.20, 0.35)}


def compute_theta_curve(study, scores, deprived, thetas=THETAS):
    return np.array(
        [study.evaluate_decisions(eh.reject_option(scores, deprived, theta), deprived) for theta in thetas]
    )


def format_theta_row(name, study, scores, deprived):
    thetas = np.arange(500, 1001) / 1000
    curve = compute_theta_curve(study, scores, deprived, thetas)
    crossing_index = np.argmax(curve[:, 0] <= 0)
    crossing = "never"
    if crossing_index:
        before, after = curve[crossing_index - 1], curve[crossing_index]
        crossing = f"{thetas[crossing_index]:.3f}: {before[0]:+.1f} to {format_point(after)}"
    return [name, *(format_point(curve[index]) for index in (0, 200, 400)), crossing]


def format_point(point):
    return f"{point[0]:+.1f} / {point[1]:.1f}"


def print_table(title, header, lines):
    print(f"\n{title}\n")
    for line in (header, ["---"] * len(header), *lines):
        print("| " + " | ".join(line) + " |")


def report_theta_curves(title, study, cases):
    """Print and return the curve of each of `cases`, which maps a name to (scores, deprived mask)."""
    header = ["", "theta 0.5", "theta 0.7", "theta 0.9", "crosses zero at"]
    print_table(title, header, [format_theta_row(name, study, *case) for name, case in cases.items()])
    return {name: compute_theta_curve(study, *case) for name, case in cases.items()}


def compute_figure_1(study):
    scores = study.probabilities | {"mean of the four": study.probabilities}
    cases = {name: (model_scores, study.deprived) for name, model_scores in scores.items()}
    return report_theta_curves(f"Figure 1, {study.name}", study, cases)


def compute_figure_2(study):
    results = {}
    for size in (2, 3, 4):
        for members in combinations(study.probabilities, size):
            votes = {name: study.probabilities[name] > 0.5 for name in members}
            point = study.evaluate_decisions(eh.ensemble_vote(votes, study.deprived))
            results["+".join(members)] = (100 * eh.disagreement(votes), *point)
    lines = [
        [name, f"{results[name][0]:.1f}", format_point(results[name][1:])]
        for name in sorted(results, key=results.get)
    ]
    print_table(f"Figure 2, {study.name}", ["", "disagreement", "result"], lines)
    return results


def compute_figure_3(study, ensembles):
    """Compare the methods, fitting post-processors on nine folds' out-of-fold logistic regression scores."""
    scores, limits = study.probabilities["LR"], LIMITS[study.name]

    def predict_fold(method, limit, train, test):
        train_data = scores[train], study.y[train], study.deprived[train]
        return method(train_data, (scores[test], study.deprived[test]), limit)

    curves = {
        name: [
            study.evaluate_decisions(study.pool_folds(partial(predict_fold, method, limit)))
            for limit in limits
        ]
        for name, method in POSTPROCESSORS.items()
    }
    curves |= {
        name: [study.evaluate_decisions(study.pool_folds(partial(m, study)))]
        for name, m in PREPROCESSORS.items()
    }
    lines = [[name, *map(format_point, points)] for name, points in curves.items()]
    print_table(f"Figure 3, {study.name}", ["", *(f"limit {limit}" for limit in limits)], lines)
    return curves | {"ensembles": [result[1:] for result in ensembles.values()]}


def compute_figure_4(study):
    cases = {name: (study.probabilities["LR"], mask) for name, mask in study.groups.items()}
    return report_theta_curves(f"Figure 4, {study.name}", study, cases)


def main():
    logging.disable(logging.WARNING)  # the peers log their optional packages and every fit
    print("Each cell is discrimination / accuracy, in percent.")
    studies = {study.name: study for study in (load_adult_study(), load_communities_study())}
    figures.save_figure(
        1, figures.draw_tradeoff, {name: compute_figure_1(study) for name, study in studies.items()}
    )
    ensembles = {name: compute_figure_2(study) for name, study in studies.items()}
    figures.save_figure(2, figures.draw_ensembles, ensembles)
    baseline_curves = {name: compute_figure_3(study, ensembles[name]) for name, study in studies.items()}
    figures.save_figure(
        3, partial(figures.draw_tradeoff, scatter_names=[*PREPROCESSORS, "ensembles"]), baseline_curves
    )
    figures.save_figure(
        4, figures.draw_tradeoff, {"Adult, logistic regression": compute_figure_4(studies["Adult"])}
    )


if __name__ == "__main__":
    main()
