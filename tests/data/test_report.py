import html

from faceage.data.report import write_data_report
from faceage.settings import BucketSettings
from tests.helpers import draw_jpeg, run_data_stages, write_files


def render_report(root, output_directory):
    write_data_report(
        BucketSettings(),
        "set",
        align_directory=root / "align",
        clean_directory=root / "clean",
        split_directory=root / "split",
        output_directory=output_directory,
    )
    return (output_directory / "report.html").read_text()


def test_report_has_counts_and_contact_sheets(demo_dataset, tmp_path):
    text = render_report(demo_dataset, tmp_path)
    assert "161 of 168 photos kept" in text
    sections = {section.partition("<")[0]: section.count("<img") for section in text.split("<h3>")[1:]}
    assert sections == {
        "train": 12,
        "validation": 8,
        "test": 12,
        **dict.fromkeys(("acgan 14-30", "acgan 31-40", "acgan 41-50", "acgan 51+"), 12),
        **dict.fromkeys(("cyclegan 4-10", "cyclegan 60+"), 12),
        "no label": 0,
        "impossible age": 1,
        "unreadable": 0,
        "no face": 1,
        "duplicates disagree on age": 2,
        "exact duplicate": 1,
    }


def test_report_escapes_names_and_omits_private_photos(tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    files = {f"happy_F-AA-0{child}.jpg": draw_jpeg(child, 6) for child in range(4)}
    run_data_stages(write_files(tmp_path / "raw", files | {f"{markup}.jpg": None}), tmp_path)
    text = render_report(tmp_path, tmp_path)
    assert html.escape(markup) in text
    assert "<img" not in text
