"""The manifests of tools/kubernetes, with CoreDNS and docker-registry on the node. `cluster` runs this."""
import base64
import json
import os
import re
import secrets
import shutil
import socket
import struct
import subprocess
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

MANIFESTS = Path(__file__).resolve().parents[2] / "tools/kubernetes"
NODE = "10.88.0.1"
REGISTRY = f"{NODE}:5000"
KEY = f"e2b_{secrets.token_hex(32)}"
# A process that holds a value only in its memory, and writes it out when it is asked to.
WORK = "(value={}; trap 'echo $value >/tmp/out' USR1; while :; do sleep 1000 & wait; done) >/dev/null 2>&1 & echo $! >/tmp/pid"
CHECK = "rm -f /tmp/out; kill -USR1 $(cat /tmp/pid); until [ -s /tmp/out ]; do sleep 0.05; done; cat /tmp/out"


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, timeout=300, **options).stdout.strip()


def kubectl(*words):
    return run("kubectl", "--namespace=sandboxes", *words)


def eventually(attempt):
    deadline = time.monotonic() + 120
    while True:
        try:
            assert (result := attempt())
            return result
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def send(host, method, path, body, headers):
    request = urllib.request.Request(f"http://{host}:49980{path}", body, headers, method=method)
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def call(host, method, path, expected, **body):
    status, reply = send(host, method, path, json.dumps(body).encode() if body else None, {"X-API-Key": KEY})
    assert status == expected, reply
    return json.loads(reply or "null")


def shell(host, sandbox, script):
    message = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).encode()
    headers = {"E2b-Sandbox-Id": sandbox["sandboxID"], "X-Access-Token": sandbox["envdAccessToken"],
               "Content-Type": "application/connect+json"}
    status, reply = send(host, "POST", "/process.Process/Start", struct.pack(">BI", 0, len(message)) + message, headers)
    assert status == 200, reply
    return b"".join(map(base64.b64decode, re.findall(rb'"stdout":"([^"]*)"', reply))).decode().strip()


def working(host, template):
    sandbox = call(host, "POST", "/sandboxes", 201, templateID=template, timeout=1000)
    shell(host, sandbox, WORK.format(sandbox["sandboxID"]))
    eventually(lambda: shell(host, sandbox, "pidof sleep"))
    return sandbox


def ready_pods():
    pods = json.loads(kubectl("get", "pods", "-o", "json"))["items"]
    pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]
            and any(it["ready"] for it in pod["status"].get("containerStatuses", []))]
    assert len(pods) == 2
    return pods


def settled_pods():
    """Two pods that are ready, and that each have the other on their list."""
    def attempt():
        pods = ready_pods()
        for pod in pods:
            lists = re.findall(r'"peers":(\[.*\])', kubectl("logs", pod["metadata"]["name"]))
            assert lists and set(json.loads(lists[-1])) == {f"{it['status']['podIP']}:49981" for it in pods}
        return pods
    return eventually(attempt)


