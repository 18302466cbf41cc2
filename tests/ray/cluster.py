"""A Ray cluster on loopback that runs deploy/ray/serve.yaml, and contacts nothing outside this machine."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import yaml
from huggingface_hub.constants import HF_HOME

from tests.commands import ROOT, client_for, free_port, running, wait_for

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or Ray reports that reporting is off
    # Despite its name, this holds on Linux too: nodes use 127.0.0.1, and do not find their address by way of 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def cluster(variables, nodes=2, cores=1):
    """One replica on each node. Yields the `port`, an httpx `client` and the `process` that all others descend from."""
    # Every Serve replica opens a port on all interfaces, and no setting changes that.
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], "Run this through tests/ray/isolated."
    port = free_port()
    config = yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text())
    config["proxy_location"] = "HeadOnly"  # the nodes share an address
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    (application,) = config["applications"]
    application["runtime_env"]["env_vars"] |= variables
    replica = application["deployments"][0]
    replica["ray_actor_options"]["num_cpus"] = cores
    replica["autoscaling_config"] |= {"min_replicas": nodes, "max_replicas": nodes}

    with tempfile.TemporaryDirectory(prefix="ray") as folder, client_for(port) as client:
        Path(folder, "serve.yaml").write_text(yaml.safe_dump(config))
        # Without this file in its home, Ray asks the clouds' metadata addresses where it runs, even with reporting off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = os.environ | QUIET | {"HOME": folder, "RAY_TMPDIR": folder, "HF_HOME": HF_HOME}
        env["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"  # a dozen processes start at once, perhaps on two cores
        command = [sys.executable, "-m", __spec__.name, f"{folder}/serve.yaml", str(nodes), str(cores)]
        with running(*command, env=env, cwd=ROOT) as process:
            leader = psutil.Process(process.pid)
            try:
                wait_for(lambda: client.get("/metrics").text.count("_num_requests_running{") == nodes, process, 400)
                yield SimpleNamespace(port=port, client=client, process=leader)
            finally:
                with suppress(psutil.NoSuchProcess):
                    descendants = leader.children(recursive=True)
                    for each in descendants:
                        with suppress(psutil.NoSuchProcess):
                            each.kill()
                    psutil.wait_procs(descendants, 10)


def main(config, nodes, cores):
    from ray import serve
    from ray.cluster_utils import Cluster

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    nodes_up = Cluster()
    for _ in range(int(nodes)):
        nodes_up.add_node(
            num_cpus=int(cores),
            resources={"TPU": 0},  # finding one would also lead to a metadata address
            node_ip_address="127.0.0.1",
            include_dashboard=False,
            dashboard_agent_listen_port=0,
        )
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "--address", nodes_up.address, config]
    subprocess.run(command, check=True)
    nodes_up.connect()
    while (application := serve.status().applications["tokenloom"]).status != "DEPLOY_FAILED":
        time.sleep(2)
    sys.exit(application.message)


if __name__ == "__main__":
    main(*sys.argv[1:])
