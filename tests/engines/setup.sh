# shellcheck shell=bash
# Functions for the first process of new namespaces. They work in the current directory, which `scratch` names.

await() {
  local deadline=$((SECONDS + 60))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "never: $*" >&2; return 1; }
    sleep 0.05
  done
}

# The host's own engines, networks and name servers stay out of reach.
isolate() {
  ip link set lo up
  mkdir sys work bin
  for private in /run /var/{cache,lib,log} /dev/shm; do
    mkdir -p "private$private"
    chmod --reference="$private" "private$private"
    mount --bind "private$private" "$private"
  done
  # Docker and Podman write to /etc.
  cp -a /etc private
  rm -f private/etc/resolv.conf
  echo 'nameserver 127.0.0.1' >private/etc/resolv.conf
  mount --bind private/etc /etc
  mount -t sysfs sysfs sys
  mount --rbind /sys/fs/cgroup sys/fs/cgroup
  mount --move sys /sys
}

make_image() {
  mkdir -p image/root/{bin,etc,root,tmp,seed}
  cd image
  # With the host's /usr as a volume, its programs run too.
  ln -s usr/lib usr/lib64 root
  cp /bin/busybox root/bin
  root/bin/busybox --list | grep -vx busybox | (cd root/bin && xargs -I{} ./busybox ln -s busybox {})
  chmod 1777 root/tmp
  echo sown >root/seed/file
  printf '%s\n' root:x:0:0::/root:/bin/sh nobody:x:65534:65534::/tmp:/bin/false >root/etc/passwd
  printf '%s\n' root:x:0: nogroup:x:65534: >root/etc/group
  tar -C root -cf layer.tar .
  echo '{"architecture": "amd64", "os": "linux", "config": {"Cmd": ["sleep", "1000"], "Env": ["PATH=/bin"]},
    "rootfs": {"type": "layers", "diff_ids": ["sha256:'"$(sha256sum layer.tar | cut -c-64)"'"]}}' >config.json
  echo '[{"Config": "config.json", "RepoTags": ["localhost/box:latest"], "Layers": ["layer.tar"]}]' >manifest.json
  tar -cf ../image.tar manifest.json config.json layer.tar
  cd ..
}

start_containerd() {
  mkdir cni
  echo '{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods0", "isDefaultGateway": true,
    "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}]}' >cni/pods.conflist
  cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/box:latest"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$scratch/cni"}
END
  cloison install containerd --config containerd.toml >/dev/null
  containerd --config containerd.toml >containerd.log 2>&1 &
  await ctr version
}
