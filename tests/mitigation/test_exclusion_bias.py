"""A certificate covers rows without a score, rows of unknown group, repeated people and proxy groups."""

import duckdb
import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax

import evenhand as eh
from experiments.populations import Trials, add_votes, simulate_population
from tests.assertions import raises_input_error

MAX_FALSE_CERTIFICATE_RATE = 0.05
LIMITS = pytest.mark.parametrize("limit", [{"max_gap": 0.05}, {"min_ratio": 0.8}], ids=["gap", "ratio"])
METHODS = {
    "thresholds": ("score", {}),
    "reject_option": ("score", {"deprived": 1}),
    "ensemble": ([f"v{index}" for index in range(5)], {"deprived": 1}),
    "scorecard": ("score", {"features": ["proxy0"]}),
    "offsets": (["p0", "p1", "p2"], {}),
    "quantiles": ("score", {}),
}
ALL_METHODS = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(scope="module")
def population():
    rows = add_votes(simulate_population(size=20_000)).with_row_index("id")
    probabilities = softmax(np.outer(rows["score"] - 0.5, [-4, 0, 4]) + np.array([0, 0.5, 0]), axis=1)
    return rows.with_columns(**{f"p{index}": probabilities[:, index] for index in range(3)})


def fit_method(method, rows, **options):
    scores, method_options = METHODS[method]
    options = {"sensitive_features": "a0", "method": method, "max_gap": 0.1, **method_options, **options}
    return eh.fit_policy(scores, None if method == "offsets" else "label", data=rows, **options)


def predict_rows(policy, rows):
    return policy.predict(
        rows[METHODS[policy.method][0]], sensitive_features=rows, control_features=rows, features=rows
    )


def compute_max_gap(policy, predictions, groups, weights=None):
    """Return the largest gap in any class's rate, or for scores at any of 200 thresholds."""
    weights = np.ones(len(groups)) if weights is None else weights
    if policy.method == "quantiles":
        indicators = predictions >= np.quantile(predictions, np.linspace(0, 1, 200))[:, None]
    else:
        indicators = predictions == np.unique(predictions)[:, None]
    rates = [indicators @ (weights * (groups == group)) / weights[groups == group].sum() for group in (0, 1)]
    return np.abs(rates[0] - rates[1]).max()


def mask_values(rows, columns, probability, rng):
    """Replace `columns` with nulls in each row with the `probability` that an expression gives."""
    is_kept = pl.lit(pl.Series(rng.random(len(rows)))) >= probability
    return rows.with_columns(pl.when(is_kept).then(pl.col(columns)).name.keep())


def repeat_rows(rows, mean_repeats, rng):
    """Give each row an id, and repeat it a Poisson number of extra times."""
    extra_counts = rng.poisson(rows.with_columns(mean=mean_repeats)["mean"].to_numpy())
    return rows.with_columns(id=np.arange(len(rows)))[np.repeat(np.arange(len(rows)), 1 + extra_counts)]


def list_causes(policy):
    return [blocker.cause for finding in policy.certificate.values() for blocker in finding.blockers]


def list_audit_causes(policy, rows, **options):
    rows = rows.with_columns(decision=predict_rows(policy, rows))
    report = eh.audit("decision", sensitive_features="a0", data=rows, **options)
    return [blocker["cause"] for limit in report.to_dict()["limits"] for blocker in limit.get("blockers", ())]


LOW_SCORING_MINORITY = (pl.col("a0") == 1) & (pl.col("score") < 0.3)


@ALL_METHODS
def test_the_bound_covers_the_true_decisions_of_a_few_rows_without_a_score(population, method):
    rows = mask_values(population, METHODS[method][0], 0.04 * LOW_SCORING_MINORITY, np.random.default_rng(0))
    policy = fit_method(method, rows)
    finding = next(iter(policy.certificate.values()))
    assumed = next(iter(fit_method(method, rows, missing_predictions="random").certificate.values()))
    assert policy.certified
    assert finding.bound - finding.value > assumed.bound - assumed.value + 0.005
    assert (
        compute_max_gap(policy, predict_rows(policy, population), population["a0"].to_numpy()) < finding.bound
    )


