"""Tests that the Compose file and Kubernetes manifests are valid and match the server."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from knnserve_app.server.settings import ENV_PREFIX, Settings
from tests.support import REPOSITORY_ROOT

COMPOSE_PATH = REPOSITORY_ROOT / "deploy" / "compose.yaml"
DOCKERFILE = (REPOSITORY_ROOT / "Dockerfile").read_text()
MANIFESTS = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted((REPOSITORY_ROOT / "deploy" / "kubernetes").glob("*.yaml"))
}
POD = MANIFESTS["deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
ENV_VARIABLES = {entry["name"]: entry for entry in CONTAINER["env"]}


def validate_compose_file(path):
    command = ["-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", path]
    return subprocess.run([sys.executable, *command], capture_output=True, text=True)


def test_compose_schema_accepts_file_and_rejects_unknown_key(tmp_path):
    result = validate_compose_file(COMPOSE_PATH)
    assert result.returncode == 0, result.stdout + result.stderr
    invalid_path = tmp_path / "compose.yaml"
    invalid_path.write_text(COMPOSE_PATH.read_text().replace("read_only", "readonly"))
    assert "readonly" in validate_compose_file(invalid_path).stdout


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("name", MANIFESTS)
def test_kubernetes_schema_accepts_manifest_and_rejects_unknown_key(name, version):
    manifest = MANIFESTS[name]
    assert kubernetes_validate.validate(manifest, version, strict=True) == version
    invalid_manifest = manifest | {"spec": manifest["spec"] | {"replica": 2}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(invalid_manifest, version, strict=True)


def test_manifest_cross_references_match():
    deployment, service = MANIFESTS["deployment"], MANIFESTS["service"]["spec"]
    labels = POD["metadata"]["labels"]
    assert service["selector"] == deployment["spec"]["selector"]["matchLabels"] == labels
    port, grpc_port = CONTAINER["ports"]
    assert port["containerPort"] == Settings.model_fields["port"].default
    grpc_variable = {"name": "KNNSERVE_GRPC_PORT", "value": str(grpc_port["containerPort"])}
    assert grpc_variable in CONTAINER["env"]
    target_ports = [service_port["targetPort"] for service_port in service["ports"]]
    assert target_ports == [port["name"], grpc_port["name"]]
    volumes = {volume["name"]: volume for volume in POD["spec"]["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in CONTAINER["volumeMounts"]}
    claim = mounts[ENV_VARIABLES["KNNSERVE_MODEL"]["value"]]["persistentVolumeClaim"]
    assert claim["claimName"] == MANIFESTS["volume"]["metadata"]["name"]
    target = MANIFESTS["autoscaler"]["spec"]["scaleTargetRef"]
    assert (target["kind"], target["name"]) == (deployment["kind"], deployment["metadata"]["name"])


def test_pod_is_unprivileged_and_reads_api_key_from_secret():
    security = POD["spec"]["securityContext"] | CONTAINER["securityContext"]
    assert security["runAsNonRoot"] and security["readOnlyRootFilesystem"]
    assert not security["allowPrivilegeEscalation"]
    assert security["capabilities"] == {"drop": ["ALL"]}
    assert f"USER {security['runAsUser']}:{security['runAsGroup']}\n" in DOCKERFILE
    assert "secretKeyRef" in ENV_VARIABLES["KNNSERVE_API_KEY"]["valueFrom"]


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_probe_path_returns_200(probe, wine_server):
    assert wine_server.client.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200


def test_environment_variables_match_server_settings():
    text = "\n".join([DOCKERFILE, COMPOSE_PATH.read_text(), *ENV_VARIABLES])
    setting_names = set(re.findall(rf"{ENV_PREFIX}(\w+)", text))
    assert setting_names and setting_names <= {name.upper() for name in Settings.model_fields}
