"""pod.py HANDLER CGROUP: makes a pod through containerd's CRI, as a kubelet would, and prints what its members see.

A message is a list of pairs of a field's number and its value.
"""

import subprocess
import sys
import time


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(message):
    encoded = b""
    for field, value in message:
        if isinstance(value, int):
            encoded += varint(field << 3) + varint(value)
        else:
            value = encode(value) if isinstance(value, list) else value.encode()
            encoded += varint(field << 3 | 2) + varint(len(value)) + value
    return encoded


def decode(encoded):
    rest, fields = iter(encoded), {}

    def number(first):
        return first if first < 128 else first & 127 | number(next(rest)) << 7

    for first in rest:
        key, value = number(first), number(next(rest))
        fields[key >> 3] = bytes(next(rest) for _ in range(value)) if key & 7 == 2 else value
    return fields


def call(method, *message):
    body = encode(message)
    command = "curl -sS --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock -D /dev/stderr"
    command += f" -H content-type:application/grpc --data-binary @- localhost/runtime.v1.RuntimeService/{method}"
    framed = b"\0" + len(body).to_bytes(4) + body
    done = subprocess.run(command.split(), input=framed, capture_output=True, check=False)
    assert b"grpc-status: 0" in done.stderr, (method, done.stderr)
    return decode(done.stdout[5:])


def start(name, script, resources=()):
    linux = [(1, list(resources)), (2, [(3, OWN_PIDS)])]
    config = [(1, [(1, name)]), (2, [(1, "localhost/box:latest")]), (3, "sh"), (3, "-c"), (3, script), (15, linux)]
    container = call("CreateContainer", (1, pod), (2, config), (3, POD))[1].decode()
    call("StartContainer", (1, container))
    return container


def execute(container, script):
    result = call("ExecSync", (1, container), (2, "sh"), (2, "-c"), (2, script), (3, 60))
    print((result.get(1, b"") + result.get(2, b"")).decode().strip(), result.get(3, 0))


OWN_PIDS = [(2, 1)]
EXITED = 2
POD = [(1, [(1, "pod"), (2, "uid"), (3, "default")]), (2, "ours"), (8, [(1, sys.argv[2]), (2, [(1, OWN_PIDS)])])]

pod = call("RunPodSandbox", (1, POD), (2, sys.argv[1]))[1].decode()
server = start("server", "echo served >/tmp/page; echo shared >/dev/shm/file; exec httpd -f -p 127.0.0.1:80 -h /tmp")
client = start("client", "exec sleep 1000")
execute(client, "until wget -qO- localhost/page 2>/dev/null; do sleep 0.05; done")
execute(client, 'echo $(hostname) $(cat /dev/shm/file) $(ip -o -4 address show eth0 | grep -o "inet 10.88"); exit 3')
stats = decode(call("ContainerStats", (1, server))[1])
print("measured", [decode(decode(stats[kind])[2])[1] > 0 for kind in (2, 3)])
glutton = start("glutton", "exec dd if=/dev/zero of=/dev/null bs=200M count=1", [(4, 48 << 20)])
while (status := decode(call("ContainerStatus", (1, glutton))[1])).get(3) != EXITED:
    time.sleep(0.05)
print("killed", status[7])
call("StopPodSandbox", (1, pod))
call("RemovePodSandbox", (1, pod))
