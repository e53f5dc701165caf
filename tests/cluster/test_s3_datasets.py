"""Datasets and outputs on S3, without Ray."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from support import TINY_SETTINGS, build_subprocess_environment, make_texture, run_command, write_video
from support.servers import S3_CREDENTIALS

import raypipe
from raypipe import InputError
from raypipe.data.images.io import encode_png, read_image
from raypipe.storage import filesystem


@pytest.mark.parametrize(("data", "out"), [("s3://nowhere/data", "s3://lab/x"), ("s3://lab/data", "s3://nowhere/x")])
def test_the_error_names_a_missing_bucket(s3_server, data, out):
    with pytest.raises(InputError, match="bucket 'nowhere'"):
        raypipe.train(data, out, steps=1, local=True, set=TINY_SETTINGS)


@pytest.mark.parametrize("variable", S3_CREDENTIALS)
def test_invalid_credentials_raise_input_error(s3_server, monkeypatch, variable):
    monkeypatch.setenv(variable, "wrong")
    with pytest.raises(InputError, match="refused the credentials"):
        raypipe.train("s3://lab/data", "s3://lab/x", steps=1, local=True, set=TINY_SETTINGS)


def test_missing_credentials_exit_2(s3_server):
    env = {name: value for name, value in build_subprocess_environment().items() if name not in S3_CREDENTIALS}
    result = run_command("raypipe", "train", "s3://lab/data", "--out", "s3://lab/x", env=env)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "No usable credentials" in result.stderr


def test_videos_stacks_and_annotations_are_read_from_a_paginated_bucket_listing(s3_server, tmp_path):
    write_video(tmp_path / "images/cell.mp4", [make_texture(seed) for seed in range(40)])
    tifffile.imwrite(tmp_path / "images/stack.tif", np.stack([make_texture(50), make_texture(51)]))
    box_element = '<box frame="35" outside="0" xtl="0" ytl="0" xbr="8" ybr="8"/>'
    (tmp_path / "cell.xml").write_text(f'<annotations><track label="bubble">{box_element}</track></annotations>')
    files = {f"s3://lab/mixed/{path.relative_to(tmp_path)}": path.read_bytes() for path in tmp_path.rglob("*.*")}
    files |= {f"s3://lab/mixed/unlabeled/{index}.png": encode_png(make_texture(99)) for index in range(1010)}
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(filesystem.write_bytes, files, files.values()))

    result = raypipe.check("s3://lab/mixed", sheet="s3://lab/sheet.png")
    assert (result["labeled"], result["unlabeled"], result["classes"][1]["pixels"]) == (1, 39 + 2 + 1010, 64)
    assert [problem["kind"] for problem in result["problems"]] == ["boxes-only"]
    for frame_name in ("cell.mp4::35", "stack.tif::1"):
        local_pixels = read_image(f"{tmp_path}/images/{frame_name}").pixels
        s3_pixels = read_image(f"s3://lab/mixed/images/{frame_name}").pixels
        assert np.array_equal(local_pixels, s3_pixels)
