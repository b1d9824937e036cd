from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from faceage.errors import FaceageError
from faceage.flows.params import dump_yaml, parse_overrides, parse_yaml, resolve_settings
from faceage.settings import FastGanSettings, PaperAcganSettings, PaperCycleganSettings, Settings
from faceage.settings.parsing import list_setting_names, parse_settings

SHIPPED = Path(__file__).parents[2] / "params.yaml"
ALIAS_LEVELS = "".join(
    f"{name}: &{name} [{f'*{previous}, ' * 9}]\n" for previous, name in pairwise("bcdefghijklmnop")
)
KEYS = [name for name in list_setting_names() if "." in name]


def test_shipped_file_lists_every_setting_at_its_default():
    assert resolve_settings(SHIPPED, "mine") == Settings()
    sections = parse_yaml(SHIPPED.read_text(), "")
    listed = {f"{name}.{key}" for name in sections.keys() - {"datasets"} for key in sections[name]}
    assert listed <= set(KEYS)
    assert {key.replace("cyclegan.", "acgan.") for key in set(KEYS) - listed} <= listed


def test_papers_datasets_train_the_fast_recipe_and_settings_override_a_recipe():
    for dataset in ("cacd", "morph"):
        assert resolve_settings(SHIPPED, dataset).acgan == FastGanSettings()
    paper = resolve_settings(SHIPPED, "morph", {"acgan.recipe": "paper", "acgan.batch_size": 16}).acgan
    assert paper == PaperAcganSettings(batch_size=16)


def test_overrides_take_precedence_over_dataset_and_shared_settings(tmp_path):
    (params := tmp_path / "params.yaml").write_text(
        "acgan: {steps: 5, blocks: 2, learning_rate: 3e-4}\ndatasets: {mine: {acgan: {steps: 6, blocks: 3}}}"
    )
    acgan = resolve_settings(params, "mine", parse_overrides(["acgan.steps=7"])).acgan
    assert (acgan.steps, acgan.blocks, acgan.learning_rate, acgan.batch_size) == (7, 3, 0.0003, 4)
    assert resolve_settings(params, "other").acgan.steps == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("acgan: {stpes: 5}", r"acgan\.stpes is not a setting\. Did you mean acgan\.steps"),
        ("acgan: {stpes: null}", r"acgan\.stpes is not a setting"),
        ("acgan: {recipe: quick}", r"acgan\.recipe: .*'paper'"),
        ("acgan: {shortcut: false}", "shortcut has no effect in the recipe fast"),
        ("a: &a [1, 1]\nb: &b [*a, *a]\n" + ALIAS_LEVELS, "more than 100,000 values"),
        ("acgan: &loop {steps: *loop}", "more than 100,000 values"),
        ("acgn: {steps: 5}", "acgn is not a setting"),
        ("acgan: {steps: 0}", "steps must be auto or at least 1, not 0"),
        ("acgan: {steps: true}", r"acgan\.steps: .*integer"),
        ("acgan: {learning_rate: .nan}", r"acgan\.learning_rate"),
        ("acgan:\n  learning_rate: 0,001", r"acgan\.learning_rate: .*'0,001'"),
        ("align: {size: 50}", r"align\.size: .*multiple of 4"),
        ("align: {margin: 3}", "align: margin must be"),
        ("bucket: {acgan: [[14, 30], [30, 40]]}", "bucket: acgan needs .* not overlapping"),
        ("datasets: {other: {align: {sise: 64}}}", r"datasets\.other\.align\.sise is not a setting"),
        ("datasets: [cacd]", "datasets should hold"),
        ("acgan: {steps: 1}\nacgan: {steps: 2}", "(?s)not valid YAML.*duplicate key"),
        ("acgan:\n\tsteps: 1", "not valid YAML"),
    ],
)
def test_invalid_setting_is_named_in_the_error(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(FaceageError, match=message):
        resolve_settings(tmp_path / "params.yaml", "cacd")


@given(st.sampled_from([*KEYS, "acgan", "acgan.steps.x", ""]), st.text("019.e-[], :{}atruenl", max_size=8))
@example("identity.weights", ":0")
def test_any_override_is_refused_or_survives_a_yaml_round_trip(key, value):
    settings = Settings()
    with suppress(FaceageError):
        settings = resolve_settings(SHIPPED, "demo", parse_overrides([f"{key}={value}"]))
    assert parse_settings(parse_yaml(dump_yaml(asdict(settings)), ""), "") == settings


def test_format_1_spellings_keep_their_meaning():
    paper = {"recipe": "paper", "steps": 0, "blocks": 0, "tone_weight": 0, "mask": None}
    settings = parse_settings({"cyclegan": paper, "acgan": {"discriminator_every": 1, "shortcut": True}})
    assert (settings.cyclegan, settings.acgan) == (PaperCycleganSettings(), FastGanSettings())
    assert parse_settings({"cyclegan": {"steps": 0, "epochs": 3}}).cyclegan.count_steps(100) == 75
