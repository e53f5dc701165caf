"""Training and prediction with calibrated images, stacks and videos."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import TINY_SETTINGS, make_texture, save_image, write_video

import raypipe
from raypipe import InputError
from raypipe.data.datasets import pairing

GRAY_IMAGE = make_texture(0)
FEI_METADATA_TAG = 34682


def write_fei_tiff(path, pixels, pixel_size_meters, info_bar_rows=0):
    height, width = pixels.shape
    metadata = f"[Scan]\r\nPixelWidth={pixel_size_meters}\r\n[Image]\r\nResolutionX={width}\r\nResolutionY={height}\r\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    padded_pixels = np.pad(pixels, ((0, info_bar_rows), (0, 0)))
    tifffile.imwrite(path, padded_pixels, extratags=[(FEI_METADATA_TAG, "s", 0, metadata, True)])
    return str(path)


def test_images_are_resampled_to_the_pixel_size_that_the_model_stores(tmp_path):
    for name, magnification in [("a", 1), ("b", 2), ("c", 1)]:
        pixels = make_texture(ord(name)).repeat(magnification, 0).repeat(magnification, 1)
        write_fei_tiff(tmp_path / f"data/images/{name}.tif", pixels, 2e-6 / magnification, info_bar_rows=6)
        save_image(tmp_path / f"data/masks/{name}.png", pixels > 128)
    issues = raypipe.check(tmp_path / "data", sheet=tmp_path / "s.png")["problems"]
    assert [issue["kind"] for issue in issues] == ["magnifications"]
    raypipe.train(
        tmp_path / "data", tmp_path / "run", steps=30, local=True, set={**TINY_SETTINGS, "data.pixel_size": "median"}
    )

    model = raypipe.load(tmp_path / "run")
    assert model.metadata.preparation.pixel_size == 2
    prediction = model.predict(GRAY_IMAGE, "2um")
    upscaled_prediction = model.predict(GRAY_IMAGE.repeat(3, 0).repeat(3, 1), "666.67nm")
    assert 0.1 < prediction.mean() < 0.9
    assert (upscaled_prediction[1::3, 1::3] == prediction).mean() > 0.95
    with pytest.raises(InputError, match="pixel size"):
        model.predict(GRAY_IMAGE)

    raypipe.predict(tmp_path / "run", tmp_path / "data/images", tmp_path / "out")
    mask = np.asarray(Image.open(tmp_path / "out/masks/b.png"))
    assert mask.shape == (102, 128)
    assert mask[:96].any()
    assert not mask[96:].any()


def test_stacks_beyond_the_expansion_limit_are_used_for_training(tmp_path, monkeypatch):
    monkeypatch.setattr(pairing, "MAX_OPENED_MULTIFRAME_FILES", 0)
    save_image(tmp_path / "data/images/a.png", GRAY_IMAGE)
    save_image(tmp_path / "data/masks/a.png", GRAY_IMAGE > 128)
    tifffile.imwrite(tmp_path / "data/images/stack.tif", np.stack([make_texture(1), make_texture(2)]))
    metrics = raypipe.train(tmp_path / "data", tmp_path / "run", steps=10, local=True, set=TINY_SETTINGS)
    assert metrics["images"]["unlabeled"] == 1
    assert metrics["skipped"] == []
    assert metrics["stages"][-1]["method"] == "pseudo-labels"


def test_every_nth_frame_is_predicted(trained_run, tmp_path):
    raypipe.predict(trained_run, write_video(tmp_path / "run 1.mp4", [GRAY_IMAGE] * 7), tmp_path / "out", every=3)
    mask_names = sorted(path.name for path in (tmp_path / "out/masks").iterdir())
    assert mask_names == ["run 1_000000.png", "run 1_000003.png", "run 1_000006.png"]
