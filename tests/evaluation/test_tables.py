import csv
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from faceage.evaluation.tables import write_table

SPECIAL_TEXT = "[a]_b & 5% #1 $x$ {y} ~^ <z> | \\undefined\n\nété"
TABLE = pd.DataFrame(
    {
        "system": ["=1+1", SPECIAL_TEXT, "*"],
        "faces": [20, 1000, 3],
        "age_error": [4.04, -12.26, np.nan],
        "age_error_low": [3.51, np.nan, np.nan],
        "age_error_high": [4.62, np.nan, np.nan],
        "kid": [0.01234, 0.002, 0.0],
    }
)


def test_csv_keeps_full_precision_and_disables_formulas(tmp_path):
    write_table(TABLE, tmp_path / "tables" / "lr=0.001")
    with (tmp_path / "tables" / "lr=0.001.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.reader(stream))
    assert rows[0] == list(TABLE)
    assert rows[1] == ["'=1+1", "20", "4.04", "3.51", "4.62", "0.01234"]
    assert rows[2] == [SPECIAL_TEXT, "1000", "-12.26", "", "", "0.002"]


def test_latex_merges_intervals_and_escapes_text(tmp_path):
    write_table(TABLE, tmp_path / "table")
    lines = (tmp_path / "table.tex").read_text("utf-8").splitlines()
    assert lines[:3] == [r"\begin{tabular}{lrrr}", r"\toprule", r"system & faces & age\_error & kid \\"]
    assert lines[4] == r"=1+1 & 20 & $4.0\ [3.5, 4.6]$ & $0.0123$ \\"
    assert lines[5].startswith(r"{[}a]\_b \& 5\% \#1 \$x\$ \{y\}")
    assert lines[6] == r"{*} & 3 & -- & $0.0000$ \\"


def test_table_writer_imports_no_torch():
    script = "import sys, faceage.evaluation.tables; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.latex
def test_latex_table_compiles(tmp_path):
    write_table(TABLE, tmp_path / "table")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout
