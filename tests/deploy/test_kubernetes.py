"""The Kubernetes examples, against the schemas of Kubernetes and of the Prometheus Operator."""

import pytest
import yaml
from cloudcoil.models.prometheus_operator.v1 import PodMonitor
from kubernetes_validate import ValidationError, validate

from tests.launch.helpers import ROOT

VERSION = "1.33"


def manifests(pattern="kubernetes*.yaml"):
    paths = sorted((ROOT / "examples").glob(pattern))
    return [each for path in paths for each in yaml.safe_load_all(path.read_text())]


def check(manifest):
    if manifest["kind"] == "PodMonitor":
        known = PodMonitor.model_validate(manifest).model_dump(by_alias=True, exclude_unset=True)
        assert known == manifest, "it has a field that the schema lacks"
    else:
        validate(manifest, VERSION, strict=True)


@pytest.mark.parametrize("manifest", manifests(), ids=lambda each: each["kind"])
def test_an_example_fits_its_schema_and_a_misspelt_field_would_not(manifest):
    check(manifest)
    part = "spec" if "spec" in manifest else "metadata"
    with pytest.raises((ValidationError, AssertionError, ValueError)):
        check(manifest | {part: manifest[part] | {"misspelt": 1}})


def test_the_trials_parts_name_each_other():
    found = {each["kind"]: each for each in manifests("kubernetes-*.yaml")}
    server, job = (found[kind]["spec"]["template"] for kind in ("Deployment", "Job"))
    claim = {"claimName": found["PersistentVolumeClaim"]["metadata"]["name"]}
    assert server["spec"]["volumes"][0]["persistentVolumeClaim"] == claim
    assert job["spec"]["volumes"][0]["persistentVolumeClaim"] == claim
    assert server["spec"]["volumes"][1]["configMap"] == found["ConfigMap"]["metadata"]
    labels = server["metadata"]["labels"]
    assert found["Service"]["spec"]["selector"] == labels
    assert found["PodMonitor"]["spec"]["selector"]["matchLabels"] == labels
