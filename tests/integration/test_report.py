"""The HTML reports, rendered in Chromium."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import draw_discs, save_image, write_video

import raypipe
from raypipe.data.labels.schema import LabelClass
from raypipe.metrics.shapes import measure_instances
from raypipe.report.writer import write_results
from raypipe.results.output_directory import OutputDirectory
from raypipe.results.records import ImageRecord
from raypipe.visualization.overlay import render_overlay


def test_training_report_shows_curves_baseline_comparison_and_switchable_overlays(trained_run, open_report):
    page = open_report(trained_run)
    metrics = json.loads((trained_run / "metrics.json").read_text())
    baseline_miou = metrics["stages"][0]["scores"]["miou"]
    final_miou = metrics["held_out"]["miou"]
    cells = page.locator("#scores tr", has_text="mIoU").locator("td").all_inner_texts()
    assert cells == ["mIoU", f"{baseline_miou:.3f}", f"{final_miou:.3f}", f"{final_miou - baseline_miou:+.3f}"]
    assert page.get_by_role("img", name="Training loss").locator("polyline").first.bounding_box()["width"] > 200

    screenshots = set()
    for option_label, visible_layer in (("Ground truth", "truth"), ("Image only", None), ("Prediction", "mask")):
        page.get_by_label(option_label, exact=True).check()
        for layer in ("mask", "truth"):
            assert page.locator(f".{layer}").first.is_visible() == (layer == visible_layer)
        screenshots.add(page.locator(".overlay").first.screenshot())
    assert len(screenshots) == 3


def test_video_report_shows_time_series(trained_run, grain_test_dataset, tmp_path, open_report):
    frames = [np.asarray(Image.open(path)) for path in (grain_test_dataset / "images").iterdir()] * 2
    summary = raypipe.predict(
        trained_run, write_video(tmp_path / "cell.avi", frames), tmp_path / "out", pixel_size="2um"
    )
    page = open_report(tmp_path / "out")
    assert page.get_by_role("img", name="cell.avi: objects per frame").locator("circle").count() == 8
    assert page.get_by_role("img", name="cumulative size distribution").locator("polyline").count() == 2
    assert float(page.locator("#sizes td").nth(5).inner_text()) == pytest.approx(summary["sizes"][0]["d50"], rel=0.005)
    assert page.locator(".overlay").count() == 6


def test_file_and_class_names_are_html_escaped(tmp_path, open_report):
    name = '"><i onmouseover=alert(1)>{{7*7}}'
    save_image(tmp_path / f"masks/{name}.png", draw_discs((40, 40), (20, 20, 9)).astype(np.uint8))
    (tmp_path / f"masks/{name}.tif").write_bytes(b"")
    (tmp_path / "dataset.json").write_text(json.dumps({"classes": ["matrix", name]}))
    raypipe.measure(tmp_path, tmp_path / "out")
    page = open_report(tmp_path / "out")
    assert page.locator("i, [onmouseover]").count() == 0
    for selector in ("#sizes", ".examples figcaption", "li"):
        assert name in page.locator(selector).inner_text()


def test_report_size_is_bounded_for_ten_thousand_frames(tmp_path, open_report):
    instance_ids = draw_discs((64, 64), (20, 20, 9), (45, 45, 12))
    class_indices = (instance_ids > 0).astype(np.uint8)
    classes = tuple(LabelClass(id=class_id, name=str(class_id), value=class_id) for class_id in range(2))
    base_record = ImageRecord("", "", 64, 64, [3000, 1096], measure_instances(instance_ids, class_indices))
    records = (
        replace(base_record, name=str(index), source=f"/a.mp4::{index}", seconds=index / 25, pixel_size=1 + index)
        for index in range(10_000)
    )
    skip_reasons = [f"{index} is damaged" for index in range(5000)]
    example_overlay = render_overlay(None, classes, mask=(class_indices, instance_ids))
    write_results(OutputDirectory(str(tmp_path)), records, classes, skip_reasons, lambda _: example_overlay)
    assert (tmp_path / "report.html").stat().st_size < 150_000
    assert open_report(tmp_path).locator("h1").inner_text() == "20,000 objects in 10,000 images"
