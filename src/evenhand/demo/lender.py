"""A simulated lender: synthetic applications and a repayment model.

The data has realistic defects: outcomes are observed only for approved applicants, race has nonresponse,
and one group is too small to certify.
"""

from datetime import date

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

MODEL_FEATURES = ["income", "years_employed", "debt_ratio", "late_payments"]
SCORECARD_FEATURES = ["sector", "hours_per_week", "years_employed", "income"]
APPROVAL_THRESHOLD = 0.5
NONRESPONSE_LABEL = "Prefer not to say"
YEAR, DRIFT_START_MONTH, INCOME_DROP = 2025, 9, 0.2

# Each race's proportion of the applicants, and its shift in log income.
_RACES = {"Asian": (0.12, 0.0), "Black": (0.18, -0.15), "Hispanic": (0.2, -0.1), "White": (0.5, 0.0)}
_NONRESPONSE_RATE = 0.1
_SURVEY_RATE, _PROXY_SIGNAL_STRENGTH = 0.05, 2.2
# Each status's proportion of the applicants. The widowed are under the 2% that `exclude_small` excludes.
_MARITAL_STATUSES = {"Divorced": 0.15, "Married": 0.47, "Single": 0.375, "Widowed": 0.005}
# Each sector's proportion of women and of men.
_SECTORS = {
    "care": (0.34, 0.05),
    "construction": (0.03, 0.27),
    "education": (0.25, 0.08),
    "retail": (0.2, 0.16),
    "technology": (0.13, 0.24),
    "transport": (0.05, 0.2),
}


def simulate_applications(row_count: int, rng: np.random.Generator, first_id: int = 1) -> pl.DataFrame:
    """Simulate applicants. `repaid` is each one's potential outcome if approved.

    Sex and race affect repayment only through income and years of employment.
    """
    is_female = rng.random(row_count) < 0.45
    race_proportions, income_shifts = np.array(list(_RACES.values())).T
    race = rng.choice(len(_RACES), row_count, p=race_proportions)
    female_sectors, male_sectors = (
        rng.choice(list(_SECTORS), row_count, p=p) for p in np.array(list(_SECTORS.values())).T
    )
    age = rng.integers(21, 66, row_count)
    hours = rng.normal(np.where(is_female, 33, 41), 6).clip(8, 70).round()
    years = ((age - 20) * rng.beta(np.where(is_female, 1.8, 2.2), 3)).round()
    log_income = rng.normal(0.02 * (hours - 38) + 0.01 * years - 0.08 * is_female + income_shifts[race], 0.35)
    debt_ratio = rng.beta(2.5, 5, row_count)
    late_payments = rng.poisson(1.5 * debt_ratio)
    repayment_logit = 1.9 + 2.6 * log_income + 0.05 * years - 4.5 * debt_ratio - 0.6 * late_payments
    is_nonresponse = rng.random(row_count) < _NONRESPONSE_RATE
    return pl.DataFrame(
        {
            "id": [f"SIM-{number:06}" for number in range(first_id, first_id + row_count)],
            "sex": np.where(is_female, "Female", "Male"),
            "race": np.where(is_nonresponse, NONRESPONSE_LABEL, np.array(list(_RACES))[race]),
            "marital_status": rng.choice(
                list(_MARITAL_STATUSES), row_count, p=list(_MARITAL_STATUSES.values())
            ),
            "age": age,
            "sector": np.where(is_female, female_sectors, male_sectors),
            "hours_per_week": hours.astype(int),
            "years_employed": years.astype(int),
            "income": (48_000 * np.exp(log_income)).round(-2).astype(int),
            "debt_ratio": debt_ratio.round(2),
            "late_payments": late_payments,
            "repaid": (rng.logistic(repayment_logit) > 0).astype(int),
        }
    )


def simulate_production_year(row_count: int, rng: np.random.Generator, first_id: int) -> pl.DataFrame:
    """Simulate dated applicants without outcomes. Women's incomes drop from `DRIFT_START_MONTH` on."""
    days = pl.date_range(date(YEAR, 1, 1), date(YEAR, 12, 31), eager=True)
    dated_applications = simulate_applications(row_count, rng, first_id).with_columns(
        date=days[np.sort(rng.integers(0, len(days), row_count))]
    )
    has_income_drop = (pl.col("sex") == "Female") & (pl.col("date").dt.month() >= DRIFT_START_MONTH)
    income = (pl.col("income") * (1 - INCOME_DROP * has_income_drop)).round().cast(pl.Int64)
    return dated_applications.with_columns(income=income).drop("repaid")


def add_race_probabilities(rows: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Replace race with BISG-like probabilities, and add each loan's interest `rate`.

    The probabilities are the posterior given a noisy proxy, so they are calibrated. `race` remains only for
    a random sample, as from a survey.
    """
    rows = rows.filter(pl.col("race") != NONRESPONSE_LABEL)
    is_member = rows["race"].to_numpy()[:, None] == np.array(list(_RACES))
    proxy_signal = rng.normal(_PROXY_SIGNAL_STRENGTH * is_member)
    probabilities = np.array([proportion for proportion, _ in _RACES.values()]) * np.exp(
        _PROXY_SIGNAL_STRENGTH * proxy_signal
    )
    probabilities = (probabilities / probabilities.sum(axis=1, keepdims=True)).round(3)
    interest_rate = 14 - 8 * pl.col("score") + rng.normal(0, 0.5, len(rows))
    return rows.drop("marital_status").with_columns(
        race=pl.when(pl.Series(rng.random(len(rows)) < _SURVEY_RATE)).then("race"),
        rate=pl.when(pl.col("approved") == 1).then(interest_rate.round(2)),
        **{
            f"p_{race.lower()}": race_probabilities
            for race, race_probabilities in zip(_RACES, probabilities.T, strict=True)
        },
    )


def train_model(training_data: pl.DataFrame) -> Pipeline:
    """Fit a model of `repaid` that uses no sensitive attribute."""
    model = make_pipeline(StandardScaler(), LogisticRegression())
    return model.fit(training_data.select(MODEL_FEATURES).to_numpy(), training_data["repaid"].to_numpy())


def score_applications(model: Pipeline, rows: pl.DataFrame) -> pl.DataFrame:
    """Add the model's `score`, and `approved`, the decision before mitigation."""
    score = model.predict_proba(rows.select(MODEL_FEATURES).to_numpy())[:, 1].round(4)
    return rows.with_columns(
        score=pl.Series(score), approved=pl.Series(score >= APPROVAL_THRESHOLD).cast(pl.Int8)
    )


def mask_unobserved_outcomes(rows: pl.DataFrame, decision: str) -> pl.DataFrame:
    """Set `repaid` to null for the applicants whom `decision` declined."""
    return rows.with_columns(repaid=pl.when(pl.col(decision) == 1).then("repaid"))
