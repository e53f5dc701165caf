"""Concurrent index updates and the retraining lease, in a local directory and on S3. No model is trained."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from uuid import uuid4

import pytest

from raypipe.model_store.registry import ModelVersion, Registry
from raypipe.storage import filesystem, lease


@pytest.fixture(params=["local", "s3"])
def registry_uri(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "registry")
    request.getfixturevalue("s3_server")
    return f"s3://lab/{uuid4().hex}"


def make_promoted_version(path, parent=None):
    return ModelVersion(path=path, created="", verdict="promoted", reason="", parent=parent)


def test_exactly_one_concurrent_promotion_succeeds(registry_uri):
    registry = Registry(registry_uri)
    registry.create()
    base_index, _ = registry.add_version(make_promoted_version("initial"), registry.read_index())
    barrier = Barrier(6)

    def promote_candidate(candidate_index):
        barrier.wait()
        _, version = registry.add_version(make_promoted_version(f"v{candidate_index}", parent=1), base_index)
        return version

    with ThreadPoolExecutor(6) as executor:
        added_versions = list(executor.map(promote_candidate, range(6)))
    assert sorted(version.verdict for version in added_versions) == ["outrun"] * 5 + ["promoted"]
    index = registry.read_index()
    assert index.current == 2
    assert [version.version for version in index.versions] == list(range(1, 8))


def test_a_lease_is_exclusive_until_its_heartbeat_times_out(registry_uri, monkeypatch):
    lease_uri = f"{registry_uri}/lease.json"
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
    with lease.acquire_lease(lease_uri) as is_held_by_first, lease.acquire_lease(lease_uri) as is_held_by_second:
        stale_heartbeat = filesystem.read_bytes(lease_uri)
        assert is_held_by_first()
        assert not is_held_by_second()

    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.3)
    filesystem.write_bytes(lease_uri, stale_heartbeat)
    with lease.acquire_lease(lease_uri) as is_held_by_third:
        assert is_held_by_third()
