"""The `weak-label` command, and training on its output."""

import json
import shutil
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import TINY_SETTINGS, read_table, run_command, save_image, write_video
from support.froth import (
    IMAGE_SHAPE,
    compute_bounding_boxes,
    compute_box_recall,
    generate_bubbles,
    render_froth,
    write_coco,
)

import raypipe
from raypipe import InputError
from raypipe.data.datasets.listing import list_images
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.labels.metadata import read_dataset_json
from raypipe.data.loading.crops import CropExtractor
from raypipe.models import ARCHITECTURES
from raypipe.weak.boxes import read_boxes
from raypipe.weak.labeler import WeakLabelWorker

WATERSHED_SETTINGS = {"weak.sam": "none"}
CIRCLES_PER_FRAME = [generate_bubbles(seed) for seed in range(8)]
VALID_BOXES = [[10, 10, 40, 40]]


@pytest.fixture
def video_path(tmp_path):
    return write_video(tmp_path / "in/cell.avi", [render_froth(circles) for circles in CIRCLES_PER_FRAME])


@pytest.fixture(scope="module")
def weak_dataset(tmp_path_factory):
    """A directory of weak labels for three videos of three frames each."""
    directory = tmp_path_factory.mktemp("weak")
    for video_index, name in enumerate(("a", "b [1]", "c")):
        frames = [render_froth(generate_bubbles(10 * video_index + frame_index)) for frame_index in range(3)]
        write_video(directory / f"in/{name}.avi", frames)
    raypipe.weak_label(directory / "in", directory / "data", set=WATERSHED_SETTINGS)
    return directory / "data"


def read_instance_ids(output_directory, name):
    return tifffile.imread(output_directory / f"objects/{name}.tif")


def test_boxes_produce_a_dataset_with_tables_and_a_contact_sheet(video_path, tmp_path, stub_sam_settings):
    boxes_by_name = {
        f"frame_{index:06}.PNG": compute_bounding_boxes(circles[:2]) for index, circles in enumerate(CIRCLES_PER_FRAME)
    }
    boxes_path = write_coco(tmp_path / "boxes.json", boxes_by_name)
    output_directory = tmp_path / "data"
    settings = stub_sam_settings | {"weak.small_objects": False}
    summary = raypipe.weak_label(
        video_path, output_directory, boxes=boxes_path, every=3, pixel_size="2mm", set=settings
    )

    names = ["cell_000000", "cell_000003", "cell_000006"]
    assert (summary["labeled"], summary["objects"], summary["weak_labels"]) == (3, 6, True)
    image_rows = read_table(output_directory / "images.csv")
    assert [row["image"] for row in image_rows] == names
    assert [float(row["seconds"]) for row in image_rows] == [0, 0.3, 0.6]
    assert {row["unit"] for row in image_rows} == {"um"}
    metadata = json.loads((output_directory / "dataset.json").read_text())
    assert metadata["weak"] == names
    assert metadata["classes"] == ["background", "bubble"]
    assert list(metadata["groups"]) == ["cell"]

    instance_ids = read_instance_ids(output_directory, names[1])
    eroded_mask = np.asarray(Image.open(output_directory / f"masks/{names[1]}.png"))
    foreground_area = (instance_ids > 0).sum()
    assert compute_box_recall(CIRCLES_PER_FRAME[3][:2], instance_ids) == 1
    assert 0.5 * foreground_area < eroded_mask.sum() < 0.8 * foreground_area
    assert Image.open(output_directory / "contact-sheet.png").width > 1000
    assert "weak labels" in (output_directory / "report.html").read_text()

    check_result = raypipe.check(output_directory)
    assert (check_result["labeled"], check_result["weak"], check_result["label_kind"]) == (3, 3, "objects")
    assert [issue["kind"] for issue in check_result["problems"]] == ["one-group"]
    assert raypipe.measure(output_directory, tmp_path / "measured")["objects"] == 6


