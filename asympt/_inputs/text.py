"""Text that could be meant in two ways: one label in two spellings, and numbers that were read as text."""

import re
import unicodedata
from collections.abc import Hashable, Mapping

import numpy as np

# Spaces between digits still count, because "1 12" and "11 2" are different pairs of ids.
_SPACES = re.compile(r"(?<![\d\s])\s+|\s+(?![\d\s])")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")
# Digits with any separators, and the signs, brackets, quotes and currencies that spreadsheets put around them.
_NUMBER = re.compile(r"""[-+\u2212\u2013(='"$€£¥]*[.,]?\d[\d.,'\u2019_ ]*(e[-+]?\d+)?[-)"%$€£¥]*""")
# A whole number, with the zeros that come and go as it passes through a float or a spreadsheet.
_WHOLE_NUMBER = re.compile(r"(-?)0*(\d+)(?:\.0*)?")
_MISSING_CODE = re.compile(r"\W*|\.[a-z]|#.*|n[./]?[ad]\.?|<na>|nan|null|none|missing|unknown|\\n|[-+]?inf")

# Text is taken for numbers if this share of its cells are numbers, not counting codes for a missing value,
_SHARE_OF_CELLS = 0.9
# or if most of its labels are, and more of them than a scale such as "1", "2", "3+" has.
_MANY_NUMBERS = 10


def _plain(label: Hashable) -> str:
    """The label without differences of case, spaces and Unicode form."""
    text = str(label)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).casefold())
    return text.lower() if text.isalnum() else _SPACES.sub("", " ".join(text.lower().split()))


def label_counts(cells: np.ndarray) -> dict[Hashable, int]:
    """How often each label occurs, the commonest first. It is empty if none is text."""
    if cells.dtype.kind not in "OUST":
        return {}
    import pandas as pd

    codes, labels = pd.factorize(cells.ravel().astype(object))
    if not any(isinstance(label, str | bytes) for label in labels):
        return {}
    counts = np.bincount(codes[codes >= 0])
    order = np.argsort(-counts, kind="stable")
    return dict(zip(labels[order].tolist(), counts[order].tolist(), strict=True))


def respelt(counts: Mapping[Hashable, int]) -> tuple[Hashable, Hashable] | None:
    """A label and a commoner one that differ only in case, spaces, Unicode form or idle zeros.

    A blank one is paired with None.
    """
    seen: dict[str, Hashable] = {"": None}
    for label in counts:
        plain = _plain(label)
        if number := _WHOLE_NUMBER.fullmatch(plain):
            plain = number[1] + number[2]
        if (first := seen.setdefault(plain, label)) is not label:
            return label, first
    return None


def spoilt_numbers(counts: Mapping[Hashable, int]) -> list[Hashable] | None:
    """If the labels look like numbers, those of them that cannot be read as such. That may be none."""
    plain = {label: _plain(label) for label in counts}
    numbers = [label for label in counts if _NUMBER.fullmatch(plain[label])]
    present = [label for label in counts if not _MISSING_CODE.fullmatch(plain[label])]
    most_cells = sum(counts[label] for label in numbers) >= _SHARE_OF_CELLS * sum(counts[label] for label in present)
    most_labels = len(numbers) >= max(_MANY_NUMBERS, len(present) / 2)
    if not numbers or not (most_cells or most_labels):
        return None
    return [label for label in counts if not is_number(label) or not np.isfinite(float(str(label)))]


def is_number(cell: object) -> bool:
    try:
        float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True
