"""The assignment of a randomization mechanism to each column."""

import math
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike

import numpy as np

from evenhand.dataset.arrays import IntArray, UserArray
from evenhand.dataset.randomized_names import (
    add_randomized_suffix,
    find_matching_name,
    validate_unsuffixed_names,
)
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.accounting import format_privacy_guarantee
from evenhand.privacy.mechanisms.javascript import render_javascript_module
from evenhand.privacy.mechanisms.mechanism import Mechanism, compute_composed_epsilon
from evenhand.privacy.mechanisms.records import (
    build_report_frame,
    get_column_names,
    split_columns,
    stack_columns,
)
from evenhand.privacy.mechanisms.row_order import validate_row_order
from evenhand.privacy.mechanisms.scheme_file import parse_mechanisms
from evenhand.privacy.settings import read_settings


class Scheme(Mapping[str, Mechanism]):
    """A mapping from each column's name to the mechanism that randomizes it.

    Parameters
    ----------
    mechanisms : mapping of str to Mechanism
        The mechanism of each column, under the name of the column of true values.

    See Also
    --------
    Scheme.load : Read a scheme from a TOML file.
    reconstruct : Estimate the distribution of the true values from the reports.

    Examples
    --------
    >>> from evenhand.privacy import RandomizedResponse
    >>> scheme = Scheme({"sex": RandomizedResponse(["Female", "Male"], epsilon=1.0)})
    >>> scheme.epsilon
    1.0
    >>> list(scheme.randomize({"name": ["a", "b"], "sex": ["Female", "Male"]}))
    ['sex_randomized']
    """

    def __init__(self, mechanisms: Mapping[str, Mechanism]) -> None:
        if not isinstance(mechanisms, Mapping) or not mechanisms:
            raise InputError(
                t"{Parameter('scheme')} must be a non-empty mapping from column names to mechanisms; got "
                t"{type(mechanisms).__name__}. To read a file, use Scheme.load(path)."
            )
        for name, mechanism in mechanisms.items():
            if not isinstance(name, str) or not isinstance(mechanism, Mechanism):
                raise InputError(
                    t"{Parameter('scheme')} must map column names to mechanisms; got {name!r}: "
                    t"{type(mechanism).__name__}."
                )
        validate_unsuffixed_names(mechanisms)
        self._mechanisms = dict(mechanisms)
        component_names = [name for mechanism in self.values() for name in mechanism.parts]
        validate_unsuffixed_names(component_names)
        if duplicate_names := [
            name
            for index, name in enumerate(component_names)
            if find_matching_name(name, [*self, *component_names[:index]])
        ]:
            raise InputError(
                t"The scheme names {duplicate_names[0]!r} twice. Randomize each column once, and give a "
                t"joint report its own name, such as 'sex_race'.",
                parameter="scheme",
            )

    @classmethod
    def of(cls, mechanisms: Mapping[str, Mechanism]) -> Scheme:
        """Convert a mapping from column names to mechanisms to a scheme.

        Parameters
        ----------
        mechanisms : mapping of str to Mechanism
            The mechanism of each column.

        Returns
        -------
        Scheme
            The argument itself, if it is a scheme already.
        """
        return mechanisms if isinstance(mechanisms, Scheme) else cls(mechanisms)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Scheme:
        """Read a TOML file with one table per column.

        An epsilon above 5 for a column, or above 10 for a record, is an error unless the file sets
        `weak_noise = true`, either at the top level or in the tables of the exempt columns.

        Parameters
        ----------
        path : str or path
            The scheme file.

        Returns
        -------
        Scheme
            Its columns are in the file's order.
        """
        return read_settings(path, "scheme", lambda settings: cls(parse_mechanisms(settings)))

    def __getitem__(self, name: str) -> Mechanism:
        return self._mechanisms[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._mechanisms)

    def __len__(self) -> int:
        return len(self._mechanisms)

    def __repr__(self) -> str:
        return f"Scheme({self._mechanisms!r})"

    def select_columns(self, names: Iterable[str]) -> Scheme:
        """Return the scheme restricted to `names`.

        Parameters
        ----------
        names : iterable of str
            The names of the columns or of their reports, in any letter case.

        Returns
        -------
        Scheme
            Its columns are in the order of `names`.
        """
        selected_mechanisms = {}
        for requested_name in names:
            name = find_matching_name(requested_name, self)
            if name is None:
                name = next(
                    (key for key in self if find_matching_name(requested_name, self[key].parts)), None
                )
            if name is None:
                raise InputError(
                    t"The scheme has no column {requested_name!r}; its columns are {format_values(self)}.",
                    parameter="scheme",
                )
            selected_mechanisms[name] = self[name]
        return Scheme(selected_mechanisms)

    @property
    def input_mechanisms(self) -> dict[str, Mechanism]:
        """The mechanism that declares each input column's values. Columns may share a report."""
        return {
            column: column_mechanism
            for name, mechanism in self.items()
            for column, column_mechanism in (mechanism.parts or {name: mechanism}).items()
        }

    def combine_value_indices(self, value_indices: Mapping[str, IntArray]) -> dict[str, IntArray]:
        """Convert value indices by input column to row indices by mechanism.

        Parameters
        ----------
        value_indices : mapping of str to ndarray
            For each of `input_mechanisms`, the index of each person's value among the declared values.

        Returns
        -------
        dict of ndarray
            The row indices of each mechanism's table.
        """
        return {
            name: mechanism.combine_value_indices(value_indices) if mechanism.parts else value_indices[name]
            for name, mechanism in self.items()
        }

    @property
    def epsilon(self) -> float:
        """The pure epsilon of one whole record, summed over its columns. It may be infinite."""
        return math.fsum(mechanism.epsilon for mechanism in self.values())

    @property
    def delta(self) -> float:
        """The delta at which `describe` states the guarantee; 0 if every mechanism has a pure epsilon."""
        return max(mechanism.delta for mechanism in self.values())

    def epsilon_at(self, delta: float) -> float:
        """Compute a tight upper bound on the epsilon of one whole record at `delta`.

        Parameters
        ----------
        delta : float
            The failure probability of the guarantee, at least 0 and less than 1.

        Returns
        -------
        float
            An epsilon for which a record is (epsilon, delta)-locally private. It may be infinite.
        """
        return compute_composed_epsilon(self.values(), delta)

    def describe(self) -> str:
        """Describe the guarantee and an observer's accuracy, for each column and for a whole record.

        Returns
        -------
        str
            One line per column, and one for the whole record if there are several.
        """
        lines = [f"{name}: {mechanism.describe()}" for name, mechanism in self.items()]
        if len(self) > 1:
            adversary_accuracy = math.prod(mechanism.adversary_accuracy for mechanism in self.values())
            baseline_accuracy = math.prod(1 / len(mechanism.values) for mechanism in self.values())
            lines.append(
                f"A whole record: {format_privacy_guarantee(self.epsilon_at(self.delta), self.delta)}. Among "
                f"equally common records, an observer guesses every value "
                f"right {100 * adversary_accuracy:.3g}% of the "
                f"time ({100 * baseline_accuracy:.3g}% without the reports)."
            )
        return "\n".join(lines)

    def randomize(
        self, records: UserArray, *, rng: np.random.Generator | None = None, accept_disclosure: bool = False
    ) -> UserArray:
        """Sample reports for true records, independently for each mechanism.

        Parameters
        ----------
        records : array of shape (n, columns), frame or dict
            The true values: an array in the scheme's order, or columns with the scheme's names.
        rng : numpy.random.Generator, optional
            For simulations only, as a seeded generator gives no privacy. By default the operating system's
            random bytes are used.
        accept_disclosure : bool, default=False
            Whether to allow rows that are sorted by a true value, wholly or in part. Without `rng`, that is
            otherwise an error, because the reports keep the order.

        Returns
        -------
        array, frame or dict
            The reports only, in the container type of `records`. `sex` becomes `sex_randomized`. A pandas
            index is preserved only if it contains row numbers or ids.
        """
        value_indices = self._encode_input_columns(records)
        if rng is None and not accept_disclosure:
            for name, mechanism in self.input_mechanisms.items():
                validate_row_order(name, value_indices[name], len(mechanism.values))
        combined_indices = self.combine_value_indices(value_indices)
        reports = {
            add_randomized_suffix(name): self[name].sample_reports(indices, rng)
            for name, indices in combined_indices.items()
        }
        if isinstance(records, Mapping):
            return reports
        if get_column_names(records) is None:
            return stack_columns(list(reports.values()))
        return build_report_frame(reports, records, self.input_mechanisms, value_indices)

    def to_js(self) -> str:
        """Generate a dependency-free JavaScript module whose `randomize` samples from the same tables.

        Returns
        -------
        str
            The module's source, which `evenhand export` also prints.
        """
        return render_javascript_module(self, self.describe())

    def encode_reports(self, reports: UserArray) -> dict[str, IntArray]:
        """Convert reports to column indices of their mechanisms' tables.

        Parameters
        ----------
        reports : array of shape (n, columns), frame or dict
            An array in the scheme's order, or columns named as `randomize` names them or as the scheme does.

        Returns
        -------
        dict of ndarray
            For each column, `Mechanism.encode_reports` of its reports, with -1 for a missing report.
        """
        columns = split_columns(reports, list(self), true_values=False)
        return {
            name: self[name].encode_reports(columns[name], allow_missing=True, name=name) for name in self
        }

    def encode_values(self, records: UserArray) -> dict[str, IntArray]:
        """Convert true values to row indices of their mechanisms' tables.

        Parameters
        ----------
        records : array of shape (n, columns), frame or dict
            The true values, as for `randomize`.

        Returns
        -------
        dict of ndarray
            For each column, `Mechanism.encode_values` of its true values.
        """
        return self.combine_value_indices(self._encode_input_columns(records))

    def _encode_input_columns(self, records: UserArray) -> dict[str, IntArray]:
        mechanisms = self.input_mechanisms
        columns = split_columns(records, list(mechanisms), true_values=True)
        return {name: mechanisms[name].encode_values(columns[name], name=name) for name in mechanisms}