def test_all_annotation_formats_give_the_same_instances(tmp_path, stub_sam_settings):
    save_image(tmp_path / "in/x.png", render_froth(CIRCLES_PER_FRAME[0]))
    write_coco(tmp_path / "coco.json", {"x.png": [[16, 32, 48, 64]]})
    (tmp_path / "yolo").mkdir()
    (tmp_path / "yolo/x.txt").write_text(f"0 {32 / 160} {48 / 128} {32 / 160} {32 / 128}\r\n")
    (tmp_path / "yolo/classes.txt").write_text("bubble")
    voc_box = "<bndbox><xmin>16</xmin><ymin>32</ymin><xmax>48</xmax><ymax>64</ymax></bndbox>"
    (tmp_path / "x.xml").write_text(f"<annotation><object><name>b</name>{voc_box}</object></annotation>")
    labelme_shape = {"label": "b", "shape_type": "polygon", "points": [[16, 32], [48, 32], [48, 64], [16, 64]]}
    (tmp_path / "x.json").write_text(json.dumps({"shapes": [labelme_shape]}))
    expected = np.zeros(IMAGE_SHAPE, int)
    expected[27:69, 11:53] = 1  # the box plus its 15% margin
    settings = stub_sam_settings | {"weak.small_objects": False}
    for annotation_name in ("coco.json", "yolo", "x.xml", "x.json"):
        output_directory = tmp_path / f"out-{annotation_name}"
        raypipe.weak_label(tmp_path / "in", output_directory, boxes=tmp_path / annotation_name, set=settings)
        assert np.array_equal(read_instance_ids(output_directory, "x"), expected), annotation_name


def test_detector_is_trained_on_a_few_frames_and_can_be_reused(video_path, tmp_path, stub_sam_settings, capsys):
    boxes_by_name = {
        f"cell_{index:06}.png": compute_bounding_boxes(circles) if index < 5 else []
        for index, circles in enumerate(CIRCLES_PER_FRAME)
    }
    boxes_path = write_coco(tmp_path / "boxes.json", boxes_by_name)
    settings = stub_sam_settings | {"model.pretrained": False, "weak.detector_steps": 60, "weak.small_objects": False}
    raypipe.weak_label(video_path, tmp_path / "data", boxes=boxes_path, set=settings)
    assert "3 images listed without boxes are treated as unlabelled" in capsys.readouterr().err
    instance_ids = read_instance_ids(tmp_path / "data", "cell_000007")
    center_rows, center_columns = CIRCLES_PER_FRAME[7][:, :2].astype(int).T
    assert (instance_ids[center_rows, center_columns] > 0).mean() > 0.8
    assert instance_ids.max() < 1.5 * len(CIRCLES_PER_FRAME[7])

    (detector_path,) = (tmp_path / "data").glob("detector-*.safetensors")
    raypipe.weak_label(video_path, tmp_path / "reused", detector=detector_path, every=7, set=settings)
    assert np.array_equal(read_instance_ids(tmp_path / "reused", "cell_000007"), instance_ids)


def test_yolo_is_trained_and_run_with_only_json_on_stdout(video_path, tmp_path, stub_sam_settings):
    boxes_path = write_coco(tmp_path / "boxes.json", {"cell_000000.png": compute_bounding_boxes(CIRCLES_PER_FRAME[0])})
    settings = stub_sam_settings | {"model.pretrained": "false", "weak.detector_steps": 2}
    command = [sys.executable, "-m", "raypipe", "weak-label", video_path, "--out", "data", "--json"]
    command += ["--boxes", boxes_path, "--detector", "yolov8n", "--every", 7]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    result = run_command(*command, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["labeled"] == 2
    assert len(list((tmp_path / "data").glob("detector-*.pt"))) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"in", "boxes.json", "data"}


