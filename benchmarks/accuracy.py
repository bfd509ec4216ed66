"""Compare accuracy with the linear program's upper bound and with the peers, on Adult and ACS."""

import numpy as np
import pandas as pd
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier

import evenhand as eh
from benchmarks import peers
from benchmarks.fitting import compute_gap
from benchmarks.timing import print_header, print_row
from experiments.datasets import DATA
from experiments.populations import ADULT_FEATURES, load_adult

LIMIT = 0.05


def compare_thresholds():
    """Compare training accuracy. The peers accept one attribute, so they receive the intersections."""
    acs = pl.read_parquet(DATA / "acs_income" / "acs_scored.parquet").rename(
        {"PINCP": "label", "SEX": "sex", "RAC1P": "race"}
    )
    print_header(
        "Data", "Constraint", "evenhand", "With the lottery (the bound)", "error-parity", "Fairlearn"
    )
    for name, rows, names in (
        ("Adult", load_adult(), ["sex"]),
        ("Adult", load_adult(), ["sex", "race"]),
        ("ACS", acs, ["race"]),
        ("ACS", acs, ["sex", "race"]),
    ):
        scores, y = rows["score"].to_numpy().astype(float), rows["label"].to_numpy()
        cells = rows.select(pl.struct(names).rank("dense") - 1).to_series().to_numpy().astype(int)
        for constraints in ("demographic_parity", "equalized_odds"):
            options = {"constraints": constraints, "max_gap": LIMIT, "confidence": None}
            accuracies = [
                eh.fit_policy(scores, y, sensitive_features=rows[names], lottery=lottery, **options).summary[
                    "after"
                ]["accuracy"]
                for lottery in (False, True)
            ]
            for peer in (peers.fit_error_parity, peers.fit_fairlearn):
                accuracies.append(np.mean(peer(scores, y, cells, LIMIT, constraints)(scores, cells) == y))
            print_row(
                f"{name}, {' and '.join(names)}",
                constraints.replace("_", " "),
                *(f"{a:.4f}" for a in accuracies),
            )


def compare_scorecards(sample_count=10):
    """Compare scorecards with Adult as the population, also interpolating at OxonFair's true gap."""
    print_header(
        "Features", "evenhand: gap, accuracy", "OxonFair: gap, accuracy", "evenhand at OxonFair's gap"
    )
    population, rng = load_adult(), np.random.default_rng(0)
    scores = population["score"].to_numpy()
    y = population["label"].to_numpy()
    sex = (population["sex"] == "Male").to_numpy() * 1
    for name, dropped in (
        ("All seven", ()),
        ("Without relationship and marital status", ("relationship", "marital_status")),
    ):
        features = population.select(feature for feature in ADULT_FEATURES if feature not in dropped)
        matrix = np.column_stack([scores, pd.get_dummies(features.to_pandas()).to_numpy(dtype=float)])
        results = []
        for _ in range(sample_count):
            indices = rng.integers(len(y), size=len(y))
            group_model = HistGradientBoostingClassifier(random_state=0).fit(
                matrix[indices, 1:], sex[indices]
            )
            predict = peers.fit_oxonfair(
                matrix[indices],
                y[indices],
                sex[indices],
                0.02,
                lambda X, g=group_model: g.predict_proba(X[:, 1:]),
            )
            decisions = [predict(matrix, sex)]
            for limit in (0.01, 0.02, 0.03):
                policy = eh.fit_policy(
                    scores[indices],
                    y[indices],
                    sensitive_features=sex[indices],
                    features=features[indices],
                    max_gap=limit,
                    confidence=None,
                )
                decisions.append(policy.predict(scores, features=features))
            results.append([(compute_gap(decision, sex), np.mean(decision == y)) for decision in decisions])
        peer_result, *results_by_limit = np.mean(results, axis=0)
        interpolated_accuracy = np.interp(peer_result[0], *np.transpose(results_by_limit))
        print_row(
            name,
            "{:.4f}, {:.4f}".format(*results_by_limit[1]),
            "{:.4f}, {:.4f}".format(*peer_result),
            f"{interpolated_accuracy:.4f}",
        )


if __name__ == "__main__":
    compare_thresholds()
    compare_scorecards()