def build_image(directory, certificate):
    binary = Path(shutil.which("cloison"))
    shutil.copy(binary, directory)
    shutil.copy(certificate, directory / "ca-certificates.crt")
    # A debug build is large, and is not static.
    run("strip", directory / "cloison")
    for library in re.findall(r"(/\S+) \(", subprocess.run(["ldd", binary], capture_output=True, text=True).stdout):
        (directory / f"libraries{library}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, directory / f"libraries{library}")
    (directory / "libraries").mkdir(exist_ok=True)
    (directory / "Dockerfile").write_text((MANIFESTS / "Dockerfile").read_text() + "COPY libraries /\n")
    run("cloison", "build", "--tag", "localhost/cloison:test", directory)
    run("cloison", "image", "save", "--output", directory / "image.tar", "localhost/cloison:test")
    run("ctr", "-n", "k8s.io", "image", "import", directory / "image.tar")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The address of the Service."""
    scratch = tmp_path_factory.mktemp("replicas")
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=registry", "-keyout", "key.pem", "-out", "cert.pem",
        "-addext", f"subjectAltName=IP:{NODE}", "-addext", "basicConstraints=critical,CA:false", cwd=scratch)
    (scratch / "registry.yaml").write_text(json.dumps({
        "version": 0.1, "storage": {"filesystem": {"rootdirectory": "registry"}, "delete": {"enabled": True}},
        "http": {"addr": REGISTRY, "tls": {"certificate": "cert.pem", "key": "key.pem"}}}))
    (scratch / "Corefile").write_text(
        f".:53 {{\nbind {NODE}\nkubernetes cluster.local {{\nkubeconfig {os.environ['KUBECONFIG']} it\n}}\n}}\n")
    with (scratch / "log").open("w") as log:
        daemons = [subprocess.Popen(words, cwd=scratch, stdout=log, stderr=log)
                   for words in (["docker-registry", "serve", "registry.yaml"], ["coredns"])]
    try:
        build_image(tmp_path_factory.mktemp("image"), scratch / "cert.pem")
        eventually(lambda: socket.create_connection((NODE, 5000))).close()
        run("cloison", "image", "load", "--input", f"{os.environ['CLUSTER']}/image.tar")
        run("cloison", "image", "push", "localhost/box", f"{REGISTRY}/box", env={**os.environ, "SSL_CERT_FILE": str(scratch / "cert.pem")})

        pod = "/spec/template/spec"
        changes = {
            f"{pod}/containers/0/args/-": f"--template={REGISTRY}/box",
            f"{pod}/containers/0/resources/requests": {"memory": "1Gi"},
            # This cluster's kubelet knows no name server.
            f"{pod}/dnsPolicy": "None", f"{pod}/dnsConfig": {"nameservers": [NODE], "searches": ["cluster.local"], "options": [{"name": "ndots", "value": "5"}]},
        }
        patch = json.dumps([{"op": "add", "path": path, "value": value} for path, value in changes.items()])
        shutil.copytree(MANIFESTS, scratch / "base")
        (scratch / "kustomization.yaml").write_text(json.dumps({
            "resources": ["base"], "images": [{"name": "localhost/cloison", "newTag": "test"}],
            "patches": [{"target": {"kind": "Deployment"}, "patch": patch}]}))
        run("kubectl", "create", "namespace", "sandboxes")
        kubectl("create", "secret", "generic", "cloison", f"--from-literal=key={KEY}",
                f"--from-literal=peer-key={secrets.token_hex(32)}", f"--from-literal=registry={REGISTRY}/shared")
        kubectl("apply", "--kustomize", scratch)
        yield kubectl("get", "service", "cloison", "-o", "jsonpath={.spec.clusterIP}")
    finally:
        print((scratch / "log").read_text()[-2000:], flush=True)
        subprocess.run("kubectl -n sandboxes describe pods | tail -n 20; kubectl -n sandboxes logs -l app.kubernetes.io/name=cloison --tail 30",
                       shell=True, check=False)
        # The pods stop while the registry is there.
        stopped = subprocess.run("kubectl -n sandboxes delete deployment cloison --cascade=foreground --timeout=60s".split(), check=False)
        for daemon in daemons:
            daemon.kill()
            daemon.wait()
        assert stopped.returncode == 0


def test_a_paused_sandbox_and_a_snapshot_outlive_a_pod_that_is_killed(service):
    lost, survivor = settled_pods()
    [paused, running] = [working(lost["status"]["podIP"], "base") for _ in range(2)]
    for host in [service, survivor["status"]["podIP"]]:
        assert shell(host, running, CHECK) == running["sandboxID"]
    call(service, "POST", f"/sandboxes/{running['sandboxID']}/snapshots", 201, name="saved")
    call(service, "POST", f"/sandboxes/{paused['sandboxID']}/pause", 204)

    # It gets no chance to hand anything over, and its disk goes with the pod.
    container = lost["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    run("ctr", "-n", "k8s.io", "task", "kill", "--all", "--signal", "KILL", container)
    kubectl("delete", "pod", lost["metadata"]["name"])
    settled_pods()

    eventually(lambda: [it["sandboxID"] for it in call(service, "GET", "/v2/sandboxes", 200)] == [paused["sandboxID"]])
    call(service, "GET", f"/sandboxes/{running['sandboxID']}", 404)
    call(service, "POST", f"/sandboxes/{paused['sandboxID']}/connect", 201)
    assert shell(service, paused, CHECK) == paused["sandboxID"]
    clone = call(service, "POST", "/sandboxes", 201, templateID="saved")
    assert shell(service, clone, CHECK) == running["sandboxID"]
    for sandbox in [paused, clone]:
        call(service, "DELETE", f"/sandboxes/{sandbox['sandboxID']}", 204)


def test_running_sandboxes_outlive_a_rolling_update(service):
    before = settled_pods()
    sandboxes = [working(pod["status"]["podIP"], "base") for pod in before]
    statuses, is_over = [], threading.Event()

    def watch():
        while not is_over.wait(0.1):
            statuses.extend(send(service, "GET", f"/sandboxes/{it['sandboxID']}", None, {"X-API-Key": KEY})[0] for it in sandboxes)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        kubectl("rollout", "restart", "deployment/cloison")
        kubectl("rollout", "status", "deployment/cloison")
        kubectl("wait", "--for=delete", "--timeout=120s", *(f"pod/{pod['metadata']['name']}" for pod in before))
        settled_pods()
        assert watcher.is_alive()
    finally:
        is_over.set()
        watcher.join()
    print({status: statuses.count(status) for status in set(statuses)})
    # A client may be told to try again, but never that its sandbox has gone.
    assert 200 in statuses and set(statuses) <= {200, 503}
    for sandbox in sandboxes:
        assert shell(service, sandbox, CHECK) == sandbox["sandboxID"]
