"""The decisions of Ray Train's controller, with a stub for the cluster's state."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.train import ScalingConfig, WorkerGroupError
from ray.train.v2._internal.execution.failure_handling import FailureDecision
from ray.train.v2._internal.execution.scaling_policy import NoopDecision

from raypipe import Failure, InputError
from raypipe.distributed import policies


@pytest.fixture
def state(monkeypatch):
    """The time, the nodes and the checkpoint that the policies see."""
    state = SimpleNamespace(time=0, total={}, available={}, draining={}, etag=None)
    monkeypatch.setattr(policies, "time", SimpleNamespace(monotonic=lambda: state.time))
    monkeypatch.setattr(policies, "total_resources_per_node", lambda: state.total)
    monkeypatch.setattr(policies, "available_resources_per_node", lambda: state.available)
    monkeypatch.setattr(policies, "cluster_state", SimpleNamespace(get_draining_nodes=lambda: state.draining))
    monkeypatch.setattr(policies, "get_checkpoint_etag", lambda directory: state.etag)
    monkeypatch.setattr(policies.LiveNodeScalingPolicy, "_maybe_send_resource_request", lambda self: None)
    return state


def create_scaling_policy(event_queue):
    config = ScalingConfig(num_workers=(1, 3), resources_per_worker={"CPU": 1}, elastic_resize_monitor_interval_s=30)
    return policies.LiveNodeScalingPolicy(config, 900, "checkpoints", event_queue)


def test_a_group_restarts_on_the_nodes_that_are_not_draining(state):
    state.total = {"a": {"CPU": 2}, "b": {"CPU": 1}}
    state.draining = {"b": 0}
    assert create_scaling_policy(Mock()).make_decision_for_non_running_worker_group().num_workers == 2


def test_the_wait_for_a_node_is_reported_and_bounded(state):
    event_queue = Mock()
    policy = create_scaling_policy(event_queue)
    for state.time in (0, 400, 900):
        assert policy.make_decision_for_non_running_worker_group() == NoopDecision()
    assert [call.args for call in event_queue.add_wait_seconds.remote.call_args_list] == [(400,), (500,)]
    state.time = 901
    with pytest.raises(Failure, match="could not schedule 1 worker for 900 s"):
        policy.make_decision_for_non_running_worker_group()


def test_a_group_grows_only_after_the_checkpoint_that_it_requests(state):
    policy = create_scaling_policy(Mock())
    worker = Mock()
    group_state = SimpleNamespace(num_workers=1, start_time=0, workers=[worker])
    state.available = {"b": {"CPU": 1}}
    for state.time in (10, 31, 32):
        assert policy.make_decision_for_running_worker_group(group_state, None) == NoopDecision()
    worker.execute_async.assert_called_once_with(policies.announce_resize)
    state.etag = "new"
    assert policy.make_decision_for_running_worker_group(group_state, None).num_workers == 2


def test_failures_end_the_run_only_without_new_checkpoints_or_for_invalid_input(state):
    policy = policies.CheckpointFailurePolicy("checkpoints", Mock())
    crash = WorkerGroupError("", {0: RuntimeError("connection reset")})
    for state.etag in map(str, range(10)):
        assert policy.make_decision(crash) == FailureDecision.RETRY
    assert [policy.make_decision(crash) for _ in range(5)] == [FailureDecision.RETRY] * 4 + [FailureDecision.RAISE]
    invalid_input = WorkerGroupError("", {0: RuntimeError("connection reset"), 1: InputError("a mask changed")})
    assert policies.CheckpointFailurePolicy("checkpoints", Mock()).make_decision(invalid_input) == FailureDecision.RAISE
