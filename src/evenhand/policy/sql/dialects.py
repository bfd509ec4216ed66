"""SQL dialects: identifiers, literals, casts and hashes that evaluate identically in each database."""

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from evenhand.errors import InputError
from evenhand.io.id_normalization import INTEGER_PATTERN, MAX_EXACT_FLOAT32, MAX_EXACT_FLOAT64, WHITESPACE
from evenhand.messages import Parameter

# Line breaks are marked with NUL, which no name or value contains, so that indenting never alters a literal.
LINE_BREAK, INDENT = "\0", "  "


def build_case(branches: Iterable[tuple[str, str]], default: str | None = None) -> str:
    """Build a CASE from (condition, result) pairs. Without `default`, it is NULL where none applies."""
    lines = [f"WHEN {condition} THEN {result}" for condition, result in branches]
    if not lines:
        return default or "NULL"
    if default is not None:
        lines.append(f"ELSE {default}")
    body = "".join(LINE_BREAK + line for line in lines).replace(LINE_BREAK, LINE_BREAK + INDENT)
    return f"CASE{body}{LINE_BREAK}END"


def join_with_or(conditions: Sequence[str]) -> str:
    """Join `conditions` with OR, one a line if they are long."""
    is_long = sum(map(len, conditions)) > 100
    joined = (f"{LINE_BREAK}OR " if is_long else " OR ").join(conditions)
    return f"({joined.replace(LINE_BREAK, LINE_BREAK + 2 * INDENT) or '1 = 0'})"


class LinearSegment(NamedTuple):
    """A line that starts at (`input_knot`, `output_knot`). A `slope` of None is the identity."""

    input_knot: float
    output_knot: float
    slope: float | None


