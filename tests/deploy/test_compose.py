import json
import subprocess

from tests.deploy.compose import SERVICES
from tests.services import ROOT, program
from twotower_core.privacy import NO_TELEMETRY


def config(env_file):
    command = [program("docker-compose"), "--env-file", env_file, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def make_env(spec):
    return subprocess.check_output([ROOT / "deploy/make-env", spec], text=True)


def test_compose_accepts_the_file_and_it_is_safe(tmp_path):
    spec = tmp_path / "my market" / "spec.yaml"
    spec.parent.mkdir()
    spec.touch()
    (tmp_path / "env").write_text(make_env(spec))
    assert make_env(spec) != make_env(spec)

    result = config(tmp_path / "env")
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    for replica in ("replica-1", "replica-2"):
        (mount,) = services[replica]["volumes"]
        assert (mount["source"], mount["read_only"]) == (str(spec.parent), True)
        assert services[replica]["build"]["args"] == {"TORCH_BUILD": "cpu"}
    for name, service in services.items():
        assert service["user"] not in ("root", "0")
        assert service["logging"]["driver"] == "local"
        volumes = {mount["source"] for mount in service.get("volumes", [])}
        assert ("state" in volumes) == ("AIRFLOW_HOME" in service["environment"])
        assert "healthcheck" in service or name == "airflow-database"
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


def test_compose_refuses_to_start_without_secrets(tmp_path):
    (tmp_path / "env").touch()
    result = config(tmp_path / "env")
    assert result.returncode != 0
    assert "required variable" in result.stderr


def test_images_are_pinned():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    images = [line.split()[1] for line in lines if line.startswith("FROM")]
    images += [service["image"] for service in SERVICES.values() if "image" in service]
    assert all("." in image.partition(":")[2] for image in images)


def test_programs_that_never_import_us_get_our_switches():
    for service, prefix in (("mlflow", "MLFLOW"), ("ray-head", "RAY"), ("ray-worker", "RAY")):
        switches = {name: value for name, value in NO_TELEMETRY.items() if name.startswith(prefix)}
        assert switches.items() <= SERVICES[service]["environment"].items()