@ALL_METHODS
def test_many_rows_without_a_score_block_a_certificate_unless_stated_to_be_random(population, method):
    rows = mask_values(population, METHODS[method][0], 0.4 * LOW_SCORING_MINORITY, np.random.default_rng(0))
    assert list_causes(fit_method(method, rows)) == ["missing_predictions"]
    policy = fit_method(method, rows, missing_predictions="random")
    assert (policy.certified, policy.certificate.assumptions) == (True, {"missing_predictions": "random"})


@ALL_METHODS
def test_informative_nonresponse_is_blocked_or_covered(population, method):
    rows = mask_values(population, "a0", 0.3 * LOW_SCORING_MINORITY, np.random.default_rng(0))
    try:
        policy = fit_method(method, rows)
    except eh.InfeasibleError:
        assert method == "scorecard"  # a blind rule cannot give these low scorers the others' rate
        return
    true_gap = compute_max_gap(policy, predict_rows(policy, population), population["a0"].to_numpy())
    assert true_gap < next(iter(policy.certificate.values())).bound
    assert policy.certified or list_causes(policy) == ["unknown_groups"]


@pytest.mark.parametrize("missing_groups", ["unknown", "random"])
@ALL_METHODS
def test_the_limit_holds_for_true_groups_when_unknown_rows_share_one_threshold(
    population, method, missing_groups
):
    rows = mask_values(population, "a0", 0.15, np.random.default_rng(0))
    policy = fit_method(method, rows, missing_groups=missing_groups)
    if (method, missing_groups) == ("ensemble", "unknown"):
        # An ensemble never promotes these rows, so their rate deviates, and the audit is blocked too.
        assert list_causes(policy) == list_audit_causes(policy, rows, max_gap=0.1) == ["unknown_groups"]
        return
    assert policy.certified
    assert compute_max_gap(policy, predict_rows(policy, rows), population["a0"].to_numpy()) < 0.1
    finding = next(iter(policy.certificate.values()))
    assert finding.relies_on_unknown_group_rule == (missing_groups == "unknown")


def test_a_certificate_does_not_rely_on_the_rule_for_a_few_rows_of_unknown_group(population):
    policy = fit_method(
        "thresholds", mask_values(population, "a0", 0.001, np.random.default_rng(0)), max_gap=0.9
    )
    assert policy.certified
    assert not policy.certificate["a0"].relies_on_unknown_group_rule


@pytest.mark.slow
@LIMITS
@pytest.mark.parametrize("options", [{}, {"control_features": "branch"}], ids=["pooled", "stratified"])
@pytest.mark.parametrize("method", ["thresholds", "reject_option", "scorecard"])
def test_an_audit_of_a_certified_policy_is_not_blocked_by_unknown_groups(population, method, options, limit):
    rng, limit = np.random.default_rng(0), {"max_gap": None, **limit}
    for probability in (0.05, 0.3, 0.05 * LOW_SCORING_MINORITY, 0.2 * (pl.col("branch") == "north")):
        rows = mask_values(add_branch(population), "a0", probability, rng)
        try:
            policy = fit_method(method, rows, **limit, **options)
        except eh.InfeasibleError:
            continue
        assert not policy.certified or "unknown_groups" not in list_audit_causes(
            policy, rows, **limit, **options
        )


def test_nonresponse_whose_mean_decision_equals_that_of_the_known_rows_is_covered(population):
    is_affected = (pl.col("a0") == 1) & (pl.col("score") > 0.25)
    rows = mask_values(population, "a0", 0.3 * is_affected, np.random.default_rng(0))
    policy = fit_method("thresholds", rows, max_gap=0.05)
    true_gap = compute_max_gap(policy, predict_rows(policy, population), population["a0"].to_numpy())
    assert true_gap < policy.certificate["a0"].bound


def test_the_remedy_does_not_suggest_an_assumption_that_is_stated(population):
    rows = mask_values(population, "a0", 0.45, np.random.default_rng(0))
    policy = fit_method("reject_option", rows, max_gap=0.04, missing_groups="random")
    assert "unknown_groups" in list_causes(policy)
    assert "missing_groups=" not in repr(policy.certificate)


