"""Nonresponse values. A row with one is of unknown group, as if the value were null."""

from evenhand.dataset.scalars import Value
from evenhand.io.value_normalization import normalize_value

# Normalized by `normalize_response`, and listed in the manual. "NA" is omitted because it also means Native
# American; a file reads it as null before this list applies.
DEFAULT_NONRESPONSE_VALUES: tuple[Value, ...] = (
    "",
    "?",
    "n/a",
    "unknown",
    "missing",
    "not known",
    "not stated",
    "not specified",
    "unspecified",
    "not provided",
    "information not provided",
    "not reported",
    "not available",
    "not disclosed",
    "undisclosed",
    "no answer",
    "refused",
    "declined",
    "declined to answer",
    "decline to answer",
    "decline to state",
    "decline to self-identify",
    "decline to self identify",
    "declined to self-identify",
    "prefer not to say",
    "prefer not to answer",
    "prefer not to disclose",
    "i do not wish to answer",
    "i don't wish to answer",
    # Voluntary self-identification forms for equal employment opportunity reporting.
    "i do not want to answer",
    "i don't want to answer",
    "do not wish to answer",
    "i do not wish to self-identify",
    "i do not wish to disclose",
    "i prefer not to answer",
    "i prefer not to say",
    "i prefer not to disclose",
    "i choose not to disclose",
    "i choose not to self-identify",
    "i decline to self-identify",
    "i decline to self-identify for protected veteran status",
    "declined to self identify",
    "declined to state",
    "decline",
    # The loan application register of the Home Mortgage Disclosure Act.
    "race not available",
    "ethnicity not available",
    "sex not available",
    "free form text only",
    "not applicable",
    "no co-applicant",
    "information not provided by applicant in mail, internet, or telephone application",
    "information not provided by applicant in mail, internet or telephone application",
)


# In a column of decisions, these mean a rejection.
REJECTION_VALUES: tuple[Value, ...] = ("declined", "decline", "refused")


def normalize_response(value: Value) -> Value:
    """Normalize the letter case, spacing and apostrophes of `value`, for lookup among nonresponse values.

    Examples
    --------
    >>> [normalize_response(value) for value in ["Prefer not to say.", "-1.0", " N/A"]]
    ['prefer not to say', -1, 'n/a']
    """
    key = normalize_value(value)
    if key is None:
        return value.strip().casefold() if isinstance(value, str) else None
    return key.replace("\u2019", "'") if isinstance(key, str) else key  # type: ignore[return-value]
