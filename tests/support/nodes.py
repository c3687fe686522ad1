"""A Ray cluster of several nodes on this machine, as private as local mode's.

Ray reads its settings on import and keeps global state, so the cluster lives in a child process,
which runs this module and takes commands on its standard input.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil

from kvmesh.cluster.ray_internals import without_head_services
from kvmesh.local.ports import free_port
from kvmesh.local.private_ray import (
    LOCAL_TUNING,
    private_environment,
    short_temp_folder,
)
from kvmesh.local.reaper import marked, reaped

STORE_BYTES = 100 * 2**20


class Nodes:
    """Calls the methods of `Host` in the child."""

    def __init__(self, process, environment):
        self.process = process
        self.environment = environment  # a driver needs it to join
        self.address = self._answer()

    def __getattr__(self, method):
        def call(*args, **options):
            print(json.dumps([method, args, options]), file=self.process.stdin, flush=True)
            return self._answer()

        return call

    def _answer(self):
        line = self.process.stdout.readline()
        assert line, "the cluster's process has ended; see its standard error"
        return json.loads(line)

    def processes(self):
        return marked(self.environment["RAY_TMPDIR"])

    def pids_named(self, name):
        """Of the actors whose process title has `name` in it."""
        pids = set()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                title = " ".join(process.cmdline())
                if title.startswith("ray::") and name in title:
                    pids.add(process.pid)
        return pids


@contextlib.contextmanager
def running_nodes(autoscaled=False, head_cpus=0, env=None, durable=False):
    """A head node. With `autoscaled`, Ray's cluster autoscaler adds one-CPU nodes to it.

    A `durable` head keeps its state on disk, and so can be started again.
    """
    folder = short_temp_folder()
    environment = LOCAL_TUNING | private_environment()
    environment |= {"RAY_TMPDIR": str(folder), "HF_HUB_OFFLINE": "1", **(env or {})}
    if durable:
        environment |= {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(folder / "gcs")}
    with reaped(folder) as mark:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps([autoscaled, head_cpus])],
            env=os.environ | environment | mark,
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        yield Nodes(process, environment)
    process.communicate()


class Host:
    def __init__(self, autoscaled, head_cpus):
        import ray
        from ray._private.node import Node  # noqa: TID251
        from ray.cluster_utils import Cluster

        self.ray, self.added = ray, {}
        start_monitor = Node.start_monitor
        head = {"num_cpus": head_cpus, "include_dashboard": False, "include_log_monitor": False}
        head |= {"gcs_server_port": free_port(), "object_store_memory": STORE_BYTES}
        # Declare a silent node dead after 10 s, as a busy machine can bear.
        head["_system_config"] = {"health_check_period_ms": 1000, "health_check_timeout_ms": 10_000}
        if autoscaled:
            head["autoscaling_config"] = self._fake_cloud(head["gcs_server_port"])
        with without_head_services(), contextlib.ExitStack() as stack:
            if autoscaled:
                stack.enter_context(mock.patch.object(Node, "start_monitor", start_monitor))
            self.cluster = Cluster(initialize_head=True, head_node_args=head)
        ray.init(address=self.cluster.address, log_to_driver=False, logging_level="ERROR")

    @staticmethod
    def _fake_cloud(port):
        """Ray's own `AutoscalingCluster` is of no use: it runs `ray stop` on the whole machine."""
        from ray.autoscaler._private.fake_multi_node import node_provider as fake  # noqa: TID251

        os.environ |= {
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
            "RAY_NODE_TYPE_NAME": fake.FAKE_HEAD_NODE_TYPE,
        }
        worker = {"CPU": 1, "object_store_memory": STORE_BYTES}
        config = {
            "cluster_name": "test",
            "max_workers": 4,
            "idle_timeout_minutes": 0.2,
            "provider": {
                # Named by its class, since Ray's wheel lacks the defaults of `fake_multinode`.
                "type": "external",
                "module": f"{fake.__name__}.FakeMultiNodeProvider",
                "gcs_address": f"127.0.0.1:{port}",
                "head_node_id": fake.FAKE_HEAD_NODE_ID,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": fake.FAKE_HEAD_NODE_TYPE,
            "available_node_types": {
                fake.FAKE_HEAD_NODE_TYPE: {"resources": {}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": worker, "node_config": {}, "max_workers": 4},
            },
        }
        config |= {"auth": {}, "docker": {}, "file_mounts": {}, "cluster_synced_files": []}
        for step in ("initialization", "setup", "head_setup", "worker_setup"):
            config[f"{step}_commands"] = []
        config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
        file = Path(os.environ["RAY_TMPDIR"], "cloud.json")
        file.write_text(json.dumps(config))
        return str(file)

    def add_node(self, cpus, gpus=0):
        node = self.cluster.add_node(num_cpus=cpus, num_gpus=gpus, object_store_memory=STORE_BYTES)
        self.added[node.node_id[-8:]] = node

    def kill_node(self, name):
        """SIGKILL everything on the node that /admin/cluster calls `name`."""
        node = self.added.pop(name[-8:])
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.cluster.remove_node(node, allow_graceful=False)

    def kill_head(self):
        self.cluster.head_node.kill_gcs_server()

    def restart_head(self):
        self.cluster.head_node.start_gcs_server()

    def node_count(self):
        return sum(node["Alive"] for node in self.ray.nodes())

    def placement_groups(self):
        table = self.ray.util.placement_group_table().values()
        return sum(group["state"] != "REMOVED" for group in table)

    def deploy(self, **settings):
        """Deploy, or update, `kvmesh.build_app` as a user's script would. Does not wait."""
        from ray import serve

        import kvmesh

        serve.start(proxy_location="HeadOnly", http_options={"port": settings["port"]})
        target = serve.RunTarget(kvmesh.build_app(settings), name="kvmesh")
        serve.run_many([target], wait_for_applications_running=False)

    def delete(self):
        from ray import serve

        serve.delete("kvmesh")

    def shut_down_serve(self):
        from ray import serve

        serve.shutdown()

    def left_in_store(self):
        """The keys of the stored responses' records, and the hold."""
        from kvmesh.cluster.state.app_state import AppState

        registry = AppState("kvmesh")
        return registry.responses.names("record/") + ["hold"] * bool(registry._get("hold"))

    def status(self):
        from ray import serve

        app = serve.status().applications.get("kvmesh")
        return app and app.status.value


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray and its children print too
    host = Host(*json.loads(sys.argv[1]))
    print(json.dumps(host.cluster.address), file=answers, flush=True)
    for line in sys.stdin:
        method, args, options = json.loads(line)
        print(json.dumps(getattr(host, method)(*args, **options)), file=answers, flush=True)


if __name__ == "__main__":
    main()
