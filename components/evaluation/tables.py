"""Writing a table as CSV and as LaTeX. This module imports no torch."""

import math
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from ..storage.files import write_csv

INTERVAL_SUFFIXES = ("_low", "_high")
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be read as arguments of the previous row's line break.
    | {character: f"{{{character}}}" for character in "[*"}
    | dict.fromkeys(map(chr, (*range(32), 127)), " ")
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def write_table(table: pd.DataFrame, path_stem: Path) -> None:
    """Write `table`, without its index, to `<path_stem>.csv` and as a booktabs tabular to `<path_stem>.tex`.

    In the tabular, the columns `<name>_low` and `<name>_high` become an interval in the column `<name>`.
    """
    path_stem.parent.mkdir(parents=True, exist_ok=True)
    write_csv_table(table, path_stem.with_name(f"{path_stem.name}.csv"))
    path_stem.with_name(f"{path_stem.name}.tex").write_text(_format_tabular(table), "utf-8")


def write_csv_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table`, without its index, to the CSV file `path`. Missing values become empty cells."""
    rows = table.astype(object).where(table.notna(), "").itertuples(index=False)
    with path.open("w", encoding="utf-8", newline="") as stream:
        write_csv(stream, list(table), rows)


def _format_tabular(table: pd.DataFrame) -> str:
    bound_names = {f"{name}{suffix}" for name in table for suffix in INTERVAL_SUFFIXES}
    names = [name for name in table if name not in bound_names]
    alignments = "".join("r" if pd.api.types.is_numeric_dtype(table[name]) else "l" for name in names)
    columns = [_format_column(table, name) for name in names]
    lines = [
        f"\\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        _join_cells(map(_escape_latex, names)),
        r"\midrule",
        *map(_join_cells, zip(*columns, strict=True)),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _format_column(table: pd.DataFrame, name: str) -> list[str]:
    """Return the LaTeX cells of the column `name`. Its largest float gets three significant digits."""
    values = table[name]
    if not pd.api.types.is_float_dtype(values):
        return ["--" if pd.isna(value) else _escape_latex(value) for value in values]
    magnitude = values.abs().max()
    decimals = max(0, 2 - math.floor(math.log10(magnitude))) if 0 < magnitude < math.inf else 0
    bounds = table.reindex(columns=[f"{name}{suffix}" for suffix in INTERVAL_SUFFIXES]).to_numpy(float)
    cells = []
    for value, (low, high) in zip(values, bounds, strict=True):
        interval = "" if math.isnan(low) else f"\\ [{low:.{decimals}f}, {high:.{decimals}f}]"
        cells.append("--" if pd.isna(value) else f"${value:.{decimals}f}{interval}$")
    return cells


def _escape_latex(value: object) -> str:
    return str(value).translate(LATEX_ESCAPES)


def _join_cells(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"