STRATIFIED_METHODS = pytest.mark.parametrize("method", ["thresholds", "offsets", "quantiles"])


def add_branch(rows):
    return rows.with_columns(branch=np.random.default_rng(1).choice(["north", "south"], len(rows)))


@pytest.mark.parametrize(
    ("also_masked", "cause"),
    [("nothing", "unknown_strata"), ("group", "unknown_strata"), ("score", "missing_predictions")],
)
@STRATIFIED_METHODS
def test_a_null_control_among_low_scorers_blocks_a_certificate(population, method, also_masked, cause):
    columns = {"nothing": [], "group": ["a0"], "score": np.atleast_1d(METHODS[method][0]).tolist()}
    rows = mask_values(
        add_branch(population),
        ["branch", *columns[also_masked]],
        0.4 * LOW_SCORING_MINORITY,
        np.random.default_rng(0),
    )
    policy = fit_method(method, rows, control_features="branch")
    assert not policy.certified
    assert cause in list_causes(policy)


def test_a_nonresponse_label_in_a_control_blocks_unless_stated_to_be_random(population):
    rows = mask_values(add_branch(population), "branch", 0.4 * LOW_SCORING_MINORITY, np.random.default_rng(0))
    rows = rows.with_columns(pl.col("branch").fill_null("Unknown"))
    assert list_causes(fit_method("thresholds", rows, control_features="branch")) == ["unknown_strata"]
    assert fit_method("thresholds", rows, control_features="branch", missing_groups="random").certified


@pytest.mark.parametrize("method", ["thresholds", "offsets"])
def test_a_control_that_is_null_at_random_is_certified_in_the_true_strata(population, method):
    complete = add_branch(population)
    rows = mask_values(complete, "branch", 0.2, np.random.default_rng(0))
    policy = fit_method(method, rows, control_features="branch", max_gap=0.15)
    assert policy.certified
    for table in (rows, complete):
        predictions = policy.predict(
            table[METHODS[method][0]], sensitive_features=table, control_features=table
        )
        for branch in ("north", "south"):
            mask = (complete["branch"] == branch).to_numpy()
            assert compute_max_gap(policy, predictions[mask], complete["a0"].to_numpy()[mask]) < 0.15


def test_a_group_whose_control_is_always_null_blocks_a_certificate(population):
    rows = add_branch(population).with_columns(
        a0=pl.when(LOW_SCORING_MINORITY & (pl.col("id") % 3 == 0)).then(2).otherwise("a0")
    )
    rows = mask_values(rows, "branch", pl.col("a0") == 2, np.random.default_rng(0))
    policy = fit_method("thresholds", rows, control_features="branch")
    assert (policy.certified, list_causes(policy)) == (False, ["unmeasured_groups"])


@ALL_METHODS
def test_a_certified_limit_holds_per_row_and_per_person(population, method):
    mean_repeats = 0.3 * ((pl.col("a0") == 0) & (pl.col("score") < 0.4))
    rows = repeat_rows(population, mean_repeats, np.random.default_rng(0))
    policy = fit_method(method, rows, person="id")
    assert policy.certified
    for table in (rows, population):
        assert compute_max_gap(policy, predict_rows(policy, table), table["a0"].to_numpy()) < 0.1


def test_added_tallies_of_people_are_certified_only_if_stated_to_be_disjoint(population):
    columns = {"sensitive_features": "a0", "person": "id"}
    first = eh.Tally.of("score", "label", data=population[:12_000], **columns)
    second = eh.Tally.of("score", "label", data=population[12_000:], like=first, **columns)
    policy = eh.fit_policy(first + second, max_gap=0.1)
    assert (policy.certified, list_causes(policy)) == (False, ["overlapping_batches"])
    assert not any(finding.covered for finding in policy.certificate.values())
    assert eh.fit_policy((first + second).assume_disjoint_batches(), max_gap=0.1).certified


