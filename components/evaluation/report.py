"""Writing an evaluation's self-contained HTML report, its sample grids and its tables."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..age_groups import AgeRange, format_age_group
from ..data.crop_dataset import CropDataset
from ..generation.sample_grid import render_image_table, save_sample_grid, select_public_rows
from ..generation.trained_generator import TrainedGenerator
from ..settings import Settings
from ..storage.files import read_json
from ..templates import render_template
from .evaluators import Evaluators
from .metrics import get_headline_rate
from .promotion import check_aging, describe_age_shift
from .report_tables import COLUMN_FORMATS, build_report_tables, build_results_table, format_transition
from .results import EvaluationResults
from .scoring import INPUT, MODEL, EvaluationScores
from .tables import write_csv_table, write_table

GRID_ROW_COUNT = 6
WORST_CASE_COUNT = 8
HISTOGRAM_BIN_EDGES = np.arange(0, 104, 4)


def write_report(
    settings: Settings,
    title: str,
    evaluators: Evaluators,
    results: EvaluationResults,
    generator: TrainedGenerator,
    *,
    generator_directory: Path,
    estimator_metrics: dict,
    failed_checks: list[str] | None,
    output_directory: Path,
) -> None:
    """Write the report `title` on the `results` of `generator` to `output_directory`.

    `generator_directory` is the `train` stage's output, and `estimator_metrics` are the age estimator's
    errors. `failed_checks` are the champion criteria that it fails, or None if they were not checked.
    """
    groups = generator.spec.groups
    grid_directory = output_directory / "grids"
    grid_directory.mkdir(parents=True, exist_ok=True)
    for name, group in (("older", 0), ("younger", len(groups) - 1)):
        rows = select_public_rows(results.faces, group, GRID_ROW_COUNT)
        save_sample_grid(generator, results.faces, rows, grid_directory / f"{name}.png")
    write_report_files(
        "evaluation/report.html",
        results,
        evaluators,
        output_directory,
        title=title,
        conclusion=_describe_aging(results, settings),
        step=read_json(generator_directory / "metrics.json")["kept_step"],
        estimator_metrics=estimator_metrics,
        failed_checks=failed_checks,
        histograms=_compute_age_histograms(results.scores, groups),
        grids={
            path.stem: encode_data_url(path.read_bytes()) for path in sorted(grid_directory.glob("*.png"))
        },
        worst_cases=_render_worst_cases(generator, results.faces, results.scores),
    )


def write_report_files(
    template: str,
    results: EvaluationResults,
    evaluators: Evaluators,
    output_directory: Path,
    extra_tables: Mapping[str, pd.DataFrame] | None = None,
    **template_values: object,
) -> None:
    """Write `results.csv`, `tables/` and `report.html`, from `template`, to `output_directory`."""
    tables = build_report_tables(results) | dict(extra_tables or {})
    (output_directory / "tables").mkdir(exist_ok=True)
    for name, table in tables.items():
        write_table(table, output_directory / "tables" / name)
    write_csv_table(build_results_table(results), output_directory / "results.csv")
    page = render_template(
        template,
        evaluators=evaluators,
        headline_rate=get_headline_rate(results.scores),
        tables=tables,
        column_formats=COLUMN_FORMATS,
        baseline=INPUT,
        **template_values,
    )
    (output_directory / "report.html").write_text(page, "utf-8")


def encode_data_url(png: bytes) -> str:
    """Return the `data:` URL that embeds `png` in a page."""
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _describe_aging(results: EvaluationResults, settings: Settings) -> str:
    """Return the sentence that opens the report."""
    if failed_checks := check_aging(results, settings):
        return f"This model is not shown to age faces: {failed_checks[0]}."
    return f"This model ages faces: {describe_age_shift(results.get_overall_metrics(MODEL))}."


def _compute_age_histograms(
    scores: EvaluationScores, groups: Sequence[AgeRange]
) -> dict[str, dict[str, np.ndarray]]:
    """Return each transition's histograms of estimated age, scaled so that the tallest bar is 1."""
    if scores.outputs.empty:
        return {}
    histograms = {}
    for (source, target), outputs in scores.outputs.query("start != target").groupby(["start", "target"]):
        series = {
            "real": scores.real["age"][scores.real["group"] == target].dropna(),
            "input": outputs["age"][outputs["system"] == INPUT],
            "model": outputs["age"][outputs["system"] == MODEL],
        }
        fractions = np.array(
            [np.histogram(ages, HISTOGRAM_BIN_EDGES)[0] / max(1, len(ages)) for ages in series.values()]
        )
        heights = fractions / max(1e-9, fractions.max())
        histograms[format_transition(groups[source], groups[target])] = dict(
            zip(series, heights, strict=True)
        )
    return histograms


def _render_worst_cases(
    generator: TrainedGenerator, faces: CropDataset, scores: EvaluationScores
) -> dict[str, str]:
    """Return the data URL of a PNG of the worst inputs and outputs for each kind of failure."""
    if scores.outputs.empty:
        return {}
    outputs = scores.outputs[scores.outputs["system"] == MODEL].query("start != target and not private")
    errors = (outputs["age"] - outputs["target"].map(scores.real.groupby("group")["age"].mean())).abs()
    cases_by_heading = {"Largest age error": outputs.loc[errors.dropna().nlargest(WORST_CASE_COUNT).index]}
    if "similarity" in outputs:
        cases_by_heading["Lowest similarity to the input"] = outputs.nsmallest(WORST_CASE_COUNT, "similarity")
    cases_by_heading["No face detected"] = outputs[~outputs["detected"]][:WORST_CASE_COUNT]
    data_urls = {}
    for heading, cases in cases_by_heading.items():
        columns = []
        for case in cases.itertuples():
            source = faces.load_images([case.row])
            output = generator.age_crops(source, generator.get_typical_age(case.target))[0]
            target_name = format_age_group(generator.spec.groups[case.target])
            estimate = f"{case.age:.0f}" if case.detected else "none"
            columns.append((f"{target_name}: got {estimate}", np.concatenate([source, output])))
        if columns:
            data_urls[heading] = encode_data_url(render_image_table(columns))
    return data_urls
