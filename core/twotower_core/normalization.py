"""The one spelling of an id, a category or a text, whichever way it came in.

Tables, requests and batches all go through these functions. `data.columns` applies them to whole
columns. This module imports nothing heavy.
"""

import math
import re
import unicodedata

PADDING = " \t\r\n\0\xa0\ufeff"
EXACT_FLOATS = 2**53  # From here on, a float may have lost an id's last digits.

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(?:\.0+|,00?)")


def normalize_text(value: str | float) -> str | None:
    """The value as text without padding, in Unicode's composed form; None if it is empty."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        if math.isnan(value):
            return None
        value = int(value) if value.is_integer() else float(value)
    return unicodedata.normalize("NFC", str(value).strip(PADDING).replace("\xa0", " ")) or None


def normalize_label(value: str | float) -> str | None:
    """An id, a category or a tag: its text, less the `.0` that floats add to whole numbers."""
    text = normalize_text(value)
    whole = _WHOLE_NUMBER.fullmatch(text) if text else None
    return whole[1] if whole else text
