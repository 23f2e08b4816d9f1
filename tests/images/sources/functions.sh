# What the scripts of these tests call. Each runs in namespaces of its own, whose network is only loopback.
set -o pipefail
umask 022
chmod 755 "$HOME" .
install -d -o 23456 home
cp "$HOME/image.tar" box.tar
store=home/.local/share/cloison/images

as_user() { setpriv --reuid 23456 --regid 23456 --clear-groups env HOME="$PWD/home" "$@"; }
ours() { as_user cloison "$@"; }
forget() { ours image prune --all >/dev/null; }
login() { echo secret | quietly env DOCKER_CONFIG=home/.docker docker login -u user --password-stdin "$1"; chown -R 23456 home; }

quietly() { "$@" >log 2>&1 || { tail -n 20 log; return 1; }; }
background() { setsid "$@" >>background.log 2>&1 & }
same() { [[ $1 == "${2-}" ]] || { echo "$1 is not ${2-}"; return 1; }; }
refused() { ! "${@:2}" >log 2>&1 && grep -q "$1" log || { echo "no '$1' from ${*:2}: $(<log)"; return 1; }; }

# registry PORT [SETTING [HTTP_SETTING]]. All of them share their storage.
registry() {
  printf '%s\n' 'version: 0.1' 'storage: {filesystem: {rootdirectory: registry}}' "${2-}" \
    "http: {addr: ':$1', ${3-}}" >"registry-$1.yml"
  background docker-registry serve "registry-$1.yml"
  await curl -s "localhost:$1"
}

# Makes ca.crt, server.crt and server.key.
certificate() {
  quietly openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=authority -keyout ca.key -out ca.crt
  quietly openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=server -keyout server.key -out server.crt \
    -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE \
    -addext subjectAltName=DNS:registry.test,DNS:proxied.test,DNS:localhost
  chmod a+r server.key
}

# build_with docker|buildah NAME: layers with owners, links, whiteouts and a replaced directory.
build_with() {
  mkdir context
  cp "$HOME/image/layer.tar" context
  cat >context/Dockerfile <<'END'
FROM scratch
ADD layer.tar /
RUN mkdir -p /a/stale /b /c && echo old >/a/file && touch /secret /b/stale && chown -R 7:8 /a && chmod 4711 /a/file
RUN rm -r /secret /a/stale /b /c && mkdir /b && echo new >/b/file && ln /b/file /hard && ln -s b/file /c && mkfifo /fifo
RUN touch "/$(printf %0200d 0)" && dd if=/bin/busybox of=/sparse bs=4096 seek=900 count=3 && chown 100000:9 /sparse
CMD ["cat", "/c"]
END
  case $1 in
    docker) quietly docker build -t "$2" context ;;
    buildah) quietly buildah bud --layers --isolation chroot -t "$2" context ;;
  esac
}

# Gives Docker the image `base`: the Debian in $debian, which takes its packages from a server on loopback.
debian_base() {
  background python3 -m http.server -b 127.0.0.1 -d "$debian/packages" 8080
  quietly docker import "$debian/base.tar" debian
  printf '%s\n' 'FROM debian' 'RUN echo "deb [trusted=yes] http://127.0.0.1:8080 ./" >/etc/apt/sources.list' |
    quietly docker build -t base -
  await curl -f 127.0.0.1:8080/Packages
}

# A line for each file's type, mode, owners and target, and more for a regular file's links, time and contents. It leaves out what an engine adds.
describe() (
  cd "$1"
  list() { find . -mindepth 1 -regextype egrep -regex './(dev|proc|sys|run|\.dockerenv|etc/(hosts|hostname|resolv.conf|mtab))' -prune -o "$@"; }
  list -printf '%p %y %m %U:%G %l\n' | sort
  list -type f -printf '%p %n %Ts\n' -exec sha256sum {} + | sort
)

docker_tree() { rm -rf tree; mkdir tree; docker export "$(docker create "$1" none)" | tar -xp --numeric-owner -C tree; describe tree; }
mounted_tree() { describe "$(podman image mount "$1")"; podman image unmount "$1" >/dev/null; }

# erofs-utils checks the index and Linux mounts it, so this relies on no reader of ours. It needs Linux 6.12.
our_tree() {
  local index blobs
  read -r index blobs < <(ours image inspect "$1" | python3 -c 'import json, sys
store, image = sys.argv[1], json.load(sys.stdin)["id"][7:]
summary = json.load(open(f"{store}/images/{image}/summary.json"))
print(store + "/indexes/" + summary["index"][7:], *(f"{store}/layers/{layer[7:]}/blob" for layer in summary["layers"]))' $store)
  quietly fsck.erofs --extract $(printf -- '--device=%s ' $blobs) "$index"
  mkdir -p mounted
  # mount(8) would put a loop device in between.
  python3 -c 'import ctypes, os, sys
index, options = map(os.fsencode, sys.argv[1:])
assert ctypes.CDLL(None).mount(index, b"mounted", b"erofs", os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV, options) == 0' \
    "$index" "$(printf 'device=%s,' $blobs)"
  describe mounted
  umount mounted
}
