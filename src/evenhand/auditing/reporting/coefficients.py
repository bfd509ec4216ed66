"""The tables of a regression's coefficients and fit, without the terms that describe few people."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.results import Coefficient, RegressionSummary
from evenhand.messages import Text, format_count
from evenhand.report.document import Cell, Table
from evenhand.report.quantities import COUNT, DECIMAL, P_VALUE, SUPPRESSED, Quantity, Unit

_HEADERS = ("Variable", "Term", "People", "Coefficient", "Standard error", "p-value")
_LINK_NAME = "Combined score of the factors"
_MAX_DIGITS = 10


def build_fit_table(view: AttributeView, regression: RegressionSummary) -> Table:
    """Build the one-row table of the kind of model, its sample size and its fit."""
    table, is_logistic = view.unadjusted, regression.model == "logistic"
    fit = table.to_quantity(regression.auc if is_logistic else regression.r_squared, DECIMAL)
    has_suppressed_group = len(table.shown_rows) < len(view.attribute.groups)
    cells: dict[str, Cell] = {
        "Model": f"penalized {regression.model}" if regression.is_penalized else regression.model,
        "Functional form": regression.functional_form,
        "Sample size": Quantity(regression.rows, COUNT),
        **({"Clusters": Quantity(regression.clusters, COUNT)} if regression.clusters else {}),
        "AUC" if is_logistic else "R squared": SUPPRESSED if has_suppressed_group else fit,
    }
    return Table(
        t"Regression fit by {view.subject}", list(cells), [list(cells.values())], label_column_count=2
    )


def build_coefficient_table(view: AttributeView, regression: RegressionSummary) -> Table:
    """Build the table of every coefficient that may be published."""
    rows: list[list[Cell]] = []
    for (kind, _), terms in groupby(regression.coefficients, lambda item: (item.kind, item.factor)):
        coefficients = list(terms)
        match kind:
            case "intercept":
                rows.append(["Intercept", "", *_build_intercept_cells(view, regression)])
            case "group":
                rows += _iter_group_rows(view, coefficients)
            case "category":
                rows += _iter_category_rows(view, regression, coefficients)
            case "segment" | "link":
                rows += _iter_segment_rows(view, regression, coefficients)
    result = view.result
    response: Text = t"the logarithm of {result.column}" if result.log else t"{result.column}"
    if regression.model == "logistic":
        response = f"the log-odds of {'the adverse decision' if result.adverse else 'selection'}"
    note = (
        t"A coefficient is a change in {response}: for a group or a category, against the reference or the "
        t"baseline, and for a slope, per unit of the factor, or per day for a date."
    )
    return Table(t"Regression coefficients by {view.subject}", _HEADERS, rows, note, label_column_count=2)


def _is_suppressed(view: AttributeView, person_count: int) -> bool:
    return view.redaction.results.is_suppressed(sample_size=person_count)


def _build_cells(view: AttributeView, coefficient: Coefficient) -> list[Quantity]:
    """Return the numeric cells, with the decimals that give the standard error two or three digits."""
    unit = Unit.from_magnitude(coefficient.standard_error or coefficient.value or 1, 3)
    unit, table = replace(unit, digits=min(unit.digits, _MAX_DIGITS)), view.unadjusted
    return [
        Quantity(coefficient.people, COUNT),
        table.to_quantity(coefficient.value, replace(unit, is_signed=True)),
        table.to_quantity(coefficient.standard_error, unit),
        table.to_quantity(coefficient.p_value, P_VALUE),
    ]


def _count_baseline(regression: RegressionSummary, name: str) -> int:
    """Count the people who are in no category term of the factor `name`."""
    intercept, *others = regression.coefficients
    return intercept.people - sum(
        item.people for item in others if (item.kind, item.factor) == ("category", name)
    )


def _has_rare_lower_value(view: AttributeView, regression: RegressionSummary, name: str | None) -> bool:
    """Return whether `name` has two numbers, and too few people have the one that its slope omits."""
    factor = view.result.factors.get(name or "")
    if factor is None or not (factor.levels and factor.segments):
        return False
    intercept, *others = regression.coefficients
    return _is_suppressed(view, intercept.people - sum(item.people for item in others if item.factor == name))


def list_factors_with_rare_values(view: AttributeView) -> list[str]:
    """Return the factors that have a coefficient which fits a few identifiable people exactly."""
    if not (regression := view.attribute.regression):
        return []
    # A short segment of a spline is not a set of people that a reader can identify.
    names = {
        item.factor
        for item in regression.coefficients
        if item.kind in ("category", "segment") and item.people and _is_suppressed(view, item.people)
        if item.kind == "category" or view.result.factors[item.factor or ""].segments == 1
    }
    return [
        name
        for name in view.result.factors
        if name in names
        or _is_suppressed(view, _count_baseline(regression, name))
        or _has_rare_lower_value(view, regression, name)
    ]


def _build_intercept_cells(view: AttributeView, regression: RegressionSummary) -> list[Quantity]:
    # With the intercept, a suppressed coefficient would follow from the others and the means.
    if list_factors_with_rare_values(view) or view.unadjusted.is_reference_suppressed:
        return [SUPPRESSED] * 4
    return _build_cells(view, regression.coefficients[0])


def _iter_group_rows(view: AttributeView, coefficients: Sequence[Coefficient]) -> Iterator[list[Cell]]:
    table = view.unadjusted
    if table.reference:
        yield [view.label, t"{table.reference.name} (reference)", *[None] * 4]
    coefficient_by_name = {coefficient.term: coefficient for coefficient in coefficients}
    for row in table.rows:
        if row.group is None or (table.is_reference_suppressed and row.key_name in coefficient_by_name):
            yield [view.label, row.name, *[SUPPRESSED] * 4]
        elif coefficient := coefficient_by_name.get(row.key_name):
            yield [view.label, row.name, *_build_cells(view, coefficient)]


def _iter_category_rows(
    view: AttributeView, regression: RegressionSummary, coefficients: Sequence[Coefficient]
) -> Iterator[list[Cell]]:
    """Yield the baseline and each category. The small ones share a row, as a label is somebody's value."""
    name = coefficients[0].factor or ""
    baseline, baseline_size = view.result.factors[name].baseline, _count_baseline(regression, name)
    published = [coefficient for coefficient in coefficients if not _is_suppressed(view, coefficient.people)]
    small_count = len(coefficients) - len(published)
    if baseline and _is_suppressed(view, baseline_size):
        small_count += 1
    elif baseline:
        yield [t"{name}", t"{baseline} (baseline)", Quantity(baseline_size, COUNT), *[None] * 3]
    for item in published:
        yield [t"{name}", t"{item.term}", *_build_cells(view, item)]
    if small_count:
        label = format_count(small_count, "rare category", "rare categories")
        yield [t"{name}", label, *[SUPPRESSED] * 4]


def _iter_segment_rows(
    view: AttributeView, regression: RegressionSummary, coefficients: Sequence[Coefficient]
) -> Iterator[list[Cell]]:
    """Yield each slope. The ends of a small segment are its people's values, so no label shows them."""
    is_small = [_is_suppressed(view, coefficient.people) for coefficient in coefficients]
    is_small[0] |= _has_rare_lower_value(view, regression, coefficients[0].factor)
    for index, coefficient in enumerate(coefficients):
        label: Text = t"{coefficient.term}"
        if any(is_small[max(index - 1, 0) : index + 2]):
            label = f"slope in segment {index + 1} of {len(coefficients)}"
        name = _LINK_NAME if coefficient.factor is None else t"{coefficient.factor}"
        yield [name, label, *([SUPPRESSED] * 4 if is_small[index] else _build_cells(view, coefficient))]
