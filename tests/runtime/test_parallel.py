import os
import subprocess
import sys

import pytest

from faceage.runtime.parallel import assign_gpus

# Ray must first be imported inside the session, so this runs in its own process.
SCRIPT = """
from faceage.runtime import ray_cluster
from faceage.runtime.environment import configure_logging
from faceage.runtime.parallel import map_on_ray
from faceage.settings import ComputeSettings

def describe_task(task, device):
    import ray
    return task, device, len(ray.get_gpu_ids())

def start_with_one_timeout(private_home, start=ray_cluster._start_local_ray):
    from ray._private.node import Node

    def time_out_once(node, start_processes=Node.start_ray_processes):
        Node.start_ray_processes = start_processes
        start_processes(node)
        raise Exception("The current node timed out during startup.")

    Node.start_ray_processes = time_out_once
    start(private_home)

configure_logging()
ray_cluster.probe_cuda = lambda: None
ray_cluster._start_local_ray = start_with_one_timeout
with ray_cluster.open_ray_session():
    import psutil
    children = [child for child in psutil.Process().children() if child.status() != "zombie"]
    print([child.name() for child in children].count("raylet"))
    print(*map_on_ray(describe_task, range(9), ComputeSettings()))
    print(*map_on_ray(describe_task, range(2), ComputeSettings(device="cpu")))
"""


def test_ray_retries_its_start_and_maps_in_order_over_logical_gpus():
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "0"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, text=True, capture_output=True)
    assert result.stdout.splitlines()[-3:] == [
        "1",
        " ".join(str((task, "cuda", 1)) for task in range(9)),
        "(0, 'cpu', 0) (1, 'cpu', 0)",
    ], result.stderr
    assert "Retrying" in result.stderr and "Traceback" not in result.stderr


def test_local_ray_has_only_the_cores_of_the_cpu_affinity():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "from faceage.runtime.ray_cluster import open_ray_session\n"
        "with open_ray_session() as resources: print(resources['CPU'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1] == "1.0"


@pytest.mark.parametrize(
    ("core_count", "free_gigabytes", "expected"),
    [(16, [80], [0] * 16), (5, [80, 80], [0, 1, 0, 1, 0]), (64, [3, 1], [0, 1, 0, 0]), (8, [0], [0])],
)
def test_every_core_gets_a_gpu_process_as_far_as_memory_allows(core_count, free_gigabytes, expected):
    assert assign_gpus(core_count, [count * 2**30 for count in free_gigabytes]) == expected
