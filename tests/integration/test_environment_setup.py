"""The shell commands of cluster.yaml and the Makefile."""

import os
import shutil

import pytest
import yaml
from support import REPOSITORY_ROOT, run_command

PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()


def read_yaml(name):
    return yaml.safe_load((REPOSITORY_ROOT / name).read_text())


def test_a_job_script_on_an_aws_node_runs_in_the_virtual_environment(tmp_path):
    interpreter = tmp_path / "venv/bin/python3"
    interpreter.parent.mkdir(parents=True)
    interpreter.write_text('#!/bin/sh\necho "$0"\n')
    interpreter.chmod(0o755)
    (tmp_path / ".bashrc").write_text("export PATH=/usr/bin:$PATH\n")
    environment = {"HOME": str(tmp_path), "PATH": os.defpath}
    path_setup_command = read_yaml("cluster.yaml")["setup_commands"][-1]
    result = run_command(
        "bash",
        "-c",
        f"{path_setup_command}; {path_setup_command}; source ~/.bashrc; jobs/self_train.py",
        env=environment,
    )
    assert result.stdout.strip() == str(interpreter)
    assert (tmp_path / ".bashrc").read_text().count("venv/bin") == 1


@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_names_the_missing_python_version_and_keeps_the_existing_environment(target, tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml", "requirements.lock"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/pyvenv.cfg").touch()
    (tmp_path / "bin").mkdir()
    for program in ("make", "cat", "echo"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    result = run_command("make", target, env={"PATH": str(tmp_path / "bin")}, cwd=tmp_path)
    assert result.returncode == 2
    assert f"Install Python {PYTHON_VERSION}" in result.stderr
    assert (tmp_path / ".venv/pyvenv.cfg").exists()
