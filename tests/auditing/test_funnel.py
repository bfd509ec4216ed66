"""Audits of funnels."""

import io

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.assertions import raises_input_error
from tests.auditing.helpers import flatten_json, run_audit_command

STAGES = ["screen", "interview", "offer"]
FLAGS = ["--group", "sex", *(item for stage in STAGES for item in ("--stage", stage))]


@pytest.fixture
def applicants():
    """Women's rate is lower at the screen, higher at the interview, and equal overall."""
    rng = np.random.default_rng(0)
    woman = rng.random(20_000) < 0.5
    screen = rng.random(len(woman)) < np.where(woman, 0.3, 0.6)
    interview = screen & (rng.random(len(woman)) < np.where(woman, 0.6, 0.3))
    offer = interview & (rng.random(len(woman)) < 0.5)
    columns = dict(zip(STAGES, (screen, interview, offer), strict=True))
    return pl.DataFrame(
        {"sex": np.where(woman, "F", "M"), "id": rng.integers(0, 30_000, len(woman)), **columns}
    )


def list_stage_counts(audit):
    items = [*audit["stages"].values(), audit]
    return [[(g["n"], g["selected"]) for g in item["attributes"]["sex"]["groups"].values()] for item in items]


def audit_funnel(applicants, **options):
    return eh.audit(stages=STAGES, sensitive_features="sex", data=applicants, **options)


@pytest.mark.parametrize("options", [{}, {"person": "id"}])
@pytest.mark.parametrize(
    "convert_frame", [pl.DataFrame.clone, pl.DataFrame.lazy, lambda f: duckdb.from_arrow(f.to_arrow())]
)
def test_each_stage_equals_the_audit_of_the_rows_that_reached_it(applicants, options, convert_frame):
    result = audit_funnel(convert_frame(applicants), **options).to_dict()
    items = [*result["stages"].values(), result]
    reached = [applicants, applicants.filter("screen"), applicants.filter("interview"), applicants]
    for item, stage, rows in zip(items, [*STAGES, "offer"], reached, strict=True):
        expected = eh.audit(stage, sensitive_features="sex", data=rows, **options).to_dict()
        assert item["people"] == expected["people"]
        assert flatten_json(item["attributes"]) == pytest.approx(flatten_json(expected["attributes"]))


def test_every_encoding_of_the_stages_gives_the_same_counts(cli, applicants, tmp_path):
    def encode_as_text(stage, reached):
        return pl.when(reached).then(pl.col(stage).replace_strict({True: "Yes", False: "No"})).alias(stage)

    encodings = [
        [
            encode_as_text("screen", True),
            encode_as_text("interview", pl.col("screen")),
            encode_as_text("offer", pl.col("interview")),
        ],
        [pl.when(stage).then(pl.lit("31.03.2026")).alias(stage) for stage in STAGES],
        [pl.when(stage).then(pl.date(2026, 3, 31)).alias(stage) for stage in STAGES],
        [pl.when(stage).then(1).alias(stage) for stage in STAGES],
    ]
    expected = list_stage_counts(audit_funnel(applicants).to_dict())
    for encoding in encodings:
        applicants.with_columns(encoding).write_csv(tmp_path / "in.csv")
        assert (
            list_stage_counts(run_audit_command(cli, tmp_path / "in.csv", *FLAGS, "--person", "id"))
            == expected
        )
    status = pl.sum_horizontal(STAGES).replace_strict(dict(enumerate(["Applied", *map(str.title, STAGES)])))
    applicants.select("sex", status=status).write_csv(tmp_path / "in.csv")
    result = run_audit_command(cli, tmp_path / "in.csv", "--decision", "status", *FLAGS)
    assert list_stage_counts(result) == expected
    assert "'Applied'" in result["notes"][0]
    arrays = eh.audit(
        stages={s: applicants[s].to_numpy() for s in STAGES}, sensitive_features={"sex": applicants["sex"]}
    )
    assert list_stage_counts(arrays.to_dict()) == expected


def test_pending_and_bypassing_rows_are_not_counted_as_rejected():
    rows = [(1, 1, 1), (1, 1, 0), (1, 0, None), (0, None, None), (1, None, None), (None, 1, 1)]
    applicants = pl.DataFrame(rows, schema=STAGES, orient="row").with_columns(sex=pl.lit("F"))
    result = audit_funnel(applicants).to_dict()
    assert list_stage_counts(result) == [[(5, 4)], [(4, 3)], [(3, 2)], [(5, 2)]]
    assert (result["skipped_rows"], result["stages"]["interview"]["skipped_rows"]) == (1, 1)


def test_opposite_gaps_at_two_stages_do_not_pass_a_limit(applicants):
    report = audit_funnel(applicants, max_gap=0.1)
    verdicts = {limit.get("stage"): limit["verdict"] for limit in report.to_dict()["limits"]}
    assert verdicts == {None: "within", "screen": "over", "interview": "over", "offer": "within"}
    assert report.passed is False
    assert report.to_frame()["stage"].unique(maintain_order=True).to_list() == [*STAGES, "start to end"]
    table = pl.read_csv(io.StringIO(report.to_csv()), infer_schema_length=None)
    assert table.filter(stage="interview", kind="group")["n"].sum() == applicants["screen"].sum()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stage offer --stage screen", "--stage"),
        ("--stage screen", "--stage"),
        ("--stage screen --stage screen", "--stage"),
        ("--stage screen --stage offer --adverse", "--adverse"),
        ("--stage screen --stage offer --score id", "--score"),
        ("--decision screen --stage true --stage maybe", "maybe"),
    ],
)
def test_invalid_stages_are_rejected(cli, applicants, tmp_path, flags, message):
    applicants.write_csv(tmp_path / "in.csv")
    exit_code, stdout, stderr = cli("audit", tmp_path / "in.csv", "--group", "sex", *flags.split())
    assert (exit_code, stdout) == (2, "")
    assert message in stderr


@pytest.mark.parametrize(
    "sentinel_date", ["0000-00-00", "1900-01-01", "9999-12-31 00:00", "01/01/1970", "12/30/1899", "00/00/00"]
)
def test_a_sentinel_date_is_rejected(sentinel_date):
    def audit_with_date(date):
        stages = {"screen": ["2024-01-10", "10/10/2000"] * 2, "interview": ["2000-02-01 00:00", date] * 2}
        return eh.audit(stages=stages, sensitive_features={"sex": list("FFMM")})

    audit_with_date("2024-10-20T09:00:00.1900")
    with raises_input_error("unknown", sentinel_date):
        audit_with_date(sentinel_date)


@pytest.mark.parametrize("status", ["Hired", "intervew", "Rejected after interview"])
def test_a_status_that_resembles_a_stage_is_rejected(status):
    with raises_input_error("stages", status):
        eh.audit(
            ["applied", "interview", "hire", status],
            stages=["interview", "hire"],
            sensitive_features=list("FFMM"),
        )