class Dialect:
    """The DuckDB dialect, which the others override. A `column` argument is a quoted identifier."""

    text_type, float_type, identifier_quote = "TEXT", "DOUBLE", '"'
    integer_replacement = r"\1\2"  # the two capture groups of INTEGER_PATTERN
    float64_type_name, float32_type_name = "double", "float"  # as from `build_type_expression`
    needs_nan_check = True  # whether comparisons alone may miss NaN
    casts_text_to_null = False  # whether casting non-numeric text may give NULL instead of an error

    def quote_identifier(self, name: str) -> str:
        quote = self.identifier_quote
        return quote + _validate_no_nul(name).replace(quote, 2 * quote) + quote

    def quote_string(self, text: str) -> str:
        return "'" + _validate_no_nul(text).replace("'", "''") + "'"

    def format_number(self, number: float) -> str:
        """Format `number` as an exact double. Without an exponent, the literal would be a decimal."""
        if math.isinf(number):
            return f"CAST('{'-' * (number < 0)}Infinity' AS {self.float_type})"
        literal = repr(float(number))
        return literal if "e" in literal else f"{literal}e0"

    def build_piecewise_linear(self, score: str, segments: Sequence[LinearSegment]) -> str:
        """Evaluate the last of `segments` that starts at or below `score`, or else the first."""
        expressions = [self._build_segment_expression(score, segment) for segment in segments]
        conditions = (f"{score} < {self.format_number(segment.input_knot)}" for segment in segments[1:])
        return build_case(zip(conditions, expressions, strict=False), expressions[-1])

    def _build_segment_expression(self, score: str, segment: LinearSegment) -> str:
        if segment.slope is None:
            return score
        return (
            f"{self.format_number(segment.output_knot)} + ({score} - "
            f"{self.format_number(segment.input_knot)}) * {self.format_number(segment.slope)}"
        )

    def build_threshold_indicator(self, score: str, threshold: float) -> str:
        """Build an expression that is 1 if `score` is at least `threshold`, and otherwise 0."""
        if math.isinf(threshold):
            return "1" if threshold < 0 else "0"
        return f"CAST({score} >= {self.format_number(threshold)} AS INTEGER)"

    def build_nan_condition(self, number: str) -> str:
        """Test for NaN. DuckDB folds comparisons, and even ISNAN, using Parquet statistics that omit NaN."""
        return f"NOT (ISFINITE({number}) OR ISINF({number}))"

    def build_product(self, score: str, weight: float) -> str:
        return f"{score} * {self.format_number(weight)}"

    def cast_literal_expression(self, expression: str) -> str:
        """Give the double type to an `expression` whose values are all literals from `format_number`."""
        return expression

    def build_type_expression(self, column: str) -> str:
        return f"LOWER(TYPEOF({column}))"

    def as_text(self, column: str) -> str:
        return f"CAST({column} AS {self.text_type})"

    def as_float(self, column: str) -> str:
        """Cast `column` to a double, so that a threshold is not rounded to a float32 column's type."""
        return f"CAST({column} AS {self.float_type})"

    def try_parse_number(self, column: str) -> str:
        """Parse a `column` of any type as a double, giving NULL on failure."""
        return f"TRY_CAST({self.as_text(column)} AS {self.float_type})"

    def as_utc_text(self, column: str) -> str:
        """Cast `column` to text, with a zoned timestamp in UTC regardless of the connection's zone."""
        text = self.as_text(column)
        in_utc = self.as_text(f"CAST({text} AS TIMESTAMPTZ) AT TIME ZONE 'UTC'")
        return (
            f"CASE WHEN {self.build_type_expression(column)} = 'timestamp "
            f"with time zone' THEN {in_utc} ELSE {text} END"
        )

    def has_characters_outside(self, text: str, characters: str) -> str:
        """Test whether `text` has a character outside the class `characters`, such as `a-z`."""
        return f"REGEXP_MATCHES({text}, '[^{characters}]')"

    def select_text_at_rank(self, texts: Sequence[str], positions: Sequence[str], rank: int) -> str:
        """Select the item of `texts` at the `rank`-th smallest of the 1-based `positions`, or NULL.

        Only DuckDB and Spark support this, as only they compute reasons.
        """
        return self.select_item(texts, self.get_element(self.build_sorted_array(positions), str(rank)))

    def select_item(self, items: Sequence[str], position: str) -> str:
        """Select the item of `items` at the 1-based `position`, or NULL if it is past the end."""
        return self.get_element(self.build_array(items), position)

    def build_array(self, items: Sequence[str]) -> str:
        return f"[{', '.join(items)}]"

    def build_sorted_array(self, items: Sequence[str]) -> str:
        return f"LIST_SORT({self.build_array(items)})"

    def get_element(self, array: str, position: str) -> str:
        return f"({array})[{position}]"

    def bind_variable(self, name: str, value: str, body: str) -> str:
        """Evaluate `body` with `name` bound to `value`, so that a long expression is written only once."""
        return f"LIST_TRANSFORM([{value}], LAMBDA {name}: {body})[1]"

    def build_lottery_hash(self, salt: str, column: str) -> str:
        """Compute the first 32 bits of md5(salt + id) as an integer, or NULL for an invalid id."""
        trimmed = (
            f"NULLIF(TRIM(BOTH {self._quote_code_points(WHITESPACE)} "
            f"FROM {self._cast_id_to_text(column)}), '')"
        )
        normalized_id = (
            f"REGEXP_REPLACE({trimmed}, {self.quote_string(INTEGER_PATTERN)}, "
            f"{self.quote_string(self.integer_replacement)})"
        )
        normalized_id = f"REGEXP_REPLACE({normalized_id}, '^-0$', '0')"
        is_integer = (
            f"{self.build_type_expression(column)} IN ('bigint', 'integer', 'int')"  # already normalized
        )
        normalized_id = build_case([(is_integer, self.as_text(column))], normalized_id)
        return self._parse_hexadecimal(f"SUBSTR(MD5({self.quote_string(salt)} || {normalized_id}), 1, 8)")

    def _cast_id_to_text(self, column: str) -> str:
        """Cast an id to text. A type whose notation varies by database is NULL, except an integral float."""
        type_name, text = self.build_type_expression(column), self.as_text(column)
        number = self.as_float(text)
        integer_text = self.as_text(f"CAST({number} AS BIGINT)")
        limit = (
            f"CASE {type_name} WHEN '{self.float32_type_name}' THEN "
            f"{MAX_EXACT_FLOAT32} ELSE {MAX_EXACT_FLOAT64} END"
        )
        exact = build_case([(f"ABS({number}) < {limit} AND {number} = FLOOR({number})", integer_text)])
        has_fraction = self.has_characters_outside(f"SPLIT_PART({text}, '.', 2)", "0")
        branches = [
            (f"{type_name} IN ('{self.float64_type_name}', '{self.float32_type_name}')", exact),
            (f"SUBSTR({type_name}, 1, 7) IN ('decimal', 'numeric') AND {has_fraction}", "NULL"),
            (
                f"SUBSTR({type_name}, 1, 4) IN ('time', 'blob', "
                f"'byte', 'bina') OR {type_name} LIKE 'interval%'",
                "NULL",
            ),
        ]
        return build_case(branches, f"NULLIF({text}, 'NaN')")

    def _quote_code_points(self, characters: str) -> str:
        """Write `characters` by code point, so that editors and clipboards preserve them."""
        return " || ".join(f"CHR({ord(character)})" for character in characters)

    def _parse_hexadecimal(self, digits: str) -> str:
        return f"CAST('0x' || {digits} AS BIGINT)"