@pytest.mark.parametrize("method", ["thresholds", "offsets", "quantiles"])
def test_nonresponse_cannot_exclude_a_group_as_small(population, method):
    is_selected = pl.col("id") % 30 == 0
    rows = population.with_columns(a0=pl.when(is_selected).then(2).otherwise("a0"))
    rows = mask_values(rows, "a0", is_selected & (pl.col("score") < 0.6), np.random.default_rng(0))
    assert (rows["a0"] == 2).mean() < 0.02
    assert "underreported_groups" in list_causes(fit_method(method, rows, exclude_small=True))


def test_a_small_group_stays_excluded_under_random_nonresponse(population):
    rows = population.with_columns(a0=pl.when(pl.col("id") % 100 == 0).then(2).otherwise("a0"))
    rows = mask_values(rows, "a0", 0.1, np.random.default_rng(0))
    assert fit_method("thresholds", rows, exclude_small=True).certified


def test_conflicting_row_and_person_gaps_block_a_certificate(population):
    mean_repeats = 3 * ((pl.col("a0") == 0) & (pl.col("score") < 0.4))
    rows = repeat_rows(population, mean_repeats, np.random.default_rng(0))
    assert list_causes(fit_method("thresholds", rows, person="id", max_gap=0.05)) == ["per_person"]


@pytest.mark.parametrize("method", ["thresholds", "scorecard", "quantiles"])
def test_a_sentinel_score_is_an_error_until_it_is_declared(population, method):
    is_sentinel = (pl.col("a0") == 1) & (pl.col("id") % 3 == 0)
    rows = population.with_columns(
        score=pl.when(is_sentinel).then(9999).otherwise(300 + 550 * pl.col("score"))
    )
    with raises_input_error("missing_values", 9999):
        fit_method(method, rows)
    policy = fit_method(method, rows, missing_values={"score": [9999]})
    assert list_causes(policy) == ["missing_predictions"]
    assert policy.apply(rows)["decision"].is_null().equals(rows["score"] == 9999)


@pytest.mark.slow
@LIMITS
@pytest.mark.parametrize("probability", [0.03, 0.35])
@pytest.mark.parametrize("column", ["sex", "score"])
def test_adult_with_low_scoring_women_missing_is_rarely_certified_falsely(adult, column, probability, limit):
    def mask_sample(sample, rng):
        is_affected = (pl.col("sex") == "Female") & (pl.col("score") < 0.1)
        return mask_values(sample, column, probability * is_affected, rng)

    rates = Trials(adult, ["sex"], 20_000, limit, transform_sample=mask_sample).run_fits(60)
    assert rates["false certificate"] <= MAX_FALSE_CERTIFICATE_RATE


@pytest.mark.slow
@LIMITS
def test_adult_with_reapplying_low_scorers_is_certified_per_person(adult, limit):
    def repeat_sample(sample, rng):
        return repeat_rows(sample, 1.0 * (pl.col("score") < 0.1), rng)

    rates = Trials(
        adult, ["sex"], 20_000, {"person": "id", **limit}, transform_sample=repeat_sample
    ).run_fits(60)
    assert rates["certified"] >= 0.9
    assert rates["false certificate"] <= MAX_FALSE_CERTIFICATE_RATE


@pytest.mark.slow
@LIMITS
@pytest.mark.parametrize(("column", "probability"), [("score", 0.01), ("sex", 0.1)])
def test_adult_with_values_missing_at_random_is_still_certified(adult, column, probability, limit):
    rng, is_female, results = np.random.default_rng(0), (adult["sex"] == "Female").to_numpy(), []
    for _ in range(60):
        sample = mask_values(adult[rng.integers(len(adult), size=20_000)], column, probability, rng)
        policy = eh.fit_policy("score", "label", sensitive_features="sex", data=sample, **limit)
        # The expected decision of a person whose sex is unknown with the same probability as in the sample.
        decisions = policy.predict(adult["score"], sensitive_features=adult).astype(float)
        if column == "sex":
            fallback = policy.predict(adult["score"], sensitive_features=[None] * len(adult))
            decisions += probability * (fallback - decisions)
        low, high = sorted([decisions[is_female].mean(), decisions[~is_female].mean()])
        is_violated = high - low > limit.get("max_gap", 1) or low / high < limit.get("min_ratio", 0)
        results.append((policy.certified, policy.certified and is_violated))
    certified_rate, false_certificate_rate = np.mean(results, axis=0)
    assert certified_rate >= 0.9
    assert false_certificate_rate <= MAX_FALSE_CERTIFICATE_RATE


