import signal
import subprocess
import sys

import psutil
import pytest

from tests.helpers import have_all_exited, wait_until

SCRIPT = """
import pathlib, signal
from faceage.flows.processes import start_process_group
signal.signal(signal.SIGINT, signal.default_int_handler)
with start_process_group(["sh", "-c", "sleep 600 & sleep 600"], pathlib.Path()) as process:
    print(flush=True)
    process.wait()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_descendants_exit_when_the_parent_gets_a_signal(signal_number):
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        list_children = psutil.Process(parent.pid).children
        wait_until(lambda: sum(child.name() == "sleep" for child in list_children(recursive=True)) == 2, 20)
        descendants = list_children(recursive=True)
        parent.send_signal(signal_number)
    wait_until(lambda: have_all_exited(descendants), 20)
