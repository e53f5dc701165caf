"""The `suggest` command with a trained model."""

import json
import shutil

import pytest
from PIL import Image
from support import TINY_SETTINGS, make_texture, write_video

import raypipe
from raypipe import InputError
from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.labels.masks import read_mask
from raypipe.results.prelabels import PRELABEL_EXPORTERS


def read_label_maps(directory):
    """Return the class indices and the instance ids of each labelled image, by name."""
    dataset = scan_and_validate_dataset(DatasetUris.from_paths(directory), DataConfig())
    masks = {sample.pair.name: read_mask(sample.mask_source) for sample in dataset.labeled}
    return {
        name: (dataset.schema.to_class_indices(mask), dataset.schema.to_instance_ids(mask))
        for name, mask in masks.items()
    }


@pytest.mark.parametrize("format_name", PRELABEL_EXPORTERS)
def test_suggestions_are_unlabeled_and_their_prelabels_extend_the_dataset(
    trained_run, grain_dataset, tmp_path, format_name
):
    suggestions = raypipe.suggest(trained_run, grain_dataset, 3, out=tmp_path / "new", format=format_name)
    names = {suggestion["image"] for suggestion in suggestions}
    assert len(names) == 3
    assert all(int(name) >= 8 for name in names)
    assert read_label_maps(tmp_path / "new").keys() == names

    data_directory = shutil.copytree(grain_dataset, tmp_path / "data")
    for path in (tmp_path / "new").rglob("*.*"):
        shutil.copy(path, data_directory / ("masks" if path.suffix == ".xml" else "images"))
    label_maps = read_label_maps(data_directory)
    model = raypipe.load(trained_run)
    assert len(label_maps) == 11
    for name in names:
        predicted_ids = model.objects(Image.open(grain_dataset / f"images/{name}.png"))
        class_indices, _ = label_maps[name]
        assert ((predicted_ids > 0) == class_indices).mean() > 0.98
    metrics = raypipe.train(data_directory, tmp_path / "run", steps=2, local=True, set=TINY_SETTINGS)
    assert metrics["images"]["unlabeled"] == 3


def test_training_images_are_excluded_even_without_their_masks(trained_run, grain_dataset, tmp_path):
    suggestions = raypipe.suggest(trained_run, shutil.copytree(grain_dataset / "images", tmp_path / "images"), 10)
    assert sorted(int(suggestion["image"]) for suggestion in suggestions) == list(range(8, 14))


def test_frames_are_saved_as_images_and_existing_output_is_never_overwritten(trained_run, tmp_path):
    video_path = write_video(tmp_path / "cell.avi", [make_texture(seed) for seed in range(5)])
    (suggestion,) = raypipe.suggest(trained_run, video_path, 1, out=tmp_path / "new")
    document = json.loads((tmp_path / f"new/images/{suggestion['image']}.json").read_text())
    assert Image.open(tmp_path / "new/images" / document["imagePath"]).size == (64, 48)
    with pytest.raises(InputError, match="new or empty directory"):
        raypipe.suggest(trained_run, video_path, 1, out=tmp_path / "new")