def test_duplicate_and_corrupt_frames_are_skipped_and_an_empty_frame_is_retained(tmp_path):
    images = [render_froth(circles) for circles in CIRCLES_PER_FRAME[:4]]
    empty_frame = np.full(IMAGE_SHAPE, 40, np.uint8)
    write_video(tmp_path / "in/cell.mp4", [images[0], images[0], images[0], images[1], empty_frame])
    save_image(tmp_path / "in/still_a.png", images[2])
    save_image(tmp_path / "in/still_b.png", images[3])
    save_image(tmp_path / "in/z copy.png", images[2])
    (tmp_path / "in/corrupt.png").write_bytes((tmp_path / "in/still_a.png").read_bytes()[:500])
    (tmp_path / "in/invalid.mp4").write_bytes(b"not a video")
    summary = raypipe.weak_label(tmp_path / "in", tmp_path / "data", set=WATERSHED_SETTINGS)
    object_counts = {row["image"]: int(row["count"]) for row in read_table(tmp_path / "data/images.csv")}
    assert list(object_counts) == ["cell_000000", "cell_000003", "cell_000004", "still_a", "still_b"]
    assert object_counts["cell_000004"] == 0
    assert object_counts["still_a"] > 0
    assert sum("is a duplicate" in reason for reason in summary["skipped"]) == 3
    assert sum("cannot be" in reason for reason in summary["skipped"]) == 2


def test_interrupted_command_resumes_and_never_overwrites_a_label(video_path, tmp_path, monkeypatch):
    output_directory = tmp_path / "data"
    original_label_frame = WeakLabelWorker._label_frame

    def label_frame_or_interrupt(worker, task):
        if task.name == "cell_000005":
            raise KeyboardInterrupt
        return original_label_frame(worker, task)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WeakLabelWorker, "_label_frame", label_frame_or_interrupt)
        raypipe.weak_label(video_path, output_directory, set=WATERSHED_SETTINGS)
    corrected_ids = np.eye(*IMAGE_SHAPE, dtype=np.uint16)
    tifffile.imwrite(output_directory / "objects/cell_000000.tif", corrected_ids)
    metadata = json.loads((output_directory / "dataset.json").read_text())
    (output_directory / "dataset.json").write_text(json.dumps(metadata | {"weak": metadata["weak"][1:]}))

    assert raypipe.weak_label(video_path, output_directory, set=WATERSHED_SETTINGS)["labeled"] == 4
    assert raypipe.weak_label(video_path, output_directory, set=WATERSHED_SETTINGS)["labeled"] == 0
    assert raypipe.check(output_directory)["weak"] == 7
    with pytest.raises(InputError, match="other boxes or settings"):
        raypipe.weak_label(video_path, output_directory, set=WATERSHED_SETTINGS | {"weak.narrowing": 0.3})
    colliding_video_path = write_video(tmp_path / "next day/cell.avi", [render_froth(CIRCLES_PER_FRAME[5])] * 2)
    with pytest.raises(InputError, match="for different images"):
        raypipe.weak_label(colliding_video_path, output_directory, set=WATERSHED_SETTINGS)
    assert np.array_equal(read_instance_ids(output_directory, "cell_000000"), corrected_ids)


def test_each_video_keeps_its_pixel_size_and_a_deleted_label_is_regenerated(video_path, tmp_path):
    output_directory = tmp_path / "data"
    other_video_path = write_video(tmp_path / "other/Zelle u\u0308.avi", [render_froth(CIRCLES_PER_FRAME[1])])
    for path, pixel_size in ((video_path, "1um"), (video_path, "2um"), (other_video_path, "5um")):
        raypipe.weak_label(path, output_directory, every=7, pixel_size=pixel_size, set=WATERSHED_SETTINGS)
    assert [float(row["pixel_size"]) for row in read_table(output_directory / "images.csv")] == [5, 2, 2]
    assert read_dataset_json(str(output_directory)).find_group("Zelle \u00fc_000000")
    (output_directory / "objects/cell_000007.tif").unlink()
    assert raypipe.weak_label(video_path, output_directory, every=7, set=WATERSHED_SETTINGS)["labeled"] == 1

    shutil.rmtree(output_directory / ".records")
    new_image_path = save_image(tmp_path / "more/new.png", render_froth(CIRCLES_PER_FRAME[2]))
    raypipe.weak_label(new_image_path, output_directory, set=WATERSHED_SETTINGS)
    with pytest.raises(InputError, match="could be lost"):
        raypipe.weak_label(video_path, output_directory, every=7, set=WATERSHED_SETTINGS)


def test_tracks_that_name_another_video_are_rejected(video_path, tmp_path, stub_sam_settings):
    track = '<track label="b"><box frame="0" xtl="5" ytl="5" xbr="40" ybr="40"/></track>'
    (tmp_path / "tracks.xml").write_text(f"<annotations><meta><source>tank.mp4</source></meta>{track}</annotations>")
    with pytest.raises(InputError, match="all for other images"):
        raypipe.weak_label(video_path, tmp_path / "data", boxes=tmp_path / "tracks.xml", set=stub_sam_settings)


