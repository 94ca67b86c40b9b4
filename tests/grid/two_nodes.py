"""A loopback cluster that `test_cluster.py` starts under a private HOME. A line of input removes a node."""

import os
import sys
from pathlib import Path

assert (Path.home() / "ray_bootstrap_config.yaml").exists()
assert os.environ["RAY_TMPDIR"] == str(Path.home())

from ray.cluster_utils import Cluster  # noqa: E402

SMALL = {"object_store_memory": 100 * 2**20}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **SMALL})
try:
    workers = [cluster.add_node(num_cpus=1, **SMALL) for _ in range(2)]
    print("address", cluster.address, os.environ.get("RAY_AUTH_MODE", "disabled"), flush=True)
    for _ in sys.stdin:
        cluster.remove_node(workers.pop(), allow_graceful=False)
        print("removed", flush=True)
finally:
    cluster.shutdown()
