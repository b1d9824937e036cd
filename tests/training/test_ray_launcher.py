import os
import platform
import signal
import time

import psutil
import pytest
import torch

from faceage.errors import FaceageError
from faceage.runtime.distributed import get_rank
from faceage.settings import ComputeSettings
from faceage.training.cpu_tuning import keep_freed_memory
from faceage.training.ray_launcher import WorkerJob, run_on_workers
from faceage.training.train_gan import train_on_worker
from tests.helpers import TINY

pytestmark = pytest.mark.xdist_group("two workers")

TWO_CPU_WORKERS = ComputeSettings(workers=2, precision="float32", device="cpu")


def test_two_workers_restart_after_a_kill_and_end_with_identical_weights(
    demo_dataset, estimator_directory, tmp_path
):
    settings = {"acgan": TINY.acgan, "cyclegan": TINY.cyclegan}
    compute = TWO_CPU_WORKERS

    def train_both_models(work_directory, device):
        for name in settings:
            (work_directory / name).mkdir(exist_ok=True)
            gan = train_on_worker(
                name,
                settings[name],
                compute,
                shard_directory=demo_dataset / name,
                estimator_directory=estimator_directory,
                work_directory=work_directory / name,
                device=device,
            )
            # After the restart both ranks load ACGAN's checkpoint, which would hide a difference.
            weights_path = work_directory / f"{name}-{get_rank()}.pt"
            if not weights_path.exists():
                torch.save(gan.state_dict(), weights_path)
            torch.distributed.barrier()
            if get_rank() == 1 and not (work_directory / "killed").exists():
                (work_directory / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    run_on_workers(WorkerJob(train_both_models, {}, tmp_path), compute, 2, 48)
    assert (tmp_path / "killed").exists()
    for name in settings:
        torch.testing.assert_close(
            *(torch.load(tmp_path / f"{name}-{rank}.pt") for rank in (0, 1)), atol=0, rtol=0
        )


def test_error_on_rank_zero_stops_all_workers_without_a_restart_or_traceback(tmp_path, monkeypatch, capfd):
    # A batch scheduler's long TMPDIR must not exceed the length limit of Ray's socket paths.
    long_directory = tmp_path / ("scheduler-job-" * 5)
    long_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(long_directory))
    monkeypatch.setenv("RAY_TMPDIR", "")

    def fail_on_rank_zero(work_directory, device):
        keep_freed_memory()
        block = torch.ones(2**26)
        resident_bytes = psutil.Process().memory_info().rss
        del block
        freed_bytes = resident_bytes - psutil.Process().memory_info().rss
        (work_directory / f"{os.getpid()}.worker").write_text(str(freed_bytes))
        torch.distributed.barrier()
        if get_rank() == 0:
            raise FaceageError("The disk is full.")
        time.sleep(3600)  # As an NCCL all-reduce waits.

    with pytest.raises(FaceageError, match=r"^The disk is full\.$"):
        run_on_workers(WorkerJob(fail_on_rank_zero, {}, tmp_path), TWO_CPU_WORKERS, 2, 48)
    freed_byte_counts = [int(path.read_text()) for path in tmp_path.glob("*.worker")]
    assert len(freed_byte_counts) == 2
    assert "Traceback" not in "".join(capfd.readouterr())
    # Ray trains in a thread, where `keep_freed_memory` works only with a single malloc arena.
    assert platform.libc_ver()[0] != "glibc" or max(freed_byte_counts) < 2**24


def test_each_worker_gets_its_own_gpu_and_requests_nccl(tmp_path, monkeypatch):
    def run_with_mock_cuda(job, plan, storage_path, file_server):
        from faceage.training.ray_launcher import _run_worker

        init_process_group = torch.distributed.init_process_group

        def init_with_gloo(backend, **options):
            (tmp_path / f"{options['rank']}.backend").write_text(backend)
            init_process_group("gloo", **options)

        torch.cuda.set_device = lambda device: None
        torch.distributed.init_process_group = init_with_gloo
        _run_worker(job, plan, storage_path, file_server)

    def record_device(work_directory, device):
        (work_directory / f"{get_rank()}.device").write_text(str(device))

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 2}')
    monkeypatch.setattr("faceage.runtime.ray_cluster.probe_cuda", lambda: None)
    monkeypatch.setattr("faceage.training.ray_launcher._run_worker", run_with_mock_cuda)
    run_on_workers(WorkerJob(record_device, {}, tmp_path), ComputeSettings(), 256, 256)
    assert sorted(path.read_text() for path in tmp_path.glob("*.device")) == ["cuda:0", "cuda:1"]
    assert [path.read_text() for path in tmp_path.glob("*.backend")] == ["nccl", "nccl"]
