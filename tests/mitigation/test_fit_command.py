import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from experiments.populations import simulate_population

COLUMNS = ("--score", "score", "--label", "label", "--group", "sex")


@pytest.fixture(scope="module")
def people():
    rows = simulate_population(size=6000).with_row_index("id")
    return rows.with_columns(
        sex=pl.col("a0").replace_strict({0: "Male", 1: "Female"}), town=pl.format("T{}", "proxy0")
    )


@pytest.fixture
def run_fit(cli, tmp_path):
    """Return a function that gives the exit code, the saved policy or None, and the output."""

    def run_command(rows, *options, columns=COLUMNS, **csv_options):
        rows.write_csv(tmp_path / "rows.csv", **csv_options)
        output = tmp_path / "policy.json"
        output.unlink(missing_ok=True)
        code, out, err = cli("fit", tmp_path / "rows.csv", *columns, "-o", output, *options)
        return code, eh.Policy.load(output) if output.exists() else None, out + err

    return run_command


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        (
            "--min-ratio 0.8 --adverse --weight weight",
            {"min_ratio": 0.8, "adverse": True, "sample_weight": "weight"},
        ),
        (
            "--constraints equalized-odds --lottery --max-gap SEX=0.1",
            {"constraints": "equalized_odds", "lottery": True, "max_gap": 0.1},
        ),
        (
            "--level-up --threshold 0.6 --confidence none",
            {"level_up": True, "threshold": 0.6, "confidence": None},
        ),
        ("--method reject-option --deprived female", {"method": "reject_option", "deprived": "Female"}),
        ("--control town --max-gap 0.15", {"control_features": "town", "max_gap": 0.15}),
        ("--feature town --feature weight --max-gap 0.1", {"features": ["town", "weight"], "max_gap": 0.1}),
    ],
)
def test_a_csv_with_decimal_commas_gives_the_same_policy_as_the_api(run_fit, people, flags, options):
    code, saved, _ = run_fit(people, *flags.split(), separator=";", decimal_comma=True)
    direct = eh.fit_policy("score", "label", sensitive_features="sex", data=people, **options)
    assert code == 0
    assert saved.rule.format_sentences() == direct.rule.format_sentences()


def test_every_spelling_seen_is_kept(run_fit, people):
    inconsistent_rows = people.with_columns(
        pl.when(pl.col("id") % 5 == 0)
        .then(pl.col("sex").str.to_uppercase() + " ")
        .otherwise("sex")
        .alias("sex")
    )
    _, policy, _ = run_fit(inconsistent_rows)
    assert policy.rule.format_sentences() == run_fit(people)[1].rule.format_sentences()
    assert policy.predict([0.4, 0.4, 0.4], sensitive_features=["Female", "FEMALE ", "MALE "]).tolist() == [
        1,
        1,
        0,
    ]


def test_numeric_groups_from_a_file_match_numbers_in_python(run_fit, people):
    _, policy, _ = run_fit(people.with_columns(sex=pl.col("a0") * 1.0))
    assert policy.predict([0.4, 0.4], sensitive_features=np.array([1, 0])).tolist() == [1, 0]


def test_exit_codes(run_fit, people):
    code, policy, output_text = run_fit(people[:300])
    assert (code, policy.certified) == (1, False)
    assert all(f"{group.rows_needed:,}" in output_text for group in policy.certificate["sex"].short_groups)
    assert policy.certificate["sex"].short_groups
    assert run_fit(people, "--group", "rase")[:2] == (2, None)
    code, policy, output_text = run_fit(people.with_columns(pl.col("score").round(0)), "--max-gap", 0.01)
    assert (code, policy) == (2, None)
    assert "closest limit" in output_text


def test_groups_come_from_a_second_file(run_fit, people, tmp_path):
    people["id", "sex"].reverse().write_csv(tmp_path / "groups.csv")
    _, joined, _ = run_fit(people.drop("sex"), "--groups-file", tmp_path / "groups.csv", "--on", "id")
    assert joined.rule == run_fit(people)[1].rule


def test_reports_need_their_scheme_and_features(run_fit, people, tmp_path):
    scheme = tmp_path / "scheme.toml"
    scheme.write_text(
        '[sex]\nmechanism = "randomized_response"\nvalues = ["Female", "Male"]\nepsilon = 2.0\n'
    )
    sampled = RandomizedResponse(["Female", "Male"], 2).randomize(people["sex"], rng=np.random.default_rng(0))
    reports = people.drop("sex").with_columns(sex_randomized=sampled)
    assert "scheme" in run_fit(reports, "--feature", "town")[2]
    assert "--feature" in run_fit(reports, "--scheme", scheme)[2]
    code, policy, _ = run_fit(reports, "--scheme", scheme, "--feature", "town", "--max-gap", 0.15)
    assert (code, policy.method, list(policy.certificate)) == (0, "scorecard", ["sex"])