def make_bisg_population(size=200_000):
    """Return applicants whose score depends on race, with BISG probabilities and an area feature."""
    rng = np.random.default_rng(0)
    area = rng.integers(300, size=size)
    area_proportion = rng.beta(1.5, 3.5, 300).clip(0.01, 0.99)[area]
    is_black = rng.random(size) < area_proportion
    surname_log_odds = rng.normal(3.0 * (is_black - 0.5), 3**0.5)  # a calibrated log-likelihood ratio
    probability = expit(np.log(area_proportion / (1 - area_proportion)) + surname_log_odds)
    income = rng.normal(-0.3 * is_black, 1)
    score = expit(rng.normal(0.6 + 0.4 * income - 0.9 * is_black, 1.4))
    return pl.DataFrame(
        {
            "area": area,
            "area_index": area_proportion,
            "income": income,
            "is_black": is_black,
            "p_black": probability,
            "p_white": 1 - probability,
            "score": score,
            "label": rng.random(size) < score,
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_gap": 0.12}, {"min_ratio": 0.8}], ids=["gap", "ratio"])
def test_points_for_an_area_do_not_earn_a_false_certificate_from_probabilities(limit):
    people, rng = make_bisg_population(), np.random.default_rng(1)
    options = {
        "group_probabilities": {"race": {"Black": "p_black", "White": "p_white"}},
        "features": ["income", "area_index"],
        "accept_proxy_assumptions": True,
        **limit,
    }

    def compute_false_certificate_rate(sample_count, **extra_options):
        results = []
        for _ in range(sample_count):
            sample = people[rng.integers(len(people), size=40_000)]
            policy = eh.fit_policy("score", "label", data=sample, **options | extra_options)
            decisions = policy.predict(people["score"], features=people)
            low, high = sorted(np.bincount(people["is_black"], decisions) / np.bincount(people["is_black"]))
            is_violated = high - low > limit.get("max_gap", 1) or low / high < limit.get("min_ratio", 0)
            results.append(policy.certified and is_violated)
        return np.mean(results)

    assert compute_false_certificate_rate(3) > 0.5  # both accepted assumptions are false here
    assert compute_false_certificate_rate(1, accept_proxy_assumptions=False) == 0
    assert compute_false_certificate_rate(20, geography="area") <= MAX_FALSE_CERTIFICATE_RATE


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64, pl.Float32])
@pytest.mark.parametrize("sentinel", [9_999_999, -1])
def test_a_declared_sentinel_in_a_scorecard_feature_is_scored_as_missing(population, sentinel, dtype):
    income = (40_000 + 5_000 * pl.col("a0") + pl.col("id") % 9_000).cast(dtype)
    nulls = population[:4_000].with_columns(income=pl.when(pl.col("id") % 9 > 0).then(income))
    rows = nulls.with_columns(pl.col("income").fill_null(sentinel))
    options = {"features": ["income"], "max_gap": 0.15, "confidence": None}
    policy = fit_method("scorecard", rows, missing_values={"income": [sentinel]}, **options)
    policy, expected = (
        eh.Policy.from_dict(policy.to_dict()),
        fit_method("scorecard", nulls, **options).apply(nulls),
    )
    assert policy.apply(rows)["reason"].equals(expected["reason"])
    assert policy.apply(duckdb.from_arrow(rows.to_arrow())).pl()["reason"].equals(expected["reason"])


@pytest.mark.slow
def test_fair_offsets_with_groups_unknown_at_random_are_usually_certified():
    rng, results = np.random.default_rng(0), []
    for _ in range(60):
        groups = rng.choice(np.array(["a", "b", None]), 20_000, p=[0.63, 0.27, 0.1]).tolist()
        probabilities = softmax(1.5 * rng.normal(size=(20_000, 3)), axis=1)
        results.append(eh.fit_policy(probabilities, sensitive_features=groups, method="offsets").certified)
    assert np.mean(results) >= 0.9