class PostgreSQL(Dialect):
    float_type = "DOUBLE PRECISION"
    needs_nan_check = False
    float64_type_name, float32_type_name = "double precision", "real"

    def quote_string(self, text: str) -> str:
        # In a plain literal, a backslash's meaning depends on standard_conforming_strings.
        return (
            "E" + super().quote_string(text.replace("\\", "\\\\"))
            if "\\" in text
            else super().quote_string(text)
        )

    def build_product(self, score: str, weight: float) -> str:
        """Multiply `score` by `weight`, avoiding the underflow for which PostgreSQL raises an error."""
        if abs(weight) > 0.5:
            return super().build_product(score, weight)
        underflow_threshold = float(Fraction(math.ulp(0)) / 2 / Fraction(abs(weight)))
        if underflow_threshold * weight:
            underflow_threshold = math.nextafter(underflow_threshold, 0)
        product = super().build_product(score, weight)
        return (
            f"CASE WHEN ABS({score}) <= {self.format_number(underflow_threshold)} THEN 0 ELSE {product} END"
        )

    def cast_literal_expression(self, expression: str) -> str:
        # `0.1e0` is `numeric` here, and a sum of such literals would be exact instead of rounded.
        return self.as_float(expression)

    def build_type_expression(self, column: str) -> str:
        return self.as_text(f"PG_TYPEOF({column})")

    def try_parse_number(self, column: str) -> str:
        text, number = self.as_text(column), "^ *[+-]?([0-9]+([.][0-9]*)?(e[+-]?[0-9][0-9]?)?|Infinity) *$"
        return f"CASE WHEN {text} ~ '{number}' THEN {self.as_float(text)} END"

    def has_characters_outside(self, text: str, characters: str) -> str:
        return f"{text} ~ '[^{characters}]'"

    def _quote_code_points(self, characters: str) -> str:
        return f"E'{_escape_unicode(characters)}'"

    def _parse_hexadecimal(self, digits: str) -> str:
        return f"CAST(CAST('x' || {digits} AS BIT(32)) AS BIGINT)"


class SQLite(Dialect):
    float_type = "REAL"
    needs_nan_check = False
    identifier_quote = "`"  # an unknown name in double quotes would be a string literal
    casts_text_to_null = True

    def format_number(self, number: float) -> str:
        """Format `number` as an integer ratio, since SQLite may misparse a decimal's last bit."""
        if math.isinf(number):
            return f"{'-' * (number < 0)}9e999"
        numerator, denominator = float(number).as_integer_ratio()
        if denominator == 1 and abs(numerator) < MAX_EXACT_FLOAT64:
            return f"{numerator}.0"
        decimal = Decimal(repr(float(number)))
        scale = -int(decimal.as_tuple().exponent)
        if 0 < scale < 16 and abs(digits := int(decimal.scaleb(scale))) < MAX_EXACT_FLOAT64:
            return f"({digits}.0 / {10**scale})"
        # A double is a 53-bit integer times a power of 2, which is split into 64-bit factors.
        fraction, exponent = math.frexp(number)
        significand = f"CAST({int(fraction * 2**53)} AS REAL)"
        full_factor_count, last_exponent = divmod(abs(exponent - 53), 62)
        factors = [*[str(2**62)] * full_factor_count, str(2**last_exponent)]
        operator = " / " if exponent < 53 else " * "
        return f"({operator.join([significand, *factors])})"

    def as_float(self, column: str) -> str:
        """Cast `column` to a double, or to NULL for text, which a plain cast would convert to 0."""
        cast = super().as_float(column)
        return f"CASE WHEN {column} = {cast} THEN {cast} END"

    try_parse_number = as_float

    def as_utc_text(self, column: str) -> str:
        return self.as_text(column)  # SQLite stores timestamps as text

    def has_characters_outside(self, text: str, characters: str) -> str:
        return f"{text} GLOB '*[^{characters}]*'"

    def build_lottery_hash(self, salt: str, column: str) -> str:
        raise InputError(
            t"This policy's lottery needs MD5, which {Parameter('dialect', 'sqlite')} lacks. Use duckdb, "
            t"postgresql or spark, apply the policy to a file, or fit it without a lottery."
        )


