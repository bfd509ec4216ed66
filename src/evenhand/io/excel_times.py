"""Conversion of a worksheet's times and durations to text, based on their number formats."""

import re
from collections.abc import Mapping
from xml.etree import ElementTree

# The built-in number formats without a date, from ECMA-376, part 1, section 18.8.30.
_BUILT_IN_TIME_FORMATS = {
    "18": "h:mm AM/PM",
    "19": "h:mm:ss AM/PM",
    "20": "h:mm",
    "21": "h:mm:ss",
    "45": "mm:ss",
    "46": "[h]:mm:ss",
    "47": "mmss.0",
}
# Quoted and escaped literals, and bracketed colors and locales, but not elapsed-time codes such as [h].
_LITERAL_REGEX = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^]]*\]|am/pm|a/p')
_NUMERIC_CELL_PATTERN = (
    r"""(?P<tag><(?:\w+:)?c\s(?=(?:[^>]*\s)?s=["'](?P<style>STYLES)["'])[^>]*(?<!/))>"""
    r"(?P<prefix>\s*(?:<(?:\w+:)?f\b[^>]*?(?:/>|>[^<]*</[^>]*>)\s*)?<(?:\w+:)?v>)"
    r"(?P<days>-?\d+(?:\.\d*)?(?:[eE][+-]?\d{1,2})?)(?=<)"
)
_TYPE_ATTRIBUTE_REGEX = re.compile(rb"""\st=["'](\w+)["']""")
_MAX_DURATION_DAYS = 366  # a larger value in a time-of-day format is a timestamp whose date is not displayed
_MILLISECONDS_PER_DAY = 86_400_000


def find_time_formats(styles_xml: bytes | None) -> dict[int, str]:
    """Return, by cell style index, the number formats that display a time without a date."""
    if styles_xml is None:
        return {}
    styles = ElementTree.fromstring(styles_xml)
    format_codes = _BUILT_IN_TIME_FORMATS | {
        entry.attrib["numFmtId"]: entry.get("formatCode", "") for entry in styles.iterfind("{*}numFmts/*")
    }
    time_formats = {}
    for style_index, style in enumerate(styles.iterfind("{*}cellXfs/*")):
        code = _LITERAL_REGEX.sub("", format_codes.get(style.get("numFmtId", ""), "").lower())
        if re.search(r"[hs]|\[m", code) and not re.search("[dy]", code):
            time_formats[style_index] = code
    return time_formats


def convert_times_to_text(sheet_xml: bytes, time_formats: Mapping[int, str]) -> bytes:
    """Replace each number that has one of `time_formats` with a string such as 09:30 or 36:00:00."""
    if not time_formats:
        return sheet_xml

    def convert_cell(cell_match: re.Match[bytes]) -> bytes:
        days, code = float(cell_match["days"]), time_formats[int(cell_match["style"])]
        type_match = _TYPE_ATTRIBUTE_REGEX.search(cell_match["tag"])
        if (type_match and type_match[1] != b"n") or (days > _MAX_DURATION_DAYS and "[" not in code):
            return cell_match[0]
        tag = _TYPE_ATTRIBUTE_REGEX.sub(b"", cell_match["tag"])
        text = _format_duration(days, show_seconds="s" in code)
        return tag + b' t="str">' + cell_match["prefix"] + text.encode()

    pattern = _NUMERIC_CELL_PATTERN.replace("STYLES", "|".join(map(str, time_formats)))
    return re.sub(pattern.encode(), convert_cell, sheet_xml)


def _format_duration(days: float, *, show_seconds: bool) -> str:
    """Format `days` as elapsed hours and minutes. Nonzero seconds and milliseconds are always included."""
    seconds, milliseconds = divmod(round(abs(days) * _MILLISECONDS_PER_DAY), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    text = f"{'-' if days < 0 else ''}{hours:02}:{minutes:02}"
    if show_seconds or seconds or milliseconds:
        text += f":{seconds:02}"
    return f"{text}.{milliseconds:03}" if milliseconds else text
