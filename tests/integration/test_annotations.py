"""Training and evaluation with annotation files."""

from support import TINY_SETTINGS
from support.annotation_files import (
    FILES_BY_EXPORT,
    make_vertices,
    write_annotated_dataset,
)

import raypipe


def test_evaluation_matches_classes_by_name_across_annotation_formats(tmp_path):
    training_directory = write_annotated_dataset(tmp_path / "a", FILES_BY_EXPORT["COCO RLE"])
    raypipe.train(training_directory, tmp_path / "run", steps=3, local=True, set=TINY_SETTINGS)
    pore_document = {"shapes": [{"label": "pore", "points": make_vertices(0, 0, 9, 9)}]}
    evaluation_directory = write_annotated_dataset(tmp_path / "b", {"images/a b.json": pore_document})
    metrics = raypipe.evaluate(tmp_path / "run", evaluation_directory)
    assert [class_metrics["id"] for class_metrics in metrics["classes"]] == [0, 2]
    assert metrics["absent"] == ["ore"]
