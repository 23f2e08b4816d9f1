//! Debian's dockerd and Podman inside a sandbox.

use crate::harness::*;
use std::time::Duration;

/// Makes /tmp/box.tar, a root file system of BusyBox. `run` starts a container with `$engine`.
const PRELUDE: &str = r#"export PATH=/usr/sbin:/usr/bin
    mkdir -p /tmp/box/bin /tmp/box/tmp /tmp/context; cp /usr/bin/busybox /tmp/box/bin; /tmp/box/bin/busybox --install /tmp/box/bin
    tar -C /tmp/box -cf /tmp/box.tar .
    run() { $engine run "$@"; }
    same() { [ "$1" = "$2" ] || { echo "got '$1', not '$2'"; exit 1; }; }
    until_true() { for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done; "$@"; }"#;

const DOCKER: &str = "engine=docker
    dockerd >/tmp/dockerd.log 2>&1 &
    until_true docker info || { tail /tmp/dockerd.log; exit 1; }
    docker import /tmp/box.tar box >/dev/null";

const PODMAN: &str = "engine=podman; podman import -q /tmp/box.tar box >/dev/null";

/// What both engines must do.
const CONTAINERS: &str = r#"
    same "$(run --rm box sh -c 'grep ^Seccomp: /proc/self/status; cat /proc/self/cgroup')" "$(printf 'Seccomp:\t2\n0::/')"
    same "$(run --rm box sh -c 'exit 3'; echo $?)" 3
    same "$(run --rm -t box tty | tr -d '\r')" /dev/pts/0
    same "$(run --rm --init --user 1000 --read-only box sh -c 'echo $PPID $(id -u); touch /tmp/a 2>&- || echo no' | xargs)" '1 1000 no'
    same "$(run --rm --cap-add MKNOD box sh -c 'mknod /dev/mem c 1 1 && cat /dev/mem' 2>&1 | grep -c 'not permitted')" 1

    run -d --name web -v data:/data -v "$PWD:/work" -m 64m --cpus 0.5 --pids-limit 20 box sh -c '
        trap "exit 7" TERM; echo kept >/data/note; echo shared >/work/note; rm /bin/vi; mkdir /new
        while :; do echo >>/work/ticks; sleep 0.1; done' >/dev/null
    until_true test -s ticks
    same "$(cat note) $(run --rm -v data:/data box cat /data/note)" 'shared kept'
    same "$(run --rm -v "$PWD:/work:ro" box sh -c 'cat /work/note; touch /work/new 2>&- || echo no' | xargs)" 'shared no'
    same "$($engine exec web sh -c 'cd /sys/fs/cgroup; echo $(cat memory.max cpu.max pids.max)')" '67108864 50000 100000 20'
    same "$($engine diff web | grep -e vi -e new | sort | xargs)" 'A /new D /bin/vi'
    $engine stats --no-stream --format '{{.MemUsage}}' web | grep -E '^[1-9][0-9.]*[kKM]i?B / (64MiB|67.11MB)' >/dev/null
    $engine pause web >/dev/null; ticks=$(wc -l <ticks); sleep 0.5; same $(wc -l <ticks) $ticks
    $engine unpause web >/dev/null; has_ticked() { [ $(wc -l <ticks) -gt $ticks ]; }; until_true has_ticked
    same "$($engine exec web tail /dev/zero; echo $?)" 137
    $engine stop web >/dev/null; same "$($engine inspect -f '{{.State.ExitCode}}' web)" 7
    $engine rm web >/dev/null"#;

/// `build` must be set to a command.
const BUILD: &str = r#"
    cat >/tmp/context/Dockerfile <<-END
	FROM box AS first
	RUN mkdir -p /app/old && echo built >/app/result && touch /app/old/file
	FROM box
	COPY --from=first /app /app
	RUN rm -r /app/old /bin/vi && mkdir /app/old && mv /app/result /app/moved
	CMD cat /app/moved; find /app/old /bin/vi 2>&- || true
	END
    $build -q --no-cache -t built /tmp/context >/dev/null
    $engine save -o /tmp/built.tar built; $engine rmi built >/dev/null; $engine load -q -i /tmp/built.tar >/dev/null
    same "$(run --rm built | xargs)" 'built /app/old'; rm /tmp/built.tar"#;

/// A server with a published port, and a client of it.
const PORTS: &str = r#"
    run -d --name server -p 8080:80 box sh -c 'echo served >/tmp/page; exec httpd -f -h /tmp' >/dev/null
    until_true busybox wget -qO- 127.0.0.1:8080/page
    address=$($engine inspect -f '{{.NetworkSettings.IPAddress}}' server)
    same "$(run --rm box wget -qO- $address/page)" served
    $engine kill server >/dev/null"#;

const COMPOSE_FILE: &str = r#"
services:
  web:
    build: web
    ports: ["3000:80"]
    networks: [front, back]
    healthcheck: {test: wget -qO- localhost/page, interval: 1s}
    stop_signal: KILL
  store:
    image: box
    command: sh -c 'echo stored >/tmp/record; exec httpd -f -h /tmp'
    networks: [back]
    stop_signal: KILL
networks:
  front:
  back: {internal: true}
"#;

/// Its build fetches from outside the sandbox, and it serves that with what it fetches from the other service by name.
const WEB_DOCKERFILE: &str = "FROM box
RUN wget -qO /fetched allowed.test/outside
CMD until wget -qO /tmp/record store/record; do sleep 0.1; done; cat /fetched /tmp/record >/tmp/page; exec httpd -f -h /tmp";

