"""Pods in the cluster that `cluster` has started. Each test runs under runc too, which checks what it expects."""

import json
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

TIME_LIMIT = 120
FOREVER = "trap 'exit 0' TERM; sleep 10000 & wait"
SYSCTLS = {
    "kernel.shm_rmid_forced": "1",
    "net.ipv4.ip_local_port_range": "40000 41000",
    "net.ipv4.ip_local_reserved_ports": "40500",
    "net.ipv4.ip_unprivileged_port_start": "80",
    "net.ipv4.tcp_fin_timeout": "31",
    "net.ipv4.tcp_keepalive_intvl": "32",
    "net.ipv4.tcp_keepalive_probes": "3",
    "net.ipv4.tcp_keepalive_time": "340",
    "net.ipv4.tcp_rmem": "4096 65536 1048576",
    "net.ipv4.tcp_syncookies": "0",
    "net.ipv4.tcp_wmem": "4096 32768 1048576",
}


def kubectl(*arguments, text=None):
    done = subprocess.run(["kubectl", *arguments], input=text, capture_output=True, text=True, timeout=TIME_LIMIT)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def apply(kind, name, **rest):
    kubectl("apply", "-f", "-", text=json.dumps({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}} | rest))


def eventually(attempt):
    deadline = time.monotonic() + TIME_LIMIT
    while not (result := attempt()):
        assert time.monotonic() < deadline, kubectl("get", "events")
        time.sleep(0.3)
    return result


def fetch(address):
    with urllib.request.urlopen(f"http://{address}", timeout=10) as reply:
        return reply.read().decode().strip()


def container(name, script, mounts=(), **rest):
    image = {"image": "localhost/box:latest", "imagePullPolicy": "Never"}
    return {"name": name, "command": ["sh", "-ec", script], "volumeMounts": list(mounts)} | image | rest


def at(name, path=None, **rest):
    return {"name": name, "mountPath": path or f"/{name}"} | rest


class Pod:
    def __init__(self, runtime, name, **spec):
        self.runtime, self.name = runtime, f"{name}-{runtime}"
        chosen = {"runtimeClassName": "cloison"} if runtime == "cloison" else {}
        metadata = {"name": self.name, "labels": {"app": self.name}}
        apply("Pod", self.name, metadata=metadata, spec={"dnsPolicy": "Default"} | chosen | spec)

    def status(self):
        return json.loads(kubectl("get", "pod", self.name, "-o", "json"))["status"]

    def status_of(self, name):
        return next((it for it in self.status().get("containerStatuses", []) if it["name"] == name), {})

    def ended(self, name):
        return eventually(lambda: self.status_of(name).get("state", {}).get("terminated"))

    def run(self, script, name="app", text=None):
        return kubectl("exec", "-i", self.name, "-c", name, "--", "sh", "-ec", script, text=text or "")

    def wait_until_ready(self):
        eventually(lambda: any(it["type"] == "Ready" and it["status"] == "True" for it in self.conditions()))

    def conditions(self):
        return self.status().get("conditions", [])

    def delete(self):
        kubectl("delete", "pod", self.name)


@pytest.fixture(scope="module", params=["runc", "cloison"])
def runtime(request):
    return request.param


@pytest.fixture(scope="module")
def host_path(runtime):
    return Path(tempfile.mkdtemp(dir="/var/lib"))


