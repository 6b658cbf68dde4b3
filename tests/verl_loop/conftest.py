"""These tests need veRL, so they run from an environment of their own: make test-verl."""

import importlib.util
import os
from pathlib import Path

import pytest

if importlib.util.find_spec("verl") is None:
    collect_ignore_glob = ["*.py"]
else:
    # Ray and datasets read these when they are imported.
    os.environ |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_register_timeout_seconds": "300",
        "HF_DATASETS_OFFLINE": "1",
    }


@pytest.fixture(scope="session")
def cluster(tiny_model, tmp_path_factory):
    import ray
    import transfer_queue
    from verl_loop.cluster import Cluster

    with pytest.MonkeyPatch.context() as patch:
        # Even with the dashboard and usage stats off, this process would query cloud metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        patch.chdir(Path(__file__).parents[2])
        try:
            ray.init("local", num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            yield Cluster(tiny_model)
            transfer_queue.close()
        finally:
            ray.shutdown()
