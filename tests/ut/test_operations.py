"""docs/operations.md and its Kubernetes manifests. The validator has its schemas with it."""

import argparse
import copy
import re
from pathlib import Path

import pytest
import yaml
from kubernetes_validate.utils import SchemaNotFoundError, ValidationError, validate

from vllm_kvpool import backends
from vllm_kvpool.backends.s3.config import read_location
from vllm_kvpool.cli import _transfer_config
from vllm_kvpool.sizes import parse_size

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/operations.md").read_text()
MANIFESTS = {
    path.name: list(yaml.safe_load_all(path.read_text()))
    for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
}
VERSIONS = ("1.29", "1.37")

each_manifest = pytest.mark.parametrize("name", MANIFESTS)


def first(name, kind):
    return next(resource for resource in MANIFESTS[name] if resource["kind"] == kind)


def engine_pod(name):
    return first(name, "Deployment")["spec"]["template"]["spec"]


def flag(container, name):
    (value,) = (arg.partition("=")[2] for arg in container["args"] if arg.startswith(f"{name}="))
    return value


def settings_of(name):
    """The engine's flag, with its variable taken from the ConfigMap as the kubelet would."""
    (engine,), config_map = engine_pod(name)["containers"], first(name, "ConfigMap")
    variable = re.fullmatch(r"\$\((\w+)\)", flag(engine, "--kv-transfer-config"))[1]
    (source,) = (each["valueFrom"] for each in engine["env"] if each["name"] == variable)
    assert source["configMapKeyRef"]["name"] == config_map["metadata"]["name"]
    text = config_map["data"][source["configMapKeyRef"]["key"]]
    return _transfer_config.settings(argparse.Namespace(kv_transfer_config=text))


def test_the_page_has_each_manifest():
    assert set(re.findall(r"\]\(\.\./deploy/kubernetes/(.+?)\)", PAGE)) == set(MANIFESTS) != set()
    assert all(version in PAGE for version in VERSIONS)


@each_manifest
@pytest.mark.parametrize("version", VERSIONS)
def test_a_manifest_is_valid(name, version):
    assert {validate(resource, version, strict=True) for resource in MANIFESTS[name]} == {version}


@pytest.mark.parametrize(
    "damage",
    [
        lambda pod: pod.update(terminationGracePeriodSeconds="100s"),
        lambda pod: pod["volumes"][0]["emptyDir"].update(sizelimit="1Gi"),
        lambda pod: pod["containers"][0].pop("name"),
    ],
    ids=["a wrong type", "a misspelled field", "a missing field"],
)
def test_the_validator_rejects_a_broken_manifest(damage):
    deployment = copy.deepcopy(first("s3.yaml", "Deployment"))
    damage(deployment["spec"]["template"]["spec"])
    with pytest.raises(ValidationError):
        validate(deployment, VERSIONS[-1], strict=True)


def test_the_validator_rejects_a_kind_that_the_api_version_lacks():
    with pytest.raises(SchemaNotFoundError):
        validate(first("s3.yaml", "Deployment") | {"apiVersion": "v1"}, VERSIONS[-1], strict=True)


@each_manifest
def test_a_manifests_settings_are_those_of_a_pool(name, tmp_path, monkeypatch):
    settings = settings_of(name)
    if text := first(name, "ConfigMap")["data"].get("mooncake.json"):
        (tmp_path / "mooncake.json").write_text(text)
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    assert settings.loads and settings.saves
    for store in settings.backends:
        if store == "s3":  # no client is made, since the manifest's Secret is not here
            assert read_location(settings.options["s3_url"]).bucket
        else:
            assert store in backends.load(store)(settings.context(serving=False)).describe().lower()


@each_manifest
def test_an_engine_has_the_shared_memory_and_the_grace_that_the_page_asks_for(name):
    pod = engine_pod(name)
    (engine,) = pod["containers"]
    (shm,) = (each["name"] for each in engine["volumeMounts"] if each["mountPath"] == "/dev/shm")
    (volume,) = (each["emptyDir"] for each in pod["volumes"] if each["name"] == shm)
    arena_bytes = parse_size("arena", settings_of(name).options.get("memory_capacity", 0))
    assert volume["medium"] == "Memory"
    assert parse_size("shm", f"{volume['sizeLimit']}B") >= 1.07 * arena_bytes + (1 << 30)

    _, sleep_s = engine["lifecycle"]["preStop"]["exec"]["command"]
    drain_s = int(flag(engine, "--shutdown-timeout"))
    assert pod["terminationGracePeriodSeconds"] >= int(sleep_s) + drain_s + 30


def test_the_expiry_job_names_the_engines_bucket_and_no_arena():
    job = first("s3.yaml", "CronJob")["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    ((variable,),) = (container["env"] for container in job["containers"])
    text = first("s3.yaml", "ConfigMap")["data"][variable["valueFrom"]["configMapKeyRef"]["key"]]
    settings = _transfer_config.settings(argparse.Namespace(kv_transfer_config=text))
    assert list(settings.backends) == ["s3"]
    assert settings.options["s3_url"] == settings_of("s3.yaml").options["s3_url"]
