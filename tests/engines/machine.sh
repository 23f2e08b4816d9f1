#!/bin/bash
# machine.sh ENGINE RUNTIME CLOISON: as the first process of new namespaces, starts an engine in the current
# directory, prints "ready", and lives until its input ends. Scripts source the file `environment`.
set -euo pipefail
engine=$1 runtime=$2 cloison=$3
scripts=$(dirname "$0") scratch=$PWD cgroup=/${PWD##*/}
. "$scripts/setup.sh"

start_docker() {
  # dockerd would raise the host's limits on keys.
  mount --bind -o ro /proc/sys/kernel/keys /proc/sys/kernel/keys
  start_containerd
  # Checkpoints are experimental.
  echo '{"experimental": true}' >daemon.json
  cloison install docker --config daemon.json >/dev/null
  dockerd --config-file daemon.json --containerd /run/containerd/containerd.sock --default-runtime "$runtime" \
    --cgroup-parent "$cgroup" --exec-opt native.cgroupdriver=cgroupfs --dns 127.0.0.1 >dockerd.log 2>&1 &
  await docker version
  docker load -qi image.tar >/dev/null
  docker tag localhost/box box
}

start_podman() {
  cat >containers.conf <<END
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "$(type -P "$runtime")"
END
  podman load -qi image.tar >/dev/null
}

# For scripts that need only the namespaces.
start_nothing() { :; }

# Removes what a script left.
tidy() {
  case $engine in
    docker) docker ps -aq | xargs -r docker rm -f ;;
    podman) podman pod rm -aft0; podman rm -aft0 ;;
    containerd) ctr task ls -q | xargs -r ctr task rm -f; ctr container ls -q | xargs -r ctr container rm ;;
  esac >/dev/null 2>&1 || true
}

traces() {
  ps -eo comm= | grep -E 'cloison|containerd-shim|conmon|runc|^exe|^[0-9]+$'
  findmnt -rno TARGET | grep -E 'rootfs|merged'
  find /sys/fs/cgroup{,/*}"$cgroup" -mindepth 1 -type d ! -name conmon ! -regex '.*/[0-9a-f]*/pod' 2>/dev/null
  find /run -name state.json -o -name supervisor.sock -o -name state.new
}

# Lists processes, mounts, cgroups and state that are still there when they have had time to go.
leftovers() {
  is_clean() { [[ ! $(traces) ]]; }
  await is_clean 2>/dev/null || traces || true
}

# The arguments of `ctr run` for a container with this id.
choose() {
  case $runtime in
    shim) echo --runtime io.containerd.cloison.v1 ;;
    *) echo --runc-binary "$runtime" ;;
  esac
  echo --cgroup "$cgroup/$1" localhost/box:latest "$1"
}

# Runs a command on a terminal of 30 rows and 100 columns, which gets no input.
on_terminal() {
  python3 "$scripts/terminal.py" "$@"
}

# For a guest's shell. The size reaches it only after it has started.
once_sized='until [ "$(stty size 2>&1)" = "30 100" ]; do sleep 0.05; done'

isolate
make_image
cp "$cloison" bin
[[ $runtime != shim ]] || cp "$(dirname "$cloison")/containerd-shim-cloison-v1" bin
export PATH=$scratch/bin:$PATH HOME=$scratch DOCKER_BUILDKIT=0 CONTAINERS_CONF=$scratch/containers.conf
if ! "start_$engine"; then
  tail ./*.log >&2
  exit 1
fi
if [[ $engine == containerd ]]; then
  ctr image import image.tar >/dev/null
  ctr -n k8s.io image import image.tar >/dev/null
fi
{
  declare -p engine runtime scripts cgroup once_sized PATH HOME DOCKER_BUILDKIT CONTAINERS_CONF
  declare -f await tidy traces leftovers choose on_terminal
  echo "cd \$(mktemp -dp $scratch/work)"
} >environment
echo ready
read -r || true
