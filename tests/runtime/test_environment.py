import os
import subprocess
import sys

import pytest
import torch

from faceage.errors import FaceageError
from faceage.runtime import devices
from faceage.runtime.environment import configure_libraries, get_no_proxy
from faceage.settings import ComputeSettings


@pytest.mark.parametrize(("value", "expected"), [("1500000000", "2000000"), ("30", "30")])
def test_hub_timeouts_are_capped_at_what_httpcore_accepts(monkeypatch, value, expected):
    names = "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"
    for name in names:
        monkeypatch.setenv(name, value)
    configure_libraries()
    assert [os.environ[name] for name in names] == [expected] * 2


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"HTTP_PROXY": "http://proxy.invalid"}, "127.0.0.1,localhost"),
        ({"all_proxy": "http://proxy.invalid", "no_proxy": ".lab, localhost"}, ".lab,localhost,127.0.0.1"),
        ({"HTTP_PROXY": "http://proxy.invalid", "NO_PROXY": "*"}, None),
    ],
)
def test_loopback_bypasses_any_proxy(monkeypatch, variables, expected):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert get_no_proxy() == expected


def test_process_with_frozen_gc_exits_without_leak_reports():
    script = """
from faceage.runtime.environment import freeze_gc_after_imports
freeze_gc_after_imports()
import timm, torch
torch.optim.Adam([torch.zeros(1)])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture
def unusable_gpu(monkeypatch):
    def fail_to_launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore text.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail_to_launch)
    monkeypatch.setattr(devices, "probe_cuda", devices.probe_cuda.__wrapped__)


@pytest.mark.usefixtures("unusable_gpu")
def test_unusable_gpu_is_a_warning_for_auto_and_an_error_for_cuda(capsys):
    assert [devices.select_device(ComputeSettings()).type for _ in range(2)] == ["cpu"] * 2
    (warning,) = capsys.readouterr().err.splitlines()
    assert all(part in warning for part in ("Using the CPU", "no kernel image", "pytorch.org"))
    with pytest.raises(FaceageError, match=r"set to cuda, but .*no kernel image"):
        devices.select_device(ComputeSettings(device="cuda"))


def test_cuda_without_a_gpu_is_an_error():
    with pytest.raises(FaceageError, match="no GPU was found"):
        devices.should_use_gpu(ComputeSettings(device="cuda"), lambda: devices.NO_GPU)