fn as_root(scene: &Scene, flags: &[&str], parts: &[&str]) {
    let script = [&[PRELUDE], parts, &["echo done"]].concat().join("\n");
    let mut command = scene.cloison(&[&["do", "--user", "0"], flags, &["bash", "-ec", &script]].concat());
    assert_eq!(Running::start_within(Duration::from_secs(300), &mut command).finish().output(), "done");
}

test!(docker_runs_containers, |scene| {
    let info = "same \"$(docker info -f '{{.Driver}} {{.CgroupVersion}}')\" 'overlay2 2'";
    as_root(scene, &[], &[DOCKER, info, CONTAINERS, PORTS]);
});

seccomp_test!(docker_builds_images, |scene| {
    let (classic, buildkit) = ("build='docker build'", "build='env DOCKER_BUILDKIT=1 docker build'");
    as_root(scene, &[], &[DOCKER, classic, BUILD, buildkit, BUILD]);
});

seccomp_test!(podman_runs_containers_and_builds_images, |scene| {
    let info = "same \"$(podman info -f '{{.Store.GraphDriverName}}')\" overlay; build='podman build'";
    as_root(scene, &[], &[PODMAN, info, CONTAINERS, PORTS, BUILD]);
});

// The engines are the host's, and their data is on the image's disk.
seccomp_test!(both_engines_keep_overlays_in_the_layer_over_an_image, |scene| {
    let links =
        "for it in bin lib lib64 sbin; do /busybox ln -s usr/$it /$it; done; /busybox mkdir -p /tmp /var/tmp";
    let user = "echo root:x:0:0::/root:/bin/sh >/etc/passwd";
    scene.make_directory("base");
    scene.write_program("base/busybox", std::fs::read("/usr/bin/busybox").unwrap());
    scene.write(
        "base/Dockerfile",
        format!("FROM scratch\nCOPY busybox /\nRUN [\"/busybox\", \"sh\", \"-c\", \"{links}; {user}\"]"),
    );
    scene.run(&["build", "--tag", "base", "base"]).output();
    let check = "same \"$(run --rm box grep -c '^overlay / ' /proc/mounts)\" 1";
    let flags = ["--image", "base", "--ro", "/usr", "--ro", "/etc/containers", "--ro", "/etc/alternatives"];
    as_root(scene, &flags, &[DOCKER, check, PODMAN, check]);
});

seccomp_test!(dockerd_and_its_containers_survive_a_snapshot, |scene| {
    let start = "run -d --name busy --pids-limit 9 box sh -c 'echo saved >/note; rm /bin/vi; exec sleep 999'
        docker network create own; run -d --name web --network own box sh -c 'echo served >/tmp/page; exec httpd -f -h /tmp'
        until_true run --rm --network own box wget -qO- web/page
        run -d --name paused box sleep 999; docker pause paused; until_true docker exec busy test ! -e /bin/vi";
    let check =
        "docker exec busy cat /note /sys/fs/cgroup/pids.max; docker unpause paused; docker rm -f busy paused
        docker run --rm --network own box wget -qO- web/page";
    scene.write("start", [PRELUDE, DOCKER, start].join("\n"));
    scene.write("check", format!("export PATH=/usr/bin\n{check}"));
    let script = "cloison do --user 0 --detach --name base >&2; cloison exec base -- bash -e start >&2
        cloison snapshot save base ready >&2; cloison do --from ready --workspace . -- bash -e check";
    assert_eq!(scene.host_shell(script).output(), "saved\n9\npaused\nbusy\npaused\nserved");
});

seccomp_test!(compose_runs_two_services_within_the_sandboxs_rules, |scene| {
    scene.make_directory("web");
    scene.write("compose.yaml", COMPOSE_FILE);
    scene.write("web/Dockerfile", WEB_DOCKERFILE);
    let guest = r#"compose() { /compose/bin/docker-compose --project-name project "$@"; }
        compose up --detach --wait >&2
        reaches() { compose exec -T $1 timeout 3 wget -qO- $2/outside >/dev/null && echo yes || echo no; }
        same "$(reaches web allowed.test) $(reaches web other.test) $(reaches web 192.0.2.11)" 'yes no no'
        same $(reaches store 192.0.2.10) no
        touch ready; until_true test -e over; compose down >&2"#;
    scene.write("guest", [PRELUDE, DOCKER, guest].join("\n"));
    scene.write(
        "../host",
        r#"PATH=$PATH:/usr/sbin; ip link set lo up; ip address add 192.0.2.10 dev lo; ip address add 192.0.2.11 dev lo
        echo 192.0.2.10 allowed.test other.test >../hosts; mount --bind ../hosts /etc/hosts
        echo fetched >outside; busybox httpd
        "$@" do --user 0 --ro /var/tmp/cloison-compose:/compose --allow-host allowed.test --publish 8000:3000 bash -e guest &
        until [ -e ready ]; do kill -0 $!; sleep 0.1; done
        busybox wget -qO- 127.0.0.1:8000/page; touch over; wait $!"#,
    );
    let mut command = scene.host("unshare");
    command.args((scene.uid != 0).then_some("--map-root-user"));
    command.args(["--net", "--pid", "--mount-proc", "--kill-child", "sh", "-e", "../host"]);
    command.arg(&scene.binary).args(["--platform", scene.platform, "--root", "../state"]);
    let outcome = Running::start_within(Duration::from_secs(300), &mut command).finish();
    assert!(outcome.stderr.contains("refused to look up other.test"), "{outcome:#?}");
    assert_eq!(outcome.output(), "fetched\nstored");
});
