import pickle

from evenhand.errors import InfeasibleError, InputError
from evenhand.messages import Parameter, format_note, format_text, join_series, use_parameter_formatter


def test_an_error_carries_its_parameters_in_order():
    error = InputError(
        t"{Parameter('counts')} conflicts with {Parameter('person')}; omit {Parameter('counts')}."
    )
    assert (error.parameter, error.parameters) == ("counts", ("counts", "person"))
    assert InputError("Line 3 is invalid.", parameter="data").parameter == "data"
    assert InputError("Line 3 is invalid.").parameter is None


def test_another_interface_reformats_parameters_but_not_values():
    column = "max_gap"
    error = InputError(t"Column {column!r} needs {Parameter('max_gap', 0.1)}.").with_prefix("line 2: ")
    assert str(error) == "line 2: Column 'max_gap' needs max_gap=0.1."
    with use_parameter_formatter(lambda parameter: f"<{parameter.name}>"):
        assert format_text(error.message) == "line 2: Column 'max_gap' needs <max_gap>."


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(InfeasibleError(t"Raise {Parameter('max_gap')}.", closest=0.2)))
    assert (str(error), error.parameter, error.closest) == ("Raise max_gap.", "max_gap", 0.2)


def test_a_note_has_no_python_syntax():
    assert (
        format_note(t"Set {Parameter('missing_groups', 'random')}.")
        == 'Set the "missing groups" setting to "random".'
    )


def test_a_long_series_is_truncated():
    assert [format_text(join_series("ABCD"[:count], 3)) for count in range(5)] == [
        "",
        "A",
        "A and B",
        "A, B and C",
        "A, B and 2 more",
    ]
