"""Reads numbers as spreadsheets and people write them."""

import re
import unicodedata

MIN_COUNT, MAX_COUNT = 1e3, 1e40  # of parameters, tokens or FLOPs. A smaller one is in millions or billions.
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_NUMBER = re.compile(r"\+?([\d.,' ]*\d[.,]?)(e[+-]?\d+)? ?([kmbgt]?)", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' ])(\d{2,3}\1)*\d{3}", re.ASCII)


def parse_number(text: str, decimal_mark: str = ".") -> float | None:
    """Reads `1,200,000`, `1 200 000`, `1.2E+06` or `1.2M`. Returns None for anything else, or for a negative number."""
    match = _NUMBER.fullmatch(unicodedata.normalize("NFKC", text).replace("\u2019", "'").strip().lower())
    if not match:
        return None
    digits, exponent, suffix = match.groups("")
    whole, _, fraction = (digits.replace(",", ".").partition(".")) if exponent else digits.partition(decimal_mark)
    if grouped := _GROUPED.fullmatch(whole):
        whole = whole.replace(grouped[1], "")
    if not (whole + fraction).isdigit():
        return None
    return float(f"{whole}.{fraction}{exponent}") * _SUFFIXES[suffix]
