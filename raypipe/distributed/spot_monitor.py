"""Turn EC2's spot interruption notice into a drain of this Ray node, on which training saves a checkpoint.

Ray does not read the notice itself. `cluster.yaml` starts this on each worker node:

    python -m raypipe.distributed.spot_monitor HEAD_IP:6379
"""

import os
import sys
import time
from contextlib import suppress
from datetime import datetime

import ray
import requests
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]

POLL_INTERVAL_SECONDS = 5  # as EC2 recommends; the notice comes 2 minutes ahead


def wait_for_interruption(metadata_endpoint: str) -> datetime:
    """Poll the instance metadata service until it announces an interruption, and return the time of that."""
    session = requests.Session()
    session.trust_env = False  # the service is link-local, so no proxy reaches it
    while True:
        with suppress(requests.RequestException):
            ttl_headers = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
            token = session.put(f"{metadata_endpoint}/latest/api/token", headers=ttl_headers, timeout=2).text
            url = f"{metadata_endpoint}/latest/meta-data/spot/instance-action"
            response = session.get(url, headers={"X-aws-ec2-metadata-token": token}, timeout=2)
            if response.ok:
                return datetime.fromisoformat(response.json()["time"])
        time.sleep(POLL_INTERVAL_SECONDS)


def drain_node(gcs_address: str, node_id: str, deadline: datetime) -> None:
    client = ray._raylet.GcsClient(address=gcs_address)  # type: ignore[attr-defined]
    client.drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, "spot interruption", int(1000 * deadline.timestamp()))


def main(gcs_address: str) -> None:
    with ray.init(gcs_address, log_to_driver=False):
        node_id = ray.get_runtime_context().get_node_id()
    metadata_endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254")
    drain_node(gcs_address, node_id, wait_for_interruption(metadata_endpoint.rstrip("/")))


if __name__ == "__main__":
    main(sys.argv[1])