class Spark(Dialect):
    text_type, identifier_quote = "STRING", "`"
    integer_replacement = "$1$2"
    needs_nan_check = False
    casts_text_to_null = True  # outside ANSI mode

    def quote_identifier(self, name: str) -> str:
        if "${" in name:
            raise InputError(
                t"Spark would substitute a variable in the column name {name!r}. Rename it.",
                parameter="dialect",
            )
        return super().quote_identifier(name)

    def quote_string(self, text: str) -> str:
        # Spark substitutes ${variables} even inside a string literal.
        return (
            "'"
            + _validate_no_nul(text).replace("\\", "\\\\").replace("'", "\\'").replace("${", "$\\u007b")
            + "'"
        )

    def build_piecewise_linear(self, score: str, segments: Sequence[LinearSegment]) -> str:
        """Fold over an array, since planning a CASE of thousands of branches exhausts the driver."""
        rows = (
            ", ".join("NULL" if n is None else self.format_number(n) for n in segment)
            for segment in segments[1:]
        )
        table = ",".join(f"{LINE_BREAK}{INDENT}ARRAY({row})" for row in rows)
        segment, accumulator = "evenhand_piece", "evenhand_score"
        segment_expression = f"COALESCE({segment}[1] + ({score} - {segment}[0]) * {segment}[2], {score})"
        step = (
            f"({accumulator}, {segment}) -> IF({score} >= {segment}[0], {segment_expression}, {accumulator})"
        )
        arguments = [f"ARRAY({table})", self._build_segment_expression(score, segments[0]), step]
        return f"AGGREGATE({f',{LINE_BREAK}{INDENT}'.join(arguments)})"

    def as_utc_text(self, column: str) -> str:
        microseconds = f"UNIX_MICROS(CAST({column} AS TIMESTAMP))"
        in_utc = self.as_text(f"TIMESTAMP_NTZ '1970-01-01' + {microseconds} * INTERVAL '0.000001' SECOND")
        return (
            f"CASE WHEN {self.build_type_expression(column)} = 'timestamp' "
            f"THEN {in_utc} ELSE {self.as_text(column)} END"
        )

    def has_characters_outside(self, text: str, characters: str) -> str:
        return f"{text} RLIKE '[^{characters}]'"

    def build_array(self, items: Sequence[str]) -> str:
        return f"ARRAY({', '.join(items)})"

    def build_sorted_array(self, items: Sequence[str]) -> str:
        return f"SORT_ARRAY({self.build_array(items)})"

    def get_element(self, array: str, position: str) -> str:
        return f"TRY_ELEMENT_AT({array}, {position})"

    def bind_variable(self, name: str, value: str, body: str) -> str:
        return f"TRANSFORM(ARRAY({value}), {name} -> {body})[0]"

    def _quote_code_points(self, characters: str) -> str:
        return f"'{_escape_unicode(characters)}'"

    def _parse_hexadecimal(self, digits: str) -> str:
        return f"CAST(CONV({digits}, 16, 10) AS BIGINT)"


DIALECTS = {"duckdb": Dialect(), "postgresql": PostgreSQL(), "sqlite": SQLite(), "spark": Spark()}


def get_dialect(name: str) -> Dialect:
    dialects = {**DIALECTS, "postgres": DIALECTS["postgresql"]}
    if str(name).lower() not in dialects:
        raise InputError(t"{Parameter('dialect')} must be one of {', '.join(DIALECTS)}; got {name!r}.")
    return dialects[name.lower()]


def _escape_unicode(characters: str) -> str:
    return "".join(f"\\u{ord(character):04x}" for character in characters)


def _validate_no_nul(text: str) -> str:
    if "\0" in text:
        raise InputError(
            t"{text!r} contains a NUL character, which SQL cannot represent. Remove it and refit."
        )
    return text
