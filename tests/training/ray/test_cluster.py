"""What differs on a real cluster: interfaces, other people's GPUs, outages and bucket policies."""

import os
import pickle
import shlex
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.services import free_port, program, wait_for_port
from tests.training.evaluation.markets import day
from tests.training.searches import searches
from twotower_core.errors import TwotowerError
from twotower_core.settings import Settings
from twotower_training.examples.preparation import prepare
from twotower_training.ray.job import JobProgress, TrainingJob
from twotower_training.ray.launch import train_on_ray

pytestmark = pytest.mark.slow


def trainer_options(job, gpus=0):
    """What Ray Train is given for a job on a cluster of two hosts."""
    from twotower_training.ray import torch_trainer

    nodes = [{"NodeManagerAddress": address} for address in ("10.0.0.1", "10.0.0.2")]
    with (
        mock.patch("ray.nodes", lambda: nodes),
        mock.patch("ray.cluster_resources", lambda: {"GPU": gpus}),
        mock.patch("torch.backends.cuda.is_built", lambda: True),
        mock.patch.object(torch_trainer, "TorchTrainer") as trainer,
    ):
        torch_trainer.fit(job)
    return trainer.call_args.kwargs


@pytest.mark.parametrize("chosen", [None, "ib0"])
def test_gloo_listens_where_ray_does_unless_told_otherwise(tmp_path, chosen):
    from ray.train.torch import TorchConfig

    config = trainer_options(TrainingJob(data="", work=str(tmp_path), workers=2))["torch_config"]
    host = {"lo": "127.0.1.1", "docker0": "172.17.0.1", "eth1": "10.0.0.2"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in host.items()}
    at_joining = []

    def join(*_):
        at_joining.append(os.environ.get("GLOO_SOCKET_IFNAME"))

    with (
        mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": chosen} if chosen else {}, clear=True),
        mock.patch("psutil.net_if_addrs", lambda: interfaces),
        mock.patch("ray.util.get_node_ip_address", lambda: "10.0.0.2"),
        mock.patch.object(TorchConfig().backend_cls, "on_start", join),
    ):
        config.backend_cls().on_start(SimpleNamespace(execute=lambda work: work()), config)
    assert at_joining == [chosen or "eth1"]


@pytest.mark.parametrize(
    ("device", "gpus", "asks"),
    [("auto", 2, True), ("auto", 1, False), ("cpu", 2, False), ("cuda", 0, True)],
)
def test_two_workers_ask_for_gpus_by_the_spec_and_the_cluster(tmp_path, device, gpus, asks):
    job = TrainingJob(data="", work=str(tmp_path), workers=2, device=device)
    assert trainer_options(job, gpus)["scaling_config"].use_gpu == asks


@pytest.fixture
def run_worker(tmp_path):
    """Run the first worker of a job in this process, with the GPUs that Ray gave it."""
    from twotower_training.ray.worker import work

    def run(gpus=()):
        with (
            mock.patch("ray.get_gpu_ids", lambda: list(gpus)),
            mock.patch("ray.train.get_context", lambda: SimpleNamespace(get_world_rank=lambda: 0)),
            mock.patch("ray.train.get_checkpoint", lambda: None),
        ):
            work(TrainingJob(data=str(tmp_path), work=str(tmp_path), workers=1))

    return run


@pytest.mark.parametrize(("gpus", "device"), [([], "cpu"), ([3], "cuda")])
def test_a_worker_uses_a_gpu_only_if_ray_gave_it_one(run_worker, gpus, device):
    towers = mock.Mock(**{"to.side_effect": InterruptedError})
    with (
        mock.patch("torch.cuda.is_available", lambda: True),
        mock.patch("twotower_training.loop.Examples"),
        mock.patch("twotower_training.trainer.deepcopy", lambda _: towers),
        pytest.raises(InterruptedError),
    ):
        run_worker(gpus)
    assert towers.to.call_args.args[0].type == device


def test_a_worker_trains_on_when_it_cannot_write_its_progress(run_worker):
    with (
        mock.patch("twotower_training.loop.train", lambda *_, progress, **__: progress(1, 2, "")),
        mock.patch.object(TrainingJob, "tell", side_effect=OSError("Slow down")) as tell,
    ):
        run_worker()
    assert tell.called


