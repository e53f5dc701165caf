"""The working directory of a job's driver."""

import shutil
from pathlib import Path

import pytest

from raypipe import InputError
from raypipe.distributed.job_directory import use_stable_working_directory
from raypipe.storage.filesystem import resolve_output_uri


def test_relative_paths_work_after_another_node_unpacks_the_upload_again(tmp_path, monkeypatch):
    upload_directory = tmp_path / "runtime_resources/working_dir_files/package"

    def unpack():
        upload_directory.mkdir(parents=True)
        (upload_directory / "recipe.yaml").write_text("extends: auto")

    unpack()
    monkeypatch.chdir(upload_directory)
    with use_stable_working_directory():
        shutil.rmtree(upload_directory)
        unpack()
        assert Path("recipe.yaml").resolve().read_text() == "extends: auto"
        with pytest.raises(InputError, match="which Ray deletes"):
            resolve_output_uri("run")
