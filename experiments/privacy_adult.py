"""Randomize Adult, reconstruct its ages, and measure naive Bayes accuracy as a function of epsilon."""

import matplotlib
import numpy as np
import polars as pl
from matplotlib.figure import Figure
from sklearn.metrics import log_loss
from sklearn.naive_bayes import CategoricalNB

from evenhand import RandomizedNaiveBayes
from evenhand.privacy import RandomizedResponse, Scheme, UniformNoise, reconstruct
from evenhand.report.reconstruction import plot_reconstruction
from experiments.datasets import DATA
from experiments.plot_style import BLUE, GRAY, STYLE, VERMILION
from experiments.privacy_paper import save_figure

AGES = np.arange(17, 91)
AGE_NOISE = UniformNoise(AGES, low=-30, high=30)
TRAINING_ROWS = 32_561  # adult.data; the rest is adult.test
EPSILONS = (0.5, 1, 2, 3, 5)


def compute_binned_distance(ages, values, proportions):
    """Return the total variation distance of `ages` from a distribution over `values`, on five-year bins."""
    bins = np.floor((np.concatenate([ages, values]) + 0.5) / 5).astype(int)
    signed_weights = np.concatenate([np.full(len(ages), -1 / len(ages)), proportions])
    return np.abs(np.bincount(bins - bins.min(), signed_weights)).sum() / 2


def compute_age_distances(ages, seed):
    """Return the distances of the reports, the unsmoothed maximum likelihood estimate and the default."""
    reports = AGE_NOISE.randomize(ages, rng=np.random.default_rng(seed))
    estimates = (reconstruct(reports, AGE_NOISE, smooth=smooth).probabilities for smooth in (False, None))
    report_distance = compute_binned_distance(ages, reports, np.full(len(reports), 1 / len(reports)))
    return [report_distance, *(compute_binned_distance(ages, AGES, estimate) for estimate in estimates)]


def encode_features(adult):
    """Return the names and zero-based integer codes of nine features, with age and hours in bins of 10."""
    banded = adult.drop("fnlwgt", "score", "label").with_columns(
        (pl.col("age") // 10).clip(1, 7), (pl.col("hours_per_week") // 10).clip(1, 6)
    )
    return banded.columns, banded.select(pl.all().rank("dense") - 1).to_numpy().astype(int)


def evaluate_naive_bayes(adult, epsilon, seed, randomized_label=False):
    """Return the accuracy and log loss on adult.test, by (`predict_from`, model name)."""
    (names, true_values) = encode_features(adult)
    y = adult["label"].to_numpy()
    rng = np.random.default_rng(seed)
    scheme = Scheme(
        {n: RandomizedResponse(range(k + 1), epsilon) for n, k in zip(names, true_values.max(0), strict=True)}
    )
    label = RandomizedResponse([0, 1], epsilon) if randomized_label else None
    train = slice(TRAINING_ROWS)
    test = slice(TRAINING_ROWS, None)
    reports = scheme.randomize(true_values, rng=rng)
    training_labels = label.randomize(y[train], rng=rng) if label else y[train]
    scores = {}
    for source, rows in {"true_values": true_values, "reports": reports}.items():
        options = {"label_mechanism": label, "predict_from": source}
        models = {
            "corrected": RandomizedNaiveBayes(scheme, **options),
            "unweighted": RandomizedNaiveBayes(scheme, share_evidence=False, **options),
            "uncorrected": CategoricalNB(),
        }
        for name, model in models.items():
            probabilities = model.fit(reports[train], training_labels).predict_proba(rows[test])
            scores[source, name] = (
                100 * np.mean(probabilities.argmax(axis=1) == y[test]),
                log_loss(y[test], probabilities),
            )
    return scores


def main():
    adult = pl.read_csv(DATA / "adult" / "adult_scored.csv.gz")
    ages = adult["age"].to_numpy()
    distances = np.array([compute_age_distances(ages, seed) for seed in range(20)])
    print("Ages, total variation of the reports, the maximum likelihood estimate and the default")
    print("  mean", distances.mean(axis=0).round(3), "worst", distances.max(axis=0).round(3))

    accuracy = {}
    for randomized_label in (False, True):
        for epsilon in EPSILONS:
            runs = [evaluate_naive_bayes(adult, epsilon, seed, randomized_label) for seed in range(10)]
            means = {key: np.mean([run[key] for run in runs], axis=0) for key in runs[0]}
            if epsilon == EPSILONS[0]:
                print(f"Label randomized: {randomized_label}. Accuracy (log loss) of", *means)
            print(f"| {epsilon} |", " | ".join(f"{a:.1f} ({loss:.3f})" for a, loss in means.values()), "|")
            accuracy[randomized_label, epsilon] = means
    majority_accuracy = 100 * (1 - adult["label"][TRAINING_ROWS:].mean())
    print(f"Majority class accuracy: {majority_accuracy:.1f}")

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 3.8), layout="constrained")
        left, right = figure.subplots(1, 2)
        reports = AGE_NOISE.randomize(ages, rng=np.random.default_rng(0))
        plot_reconstruction(
            reconstruct(reports, {"age": AGE_NOISE}), left, truth=np.bincount(ages - 17) / len(ages)
        )
        for name, color in (("corrected", BLUE), ("uncorrected", VERMILION)):
            for source, line_format in (("true_values", "o-"), ("reports", "s--")):
                curve = [accuracy[False, epsilon][source, name][0] for epsilon in EPSILONS]
                right.plot(
                    EPSILONS,
                    curve,
                    line_format,
                    color=color,
                    label=f"{name}, from {source.replace('_', ' ')}",
                )
        right.axhline(majority_accuracy, color=GRAY, linewidth=1, linestyle=":")
        right.set(xlabel="Epsilon of each feature", ylabel="Accuracy (%)")
        right.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=9)
        save_figure(figure, "privacy-adult.png")


if __name__ == "__main__":
    main()