@pytest.fixture
def cluster(market, tmp_path, monkeypatch):
    """A Jobs API whose job copies its data to its result, on a clock that sleeping moves."""
    from ray.job_submission import JobStatus

    now = [0.0]
    clock = SimpleNamespace(monotonic=lambda: now[-1], sleep=lambda s: now.append(now[-1] + s))
    for module in ("cluster", "patience"):
        monkeypatch.setattr(f"twotower_training.ray.{module}.time", clock)
    jobs = []

    def submit_job(entrypoint, **_):
        jobs.append(job := TrainingJob.model_validate_json(shlex.split(entrypoint)[-1]))
        job.download(job.data, tmp_path / "node")
        job.upload(tmp_path / "node", job.result)

    def train(storage=tmp_path / "shared", **training):
        prepare(searches(training=training), day(3), tmp_path / "examples")
        (tmp_path / "examples/start/weights").write_text("learned")
        settings = Settings(home=tmp_path, ray_address="http://head", storage_uri=str(storage))
        train_on_ray(tmp_path / "examples", tmp_path / "out", market.spec, settings, run_id="1")
        assert (tmp_path / "out/start/weights").read_text() == "learned"

    client = mock.Mock(list_jobs=list, submit_job=submit_job, train=train, jobs=jobs, clock=clock)
    client.get_job_status.return_value = JobStatus.SUCCEEDED
    monkeypatch.setattr("twotower_training.ray.cluster.JobSubmissionClient", lambda _: client)
    return client


@pytest.mark.parametrize(("setting", "device"), [("auto", "cpu"), ("cuda", "cuda")])
def test_a_small_log_leaves_a_clusters_gpus_alone_unless_told(cluster, setting, device):
    cluster.train(device=setting)
    assert cluster.jobs[0].device == device


def test_failed_polls_of_ray_do_not_end_training(cluster):
    outage = [ConnectionError(), RuntimeError("Request failed with status code 503")] * 100
    cluster.get_job_status.side_effect = [*outage, "RUNNING", *outage, mock.DEFAULT]
    cluster.train()


def test_failed_polls_of_the_storage_neither_end_training_nor_hide_its_error(cluster):
    cluster.get_job_status.side_effect = ["RUNNING", mock.DEFAULT]
    polls = [OSError(), JobProgress(), OSError(), JobProgress(error="Training diverged.")]
    with (
        mock.patch.object(TrainingJob, "status", side_effect=polls),
        pytest.raises(TwotowerError, match="diverged"),
    ):
        cluster.train()


def test_a_long_outage_ends_the_wait_and_leaves_the_job_for_a_retry(cluster):
    cluster.get_job_status.side_effect = ConnectionError("token=hunter2hunter2")
    with pytest.raises(TwotowerError, match=r"Ray cluster .* 300 s \(ConnectionError\)"):
        cluster.train()
    assert 300 <= cluster.clock.monotonic() < 310
    assert not cluster.stop_job.called


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """The calls that S3 refused, under a policy that allows only `s3://company/ours/`."""
    from s3fs import S3FileSystem

    port, calls, call = free_port(), [], S3FileSystem._call_s3

    async def policy(self, method, *arguments, **request):
        deleted = [each["Key"] for each in request.get("Delete", {}).get("Objects", [])]
        keys = deleted or [request.get("Key") or request.get("Prefix", "")]
        if not all(key.startswith("ours/") for key in keys):
            calls.append((method, keys))
            raise PermissionError("Access Denied")
        return await call(self, method, *arguments, **request)

    monkeypatch.setattr(S3FileSystem, "_call_s3", policy)
    monkeypatch.setattr(S3FileSystem, "cachable", False)
    for name, value in {
        "ACCESS_KEY_ID": "key",
        "SECRET_ACCESS_KEY": "secret",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (tmp_path / "s3/company").mkdir(parents=True)
    serve = [program("rclone"), "serve", "s3", tmp_path / "s3", "--auth-key", "key,secret"]
    with subprocess.Popen([*serve, "--addr", f"127.0.0.1:{port}"]) as server:
        try:
            wait_for_port(port, server)
            yield calls
        finally:
            server.kill()


def test_a_job_and_its_checkpoints_need_no_rights_beyond_their_prefix(cluster, refused, tmp_path):
    from ray.train import Checkpoint
    from ray.train.v2._internal.execution.storage import StorageContext

    cluster.train("s3://company/ours")
    run = trainer_options(cluster.jobs[0])["run_config"]
    on_a_worker = pickle.loads(pickle.dumps(run.storage_filesystem))
    storage = StorageContext(run.storage_path, run.name, on_a_worker)
    kept = storage.persist_current_checkpoint(Checkpoint.from_directory(tmp_path / "out"), "first")
    kept.to_directory(tmp_path / "resumed")
    assert (tmp_path / "resumed/start/weights").read_text() == "learned"
    assert refused == []
