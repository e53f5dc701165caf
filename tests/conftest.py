import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from playwright.sync_api import sync_playwright
from support import SITE_DIRECTORY, train_tiny_model
from support.froth import save_stub_sam
from support.servers import start_seaweedfs

from raypipe.data.datasets.synthetic import write_dataset
from raypipe.storage import filesystem
from raypipe.utils.logging import configure_logging

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# No test may reach a model hub, a cloud's metadata service, or the developer's own cluster or buckets.
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_", "RAYPIPE_"))]:
    del os.environ[name]
os.environ.update(
    HF_HUB_OFFLINE="1",
    # Two test files run at a time, and busy-waiting threads would take CPU time from the other.
    OMP_NUM_THREADS="1",
    OMP_WAIT_POLICY="PASSIVE",
    RAY_enable_metrics_collection="0",  # idle nodes then use less CPU
    RAY_task_events_report_interval_ms="0",
    RAY_worker_niceness="0",  # at Ray's default of 15, the other test file would starve the workers
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",  # one process fewer to start, where no node is drained
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    PYTHONPATH=os.pathsep.join(filter(None, [str(SITE_DIRECTORY), os.environ.get("PYTHONPATH")])),
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of subprocesses would each compile raypipe
torch.set_num_threads(1)
configure_logging()

# In descending order of duration. They start first, so that the xdist workers finish at about the same time.
SLOWEST_TEST_FILES = [
    "cluster/test_job.py",
    "cluster/test_faults.py",
    "cluster/test_autoscaling.py",
    "cluster/test_tuner.py",
    "cluster/test_two_hosts.py",
    "integration/test_train.py",
    "integration/test_retrain.py",
    "integration/test_weak_label.py",
    "integration/test_cross_validation.py",
]


def pytest_collection_modifyitems(items):
    priorities = {Path(__file__).parent / name: index for index, name in enumerate(SLOWEST_TEST_FILES)}
    items.sort(key=lambda item: priorities.get(item.path, len(priorities)))


@pytest.fixture(scope="session")
def create_shared_directory(tmp_path_factory):
    """Return a function that calls `populate(directory)` once for each `name`, across all xdist workers."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent

    def create_directory(name, populate):
        directory = base_directory / "shared" / name
        directory.parent.mkdir(exist_ok=True)
        completion_path = directory.with_suffix(".complete")
        with FileLock(directory.with_suffix(".lock")):
            if not completion_path.exists():
                populate(directory)
                completion_path.touch()
        return directory

    return create_directory


@pytest.fixture(scope="session")
def grain_dataset(create_shared_directory):
    """Eight labelled and six unlabelled micrographs. Tests that modify them must copy them first."""
    return create_shared_directory(
        "grains", lambda directory: write_dataset(str(directory), labeled_count=8, unlabeled_count=6, image_size=96)
    )


@pytest.fixture(scope="session")
def grain_test_dataset(tmp_path_factory):
    """Four labelled micrographs that are not in `grain_dataset`."""
    directory = tmp_path_factory.mktemp("grain_test_dataset")
    write_dataset(str(directory), labeled_count=4, unlabeled_count=0, image_size=128, seed=1)
    return directory


@pytest.fixture(scope="session")
def trained_run(grain_dataset, create_shared_directory):
    """The directory of a finished run of the default recipe. Tests that modify it must copy it first."""
    return create_shared_directory("run", lambda directory: train_tiny_model(grain_dataset, directory, steps=150))


@pytest.fixture(scope="session")
def stub_sam_settings(tmp_path_factory):
    """Settings for a stub SAM whose masks fill their boxes."""
    return {"weak.sam": save_stub_sam(tmp_path_factory.mktemp("sam"))}


@pytest.fixture(scope="session")
def seaweedfs_server():
    """One server for each xdist worker, because a test that simulates an outage stops it."""
    with start_seaweedfs("lab") as server:
        yield server


@pytest.fixture(scope="module")
def s3_server(seaweedfs_server, grain_dataset):
    """Point the AWS variables at the server, with `grain_dataset` in s3://lab/data.

    Test files share the bucket, so each must write under its own prefixes.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name, value in seaweedfs_server.env_vars.items():
            patch.setenv(name, value)
        for path in grain_dataset.rglob("*.png"):
            filesystem.write_bytes(f"s3://lab/data/{path.relative_to(grain_dataset)}", path.read_bytes())
        filesystem.write_bytes("s3://lab/data/images/__MACOSX/._000.png", b"junk")
        yield seaweedfs_server


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def open_report(browser):
    """Return a function that opens a directory's report and asserts that it is self-contained and loads cleanly."""

    def open_page(directory):
        page = browser.new_page()
        errors = []
        uri = (directory / "report.html").as_uri()
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request.url.startswith((uri, "data:")) or errors.append(request.url))
        page.goto(uri)
        assert errors == []
        assert all(image.evaluate("image => image.naturalWidth") for image in page.locator("img").all())
        return page

    return open_page
