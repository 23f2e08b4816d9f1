# What each case can use.
image=docker-archive:/opt/tests/image.tar
# The flag for the caller's own systemd.
if ((EUID)); then manager=--user; else manager=--system; fi
# A guest's command that takes memory until it is killed.
hog='dd if=/dev/zero of=/dev/null bs=1G count=1'

skip() {
  echo "$*"
  exit 77
}

await() {
  local deadline=$((SECONDS + 90))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "never: $*" >&2; return 1; }
    sleep 0.2
  done
}

not() { ! "$@"; }

# Runs a command when the case ends, before those that were given earlier.
defer() {
  deferred="{ $*; } >/dev/null 2>&1 || true; ${deferred-}"
  trap 'eval "$deferred"' EXIT
}

# cgroup_of PID
cgroup_of() { echo "/sys/fs/cgroup$(cut -d: -f3 "/proc/$1/cgroup")"; }

pid_of() { cloison state "$1" | jq .pid; }

# Starts a detached sandbox named box.
keep() {
  defer cloison delete --force box
  cloison do --detach --name box "$@" >/dev/null
}

# Writes a config.json that runs sleep, and changes it with a jq filter.
bundle() {
  cp -a /opt/tests/rootfs .
  cloison spec
  jq '.process |= (.terminal = false | .args = ["sleep", "1000"]) | '"$1" config.json >new.json
  mv new.json config.json
}

# Has systemd write the cgroup's files anew, and returns when it has.
reload() {
  systemctl $manager daemon-reload
  systemctl $manager set-property --runtime "${1##*/}" MemoryAccounting=yes
}

set_sysctl() {
  defer sudo sysctl "$1=$(sudo sysctl -n "$1")"
  sudo sysctl -q "$1=$2"
}

start_docker() {
  systemctl start docker
  docker image inspect localhost/box >/dev/null 2>&1 || docker load -qi /opt/tests/image.tar >/dev/null
}

# `docker run` with this machine's cloison.
inside() { docker run --rm -w /tmp -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro -e PATH=/usr/local/bin:/bin "$@"; }

load_into_podman() { podman image exists localhost/box || podman load -qi /opt/tests/image.tar >/dev/null; }

# Runs `do` and `doctor` after a command's words. Prints "works" if both say so, or the cause if both name the same.
verdict() {
  local errors report
  if errors=$("$@" cloison do true 2>&1); then
    report=$("$@" cloison doctor) && [[ $report != *FAILED* ]] && echo works && return
  else
    errors=${errors#cloison: }
    ! report=$("$@" cloison doctor) && [[ $report == *"seccomp  $errors"* ]] && echo "$errors" && return
  fi
  printf '%s\n' 'do and doctor disagree:' "$errors" "$report"
}

# The calls of a client of `cloison serve`, which need $key. `create` sets $id for `guest_file`.
url=http://127.0.0.1:49980
api() { curl -sS --fail-with-body -H "X-API-Key: $key" -H 'Content-Type: application/json' "$url$1" "${@:2}"; }
create() {
  api /sandboxes -d '{"templateID": "base", "timeout": 600, "secure": true}' >created || { cat created; return 1; }
  id=$(jq -r .sandboxID created) token=$(jq -r .envdAccessToken created)
}
guest_file() {
  curl -sS -H "E2b-Sandbox-Id: $id" -H 'E2b-Sandbox-Port: 49983' -H "X-Access-Token: $token" "$url/files?path=$1" "${@:2}"
}

needs_systemd() { (($(systemctl --version | awk 'NR == 1 {print $2}') >= $1)) || skip "it needs systemd $1"; }

needs_packages() { compgen -G '/opt/tests/packages/*' >/dev/null || skip 'no packages were given'; }

# What the README shows first: a command changes a workspace under a review, and is kept from a file and the network.
main_job() {
  mkdir project
  echo secret >project/.env
  (
    cd project
    "$1" do --review --name job --hide .env -- sh -c 'echo 42 >answer; cat .env; getent hosts example.com; :' 2>&1 |
      grep -o 'refused to [a-z]*'
    ls
    "$1" apply job >/dev/null
    cat answer
  )
}