def test_numbered_boxes_match_the_video_with_their_directorys_name(video_path, tmp_path):
    for name in ("cell/frame_000002", "tank/frame_000003"):
        (tmp_path / "boxes" / name).parent.mkdir(parents=True)
        (tmp_path / f"boxes/{name}.txt").write_text("0 0.5 0.5 0.2 0.2")
    write_video(tmp_path / "in/tank.avi", [render_froth(circles) for circles in CIRCLES_PER_FRAME[:4]])
    for images_path, boxes_directory in ((video_path, "boxes"), (tmp_path / "in", "boxes/cell")):
        frame_files = list(list_images(str(images_path)).values())
        box_set = read_boxes(str(tmp_path / boxes_directory), frame_files, "auto")
        assert list(box_set.by_image_uri) == [f"{video_path}::2"]


def test_weak_flag_applies_only_to_the_generated_label_directory(weak_dataset, tmp_path):
    assert raypipe.check(images=weak_dataset / "images", masks=weak_dataset / "objects")["weak"] == 9
    assert raypipe.check(weak_dataset, masks=shutil.copytree(weak_dataset / "objects", tmp_path / "truth"))["weak"] == 0
    shutil.copytree(weak_dataset, tmp_path / "data/val")
    save_image(tmp_path / "data/images/manual.png", render_froth(generate_bubbles(99)))
    save_image(tmp_path / "data/objects/manual.png", np.tri(*IMAGE_SHAPE, dtype=np.uint8))
    assert raypipe.check(tmp_path / "data")["weak"] == 9


def test_the_users_dataset_is_rejected_as_output_directory(video_path, tmp_path):
    save_image(tmp_path / "data/masks/manual.png", np.eye(8, dtype=np.uint8))
    with pytest.raises(InputError, match=r"did not write[\s\S]*manual\.png"):
        raypipe.weak_label(video_path, tmp_path / "data", set=WATERSHED_SETTINGS)


@pytest.mark.parametrize(
    ("annotation", "options", "expected_message"),
    [
        ("", {}, "no boxes in"),
        ("{", {}, "cannot be read"),
        ("[1]", {}, "none of the formats"),
        ({"cell_000000.png": []}, {}, "no boxes in"),
        ({"other_000001.png": VALID_BOXES, "frame_000099.png": VALID_BOXES}, {}, "all for other images or frames"),
        ({"cell_000000.png": [[170, 10, 200, 40]]}, {}, "outside their image"),
        ({"cell_000000.png": [[1700, 10, 2000, 40]]}, {}, "far outside"),
        ({"cell_000000.png": VALID_BOXES}, {"set": WATERSHED_SETTINGS}, "Boxes need SAM"),
        (None, {"detector": "fcos"}, "Add --boxes"),
        (None, {"detector": "missing.safetensors"}, "There is no detector"),
        (None, {"set": {"weak.sam": "nobody/nothing"}}, r"hf download nobody/nothing[\s\S]*weak.sam=none"),
        (None, {"set": {"weak.sam": "."}}, "does not contain SAM"),
    ],
)
def test_invalid_input_raises_and_writes_nothing(
    video_path, tmp_path, stub_sam_settings, annotation, options, expected_message
):
    boxes_path = None if annotation is None else tmp_path / "boxes.json"
    if isinstance(annotation, str):
        boxes_path.write_text(annotation)
    elif annotation is not None:
        write_coco(boxes_path, annotation)
    options = {"set": stub_sam_settings} | options
    with pytest.raises(InputError, match=expected_message):
        raypipe.weak_label(video_path, tmp_path / "data", boxes=boxes_path, **options)
    assert not (tmp_path / "data").exists()


