"""The Kubernetes trial's commands and mounts, in containers. The test plays the cluster's part."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from dotenv import dotenv_values

from tests.deploy.test_kubernetes import manifests

from .project import free_port, wait_until
from .servers import answer, pieces, with_no_model

pytestmark = [pytest.mark.containers, pytest.mark.slow]

FOUND = {each["kind"]: each for each in manifests("kubernetes-*.yaml")}
POD, JOB = (FOUND[kind]["spec"]["template"]["spec"] for kind in ("Deployment", "Job"))
[SERVER], [COMPARE] = POD["containers"], JOB["containers"]
# What puts an executor with no model in the place of a GPU.
STAND_IN = ("MODEL", "EXTRA_ARGS", "PYTHONPATH", "STAND_IN_FOLDER", "VLLM_WORKER_MULTIPROC_METHOD")


def write_config_map(folder, version, data):
    """As the kubelet does: it swaps one link, behind which all files change at once."""
    (folder / version).mkdir(parents=True)
    for name, text in data.items():
        (folder / version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version)
    (folder / "..new").rename(folder / "..data")


class Cluster:
    def __init__(self, project):
        self.project, self.image = project, project.build()
        self.labels = {"com.docker.compose.project": project.name}  # so that it is removed
        self.live = project.folder / "live"
        claim = project.engine.volumes.create(f"{project.name}-traces", labels=self.labels)
        self.sources = {"traces": claim.name, "live": self.live}
        self.network = project.engine.networks.create(project.name, labels=self.labels).name

    def run(self, container, *more_volumes, **options):
        volumes = [
            f"{self.sources[m['name']]}:{m['mountPath']}:{'ro' if m.get('readOnly') else 'rw'}"
            for m in container["volumeMounts"]
            if m["name"] != "shm"
        ]
        return self.project.engine.containers.run(
            self.image,
            container.get("args"),
            entrypoint=container.get("command"),
            volumes=[*volumes, *more_volumes],
            labels=self.labels,
            network=self.network,
            **options,
        )

    def start_pod(self):
        environment = {each["name"]: each.get("value", "a-key") for each in SERVER["env"]}
        stand_in = dotenv_values(self.project.folder / ".env")
        environment |= {name: stand_in[name] for name in (*STAND_IN, "VLLM_NO_USAGE_STATS")}
        port = free_port()
        pod = self.run(
            SERVER,
            f"{self.project.folder / 'configs'}:/configs:ro",
            environment=environment,
            ports={SERVER["ports"][0]["containerPort"]: ("127.0.0.1", port)},
            shm_size="1g",
            detach=True,
        )
        headers = {"Authorization": "Bearer a-key"}
        url = f"http://127.0.0.1:{port}"
        return pod, httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


def is_ready(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get(SERVER["readinessProbe"]["httpGet"]["path"]).is_success


def test_a_trial_starts_from_the_config_map_drains_and_gives_a_verdict(project, bases):
    with_no_model(project, bases.official("0.36.0"))
    cluster, data = Cluster(project), FOUND["ConfigMap"]["data"]
    write_config_map(cluster.live, "..1", data)
    pods = dict(cluster.start_pod() for _ in range(FOUND["Deployment"]["spec"]["replicas"]))
    wait_until(lambda: all(map(is_ready, pods.values())))

    def blocks_after_more_traffic():
        for client in pods.values():
            answer(client, "1 2 3")
        return min(pod.logs().count(b"minutes are done") for pod in pods)

    started = {name: text.replace("minutes: 0", "minutes: 120") for name, text in data.items()}
    write_config_map(cluster.live, "..2", started)
    wait_until(lambda: blocks_after_more_traffic() > 2)
    [endpoint] = FOUND["PodMonitor"]["spec"]["podMetricsEndpoints"]
    for client in pods.values():
        assert "vllm:prefill_policy_trial_progress" in client.get(endpoint["path"]).text

    pod, client = next(iter(pods.items()))
    with ThreadPoolExecutor(1) as thread:
        pre_stop = thread.submit(pod.exec_run, SERVER["lifecycle"]["preStop"]["exec"]["command"])
        while not pre_stop.done():  # The Service may still send it requests.
            answer(client, "1 2 3")
        assert pre_stop.result().exit_code == 0
        stream = pieces(client, "1 2 3", 2000)
        next(stream)
        rest = thread.submit(list, stream)
        pod.stop(timeout=POD["terminationGracePeriodSeconds"])
        assert rest.result()
    assert pod.wait()["StatusCode"] == 0
    assert "too early" in cluster.run(COMPARE, remove=True).decode().lower()