def test_a_typo_in_a_numeric_feature_is_an_error(run_fit, people):
    rows = people.with_columns(
        weight=pl.when(pl.col("id") == 40).then(pl.lit("1.O5")).otherwise(pl.col("weight").cast(str))
    )
    code, _, output_text = run_fit(rows, "--feature", "weight")
    assert code == 2
    assert "1.O5" in output_text


def test_an_ensemble_reads_votes(run_fit, people):
    rows = people.with_columns(**{f"v{cut}": (pl.col("score") > cut / 10).cast(int) for cut in (3, 5, 7, 9)})
    votes = [part for cut in (3, 5, 7, 9) for part in ("--score", f"v{cut}")]
    code, policy, _ = run_fit(
        rows, "--method", "ensemble", "--deprived", "Female", "--max-gap", 0.1, columns=(*votes, *COLUMNS[2:])
    )
    decision = policy.predict(rows, sensitive_features=rows)
    assert code == 0
    assert (decision == eh.ensemble_vote(rows[list(policy.members)], rows["sex"] == "Female")).all()


def test_the_report_shows_the_change_and_keeps_names_as_text(run_fit, people, tmp_path):
    name = "<script>$1-$2</script>"
    run_fit(people.with_columns(pl.col("sex").replace("Male", name)), "--report", tmp_path / "fit.html")
    html_report = (tmp_path / "fit.html").read_text()
    assert "<script" not in html_report
    assert html_report.count("&lt;script&gt;$1-$2") >= 3
    assert html_report.count("<svg") >= 2
    assert all(text in html_report for text in ("Certified", "favorable decision", "SHA-256"))


def test_adult_end_to_end_by_reject_option(cli, adult, tmp_path):
    first, second, policy, decided = (
        tmp_path / n for n in ("first.csv", "second.csv", "policy.json", "decided.csv")
    )
    adult[: len(adult) // 2].write_csv(first)
    adult[len(adult) // 2 :].write_csv(second)
    method = ("--method", "reject-option", "--deprived", "Female", "--max-gap", 0.02)
    assert cli("fit", first, *COLUMNS, *method, "-o", policy)[0] == 0
    assert cli("apply", policy, second, "-o", decided)[0] == 0
    before, after = (
        json.loads(cli("audit", decided, *COLUMNS[2:], *decision, "--format", "json")[1])
        for decision in (("--score", "score", "--threshold", 0.5), ("--decision", "decision"))
    )
    assert before["attributes"]["sex"]["gaps"]["selection_rate"]["value"] == pytest.approx(0.176, abs=0.01)
    assert after["attributes"]["sex"]["gaps"]["selection_rate"]["value"] < 0.03
    assert after["accuracy"]["value"] >= 0.845


def test_a_fit_with_one_attribute_does_not_import_the_linear_solver(people, tmp_path):
    people.write_csv(tmp_path / "rows.csv")
    script = f"""
import sys
from evenhand.cli.main import main
code = main(["fit", "rows.csv", *{COLUMNS!r}, "--max-gap", "0.1", "-o", "policy.json"])
sys.exit(sorted({{"scipy.optimize", "scipy.sparse", "scipy.stats"}} & set(sys.modules)) or code)
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("spelling", ["inf", "-inf", "Infinity", "-Infinity", " +INF"])
def test_a_csv_feature_with_infinities_is_numeric(run_fit, people, spelling):
    values = np.random.default_rng(0).normal(3 + 2 * people["a0"].to_numpy(), 2).round().clip(0, 9)
    rows = people.with_columns(ratio=np.where(values == 7, float(spelling), values))
    text_rows = rows.with_columns(pl.col("ratio").cast(pl.String).replace(str(float(spelling)), spelling))
    _, policy, output = run_fit(text_rows, "--feature", "ratio", "--max-gap", "0.1")
    expected = eh.fit_policy(
        "score", "label", sensitive_features="sex", features=["ratio"], data=rows, max_gap=0.1
    )
    assert policy is not None, output
    assert len(policy.rule.features[0].edges) == 8  # between the nine finite values
    assert policy.rule == expected.rule
    assert policy.apply(rows)["decision"].equals(expected.apply(rows)["decision"])