def test_annotation_size_mismatch_and_undecodable_video_raise_input_error(video_path, tmp_path, stub_sam_settings):
    boxes_path = write_coco(tmp_path / "boxes.json", {"cell_000000.png": VALID_BOXES}, shape=(600, 800))
    with pytest.raises(InputError, match="drawn on 800x600"):
        raypipe.weak_label(video_path, tmp_path / "data", boxes=boxes_path, set=stub_sam_settings)
    (tmp_path / "corrupt.mp4").write_bytes(b"\0" * 999)
    with pytest.raises(InputError, match="not a video that can be decoded"):
        raypipe.weak_label(tmp_path / "corrupt.mp4", tmp_path / "data", set=WATERSHED_SETTINGS)


def test_training_validates_on_a_whole_video_and_flags_scores_against_weak_labels(weak_dataset, tmp_path, capsys):
    metrics = raypipe.train(weak_dataset, tmp_path, recipe="froth", steps=4, local=True, set=TINY_SETTINGS)
    validation_samples = Manifest.from_parquet((tmp_path / "manifest.parquet").read_bytes()).filter_by_split("held-out")
    video_names = {sample.name.rpartition("_")[0] for sample in validation_samples}
    assert len(validation_samples) == 3
    assert len(video_names) == 1
    assert metrics["held_out"]["against_weak_labels"]
    assert "(against weak labels)" in capsys.readouterr().err
    assert "against weak labels" in (tmp_path / "report.html").read_text()
    assert raypipe.load(tmp_path).metadata.preparation.clahe
    assert raypipe.evaluate(tmp_path, weak_dataset)["against_weak_labels"]


@pytest.mark.parametrize("architecture", ["hrnet", "deeplabv3", "swin-unetr"])
def test_froth_recipe_trains_the_papers_other_architectures(weak_dataset, tmp_path, architecture):
    settings = {
        "model.architecture": architecture,
        "model.pretrained": False,
        "train.crop": 64,
        "data.held_out": 0,
        "data.scale": 0.5,
    }
    if architecture == "deeplabv3":
        settings["model.encoder"] = "resnet18"
    raypipe.train(weak_dataset, tmp_path, recipe="froth", steps=1, local=True, set=settings)
    assert isinstance(raypipe.load(tmp_path).network, ARCHITECTURES[architecture])


def test_annotation_file_replaces_a_weak_label_and_is_oversampled(weak_dataset, tmp_path, monkeypatch):
    data_directory = shutil.copytree(weak_dataset, tmp_path / "data")
    shape = {"label": "object", "shape_type": "circle", "points": [[60, 60], [60, 80]]}
    (data_directory / "images/a_000001.json").write_text(json.dumps({"shapes": [shape]}))
    assert raypipe.check(data_directory)["weak"] == 8

    sampled_uris = []
    original_extract_crops = CropExtractor.extract_crops

    def record_and_extract_crops(extractor, target_classes_by_source, seed):
        for source, target_classes in target_classes_by_source.items():
            sampled_uris.extend([source.image] * len(target_classes))
        return original_extract_crops(extractor, target_classes_by_source, seed)

    monkeypatch.setattr(CropExtractor, original_extract_crops.__name__, record_and_extract_crops)
    settings = TINY_SETTINGS | {"augment.rare_classes": 0, "train.refit": False}
    raypipe.train(data_directory, tmp_path / "run", recipe="supervised", steps=2, local=True, set=settings)
    # One weakly labelled video is the validation split, which leaves five weak labels and the ground-truth label.
    assert np.mean([uri.endswith("a_000001.png") for uri in sampled_uris]) == pytest.approx(0.5, abs=0.05)
    assert raypipe.evaluate(tmp_path / "run", data_directory)["images"] == 3


def test_validation_uses_only_ground_truth_labels_if_there_are_enough(weak_dataset, tmp_path):
    data_directory = shutil.copytree(weak_dataset, tmp_path / "data")
    for index in range(6):
        save_image(data_directory / f"images/manual{index}.png", render_froth(generate_bubbles(100 + index)))
        save_image(data_directory / f"objects/manual{index}.png", np.tri(*IMAGE_SHAPE, dtype=np.uint8))
    metrics = raypipe.train(
        data_directory, tmp_path / "run", recipe="supervised", steps=2, local=True, set=TINY_SETTINGS
    )
    assert metrics["held_out"]["images"] == 1
    assert metrics["held_out"]["against_weak_labels"] is False
