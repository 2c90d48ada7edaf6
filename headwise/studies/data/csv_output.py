"""Writing CSV that a spreadsheet opens as it was meant."""

import csv
from typing import Any

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_csv(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip(" \n").startswith(_FORMULA_STARTS)
        return f"'{cell}" if risky else cell

    texts = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{name: column.map(inert) for name, column in texts.items()})
    # Quoted, because a spreadsheet that splits at semicolons would find new cells in bare text.
    worded = any(texts[name].astype(str).str.contains("[;\t\r]").any() for name in texts)
    quoting = csv.QUOTE_ALL if worded else csv.QUOTE_MINIMAL
    text = table.to_csv(index=False, float_format="%.6g", quoting=quoting, lineterminator="\n")
    # Without the mark, Excel misreads anything but ASCII.
    return bytes(text.encode("ascii" if text.isascii() else "utf-8-sig"))