@pytest.fixture(scope="module")
def pod(runtime, host_path):
    script = (Path(__file__).parent.parent / "guests/shared_socket.py").read_text()
    apply("ConfigMap", runtime, data={"talk.py": script, "colour": "red"})
    apply("Secret", runtime, stringData={"word": "decoy"})
    (host_path / "inner").mkdir()
    common = [at("shared"), at("config"), at("usr", readOnly=True)]
    quick = {"periodSeconds": 1, "timeoutSeconds": 20}
    app = container(
        "app",
        f"echo out; echo error >&2; httpd -p 8080 -h /shared; {FOREVER}",
        [
            *common,
            at("secret"),
            at("memory"),
            at("config", "/etc/colour", subPath="colour"),
            at("host", mountPropagation="HostToContainer"),
        ],
        startupProbe={"tcpSocket": {"port": 8080}, "failureThreshold": 100} | quick,
        readinessProbe={"httpGet": {"port": 8080, "path": "/page"}} | quick,
        livenessProbe={"exec": {"command": ["test", "-e", "/shared/page"]}, "periodSeconds": 5, "timeoutSeconds": 20},
        resources={"requests": {"memory": "64Mi", "cpu": "10m"}, "limits": {"memory": "256Mi", "cpu": "1500m"}},
        securityContext={"runAsUser": 1000, "runAsGroup": 2000, "readOnlyRootFilesystem": True},
    )
    sidecar = container(
        "sidecar",
        f"/usr/bin/python3 /config/talk.py server /shared & httpd -p 127.0.0.1:9090 -h /seed; {FOREVER}",
        common,
        restartPolicy="Always",
        startupProbe={"exec": {"command": ["test", "-S", "/shared/echo"]}, "failureThreshold": 100} | quick,
    )
    sysctls = [{"name": name, "value": value} for name, value in SYSCTLS.items()]
    made = Pod(
        runtime,
        "web",
        initContainers=[container("init", "echo prepared >/shared/page", [at("shared")]), sidecar],
        containers=[app],
        securityContext={"sysctls": sysctls, "seccompProfile": {"type": "RuntimeDefault"}},
        volumes=[
            {"name": "shared", "emptyDir": {}},
            {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
            {"name": "config", "configMap": {"name": runtime}},
            {"name": "secret", "secret": {"secretName": runtime}},
            {"name": "usr", "hostPath": {"path": "/usr"}},
            {"name": "host", "hostPath": {"path": str(host_path)}},
        ],
    )
    host_path.chmod(0o755)
    made.wait_until_ready()
    yield made
    made.delete()


def test_each_container_has_the_kernel_of_its_runtime(pod):
    for name in "app", "sidecar":
        assert pod.run("uname -r", name).endswith("-cloison") == (pod.runtime == "cloison")
        assert pod.run("hostname", name) == pod.name


def test_readiness_follows_its_probe(pod):
    pod.run("chmod 600 /shared/page", "sidecar")
    eventually(lambda: not pod.status_of("app")["ready"])
    pod.run("chmod 644 /shared/page", "sidecar")
    pod.wait_until_ready()


def test_logs(pod):
    assert sorted(kubectl("logs", pod.name, "-c", "app").split()) == ["error", "out"]


def test_exec(pod):
    assert pod.run("cat; id -u; id -g", text="typed\n").split() == ["typed", "1000", "2000"]
    assert subprocess.run(["kubectl", "exec", pod.name, "-c", "app", "--", "sh", "-c", "exit 7"]).returncode == 7
    terminal = [Path(__file__).parent.parent / "engines/terminal.py", "kubectl", "exec", "-qit", pod.name, "--", "tty"]
    assert b"/dev/pts/" in subprocess.check_output(["python3", *terminal], timeout=TIME_LIMIT)


def test_port_forward(pod):
    with subprocess.Popen(["kubectl", "port-forward", pod.name, ":9090"], stdout=subprocess.PIPE, text=True) as forward:
        try:
            assert fetch(forward.stdout.readline().split()[2] + "/file") == "sown"
        finally:
            forward.kill()


def test_a_service_leads_to_the_pod(pod):
    apply("Service", pod.name, spec={"selector": {"app": pod.name}, "ports": [{"port": 80, "targetPort": 8080}]})
    address = kubectl("get", "service", pod.name, "-o", "jsonpath={.spec.clusterIP}")
    eventually(lambda: f"{pod.name} ->" in subprocess.check_output(["iptables-save"], text=True))
    assert fetch(f"{address}/page") == "prepared"
    assert pod.run(f"wget -qO- {address}/page", "sidecar") == "prepared"


def test_a_sidecar_shares_localhost(pod):
    assert pod.run("wget -qO- 127.0.0.1:9090/file") == "sown"
    assert pod.run("wget -qO- 127.0.0.1:8080/page", "sidecar") == "prepared"


def test_a_sidecar_shares_a_unix_socket(pod):
    assert pod.run("/usr/bin/python3 /config/talk.py client /shared").splitlines() == [
        "ECONNREFUSED ECONNREFUSED ECONNREFUSED",
        "EADDRINUSE 0o140777",
        "0 0 0 sees 0 1000 2000 True",
        "EISCONN EAGAIN",
        "True EPIPE",
        "True",
    ]


def test_volumes(pod):
    assert pod.run("cat /secret/word /etc/colour") == "decoyred"
    assert pod.run("cat /var/run/secrets/kubernetes.io/serviceaccount/namespace") == "default"
    assert pod.run("for it in /new /config/new /usr/new; do ! touch $it; done 2>&1").count("Read-only") == 3
    assert "No space" in pod.run("! dd if=/dev/zero of=/memory/full bs=1M count=2 2>&1")
    pod.run("echo written >/shared/note; echo mapped >/dev/shm/note")
    assert pod.run("cat /shared/note /dev/shm/note", "sidecar").split() == ["written", "mapped"]


def test_a_config_map_changes_in_place(pod):
    assert pod.run("cat /config/colour") == "red"
    kubectl("patch", "configmap", pod.runtime, "-p", '{"data": {"colour": "blue"}}')
    eventually(lambda: pod.run("cat /config/colour") == "blue")


def test_the_hosts_mounts_propagate(pod, host_path):
    assert pod.run("ls /host/inner") == ""
    subprocess.run(["mount", "--bind", "/usr/lib/cni", host_path / "inner"], check=True)
    assert "bridge" in pod.run("ls /host/inner")
    subprocess.run(["umount", host_path / "inner"], check=True)
    assert pod.run("ls /host/inner") == ""


def test_the_pods_sysctls_reach_its_containers(pod):
    shown = pod.run("cd /proc/sys; cat " + " ".join(name.replace(".", "/") for name in SYSCTLS))
    assert shown.replace("\t", " ").splitlines() == list(SYSCTLS.values())


def test_limits_are_set_and_use_is_measured(pod):
    script = "cd /sys/fs/cgroup; cat memory.max cpu.max || cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"
    assert pod.run(script).split()[:2] == [str(256 << 20), "150000"]

    def measured():
        pods = json.loads(kubectl("get", "--raw", "/api/v1/nodes/node/proxy/stats/summary"))["pods"]
        ours = [it for found in pods if found["podRef"]["name"] == pod.name for it in found.get("containers") or []]
        return ours and all(it.get("memory", {}).get("workingSetBytes") for it in ours)

    eventually(measured)


def test_guests_have_the_oom_score_of_their_pod(pod):
    wanted = pod.run("cat /proc/1/oom_score_adj")
    container_id = pod.status_of("app")["containerID"].split("/")[-1]
    tasks = subprocess.check_output(["ctr", "-n", "k8s.io", "task", "ps", container_id], text=True).splitlines()
    assert 0 < int(wanted) < 1000
    assert Path(f"/proc/{tasks[1].split()[0]}/oom_score_adj").read_text().strip() == wanted


def test_how_containers_end(runtime):
    limited = {"limits": {"memory": "64Mi"}}
    ending = Pod(
        runtime,
        "ending",
        restartPolicy="Never",
        containers=[
            container("glutton", "exec dd if=/dev/zero of=/dev/null bs=300M count=1", resources=limited),
            container("failing", "echo why >/dev/termination-log; exit 3"),
            container("dead", FOREVER, livenessProbe={"exec": {"command": ["false"]}, "periodSeconds": 1}),
        ],
    )
    assert ending.ended("glutton")["reason"] == "OOMKilled"
    assert [ending.ended("failing")[key] for key in ("exitCode", "message")] == [3, "why\n"]
    assert ending.ended("dead")["exitCode"] == 0
    ending.delete()
