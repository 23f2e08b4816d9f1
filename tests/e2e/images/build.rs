//! `cloison build`. Each test has a network of its own, and every image that it names is in its store or on its loopback.

use super::layout::{Entry, Layer, TestImage};
use super::mock::Registry;
use super::programs;
use crate::harness::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};

/// Stores `base`, which has a shell and the user `app`.
fn store_base(scene: &Scene) {
    let tools = programs::layer(&["sh", "cat", "chown", "id", "mkdir", "rm", "sleep", "stat"]);
    let users = Layer::new()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:50::/home/app:/bin/sh\n")
        .file("etc/group", "root:x:0:\nstaff:x:50:\naudio:x:29:app\n");
    let data =
        users.with(Entry::file("data/owned", "o").owner(7, 8).mode(0o4711)).symlink("to-data", "/data");
    let image = TestImage::new([tools, data]).config(json!({"Env": ["PATH=/bin", "OLD=1"], "Cmd": ["id"]}));
    scene.run(&["image", "tag", &image.write_layout(scene, "../base"), "base"]).output();
}

fn build(scene: &Scene, flags: &str, dockerfile: &str) -> Outcome {
    scene.write("../Dockerfile", dockerfile);
    let start = ["build", "-t", "built", "-f", "../Dockerfile", "."];
    scene.run(&Vec::from_iter(start.into_iter().chain(flags.split_whitespace())))
}

#[track_caller]
fn inside(scene: &Scene, script: &str) -> String {
    scene.run(&["do", "--image", "built", "--no-workspace", "--entrypoint=", "sh", "-ec", script]).output()
}

fn text(mut file: impl std::io::Read) -> String {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap_or("binary".into())
}

/// Each file below a directory of the image, with its mode, its owner, and its target or its contents.
fn tree(scene: &Scene, directory: &str) -> Vec<String> {
    let script = "cloison do -d --name box --image built --no-workspace --entrypoint= >/dev/null";
    scene
        .host_shell(&format!(
            "{script}; cloison cp box:{directory}/. - >../tree.tar; cloison delete --force box"
        ))
        .output();
    let describe = |entry: std::io::Result<tar::Entry<_>>| {
        let entry = entry.unwrap();
        let (header, path) = (entry.header(), entry.path().unwrap().display().to_string());
        let start = format!(
            "{path} {:o} {}:{}",
            header.mode().unwrap(),
            header.uid().unwrap(),
            header.gid().unwrap()
        );
        let link = entry.link_name().unwrap().map(|target| format!("-> {}", target.display()));
        format!("{start} {}", link.unwrap_or_else(|| text(entry))).trim_end().into()
    };
    tar::Archive::new(std::fs::File::open(scene.path("../tree.tar")).unwrap())
        .entries()
        .unwrap()
        .map(describe)
        .collect()
}

fn configuration(scene: &Scene) -> Value {
    serde_json::from_str::<Value>(&scene.run(&["image", "inspect", "built"]).output()).unwrap()["config"]
        .take()
}

/// A letter for each step: `c` if it was cached.
#[track_caller]
fn cached(outcome: Outcome) -> String {
    assert_eq!(outcome.status, Some(0), "{outcome:#?}");
    outcome
        .stderr
        .split('[')
        .skip(1)
        .map(|step| if step.contains("\n  cached") { 'c' } else { '-' })
        .collect()
}

/// A test as an ordinary user, with the base in the store.
macro_rules! build_test {
    ($name:ident, $(ignore = $why:literal,)? |$scene:ident| $body:expr) => {
        #[test]
        $(#[ignore = $why])?
        fn $name() {
            Scene::as_ordinary_user("seccomp", |$scene| {
                store_base($scene);
                $body
            });
        }
    };
}

build_test!(commands_run_with_the_stages_variables_user_and_directory, |scene| {
    let dockerfile = r#"ARG IMAGE=base GLOBAL=g
FROM $IMAGE AS first
ARG GLOBAL GIVEN=default UNSET
ENV OLD=2 SEEN="$OLD ${UNSET:-none}"
RUN mkdir -m 700 /closed; mkdir /out && chown app /out && echo "$GLOBAL $GIVEN $SEEN ${IMAGE-unset} $http_proxy" >/out/variables; sleep 1000 &
FROM first AS unneeded
RUN exit 1
FROM first
USER app
WORKDIR /closed
RUN pwd >/out/start
WORKDIR /out
WORKDIR new
RUN ["sh", "-c", "echo $(id -u) $(id -G) $HOME $PWD >who"]
RUN cat >one <<A && cat <<-'B' >two
$OLD
A
	$OLD
	B
RUN <<END
#!/bin/sh -e
echo $0 >script
END
SHELL ["/bin/sh", "-uc"]
RUN <<END
echo $- >shell
rm one
END
"#;
    let outcome =
        build(scene, "--build-arg GIVEN=x --build-arg http_proxy=proxy.test --build-arg SPARE=1", dockerfile);
    assert!(outcome.stderr.contains("--build-arg SPARE is not used"), "{outcome:#?}");
    outcome.output();
    let expected = [
        "new/ 755 1000:50",
        "new/script 644 1000:50 /dev/pipes/script",
        "new/shell 644 1000:50 u",
        "new/two 644 1000:50 $OLD",
        "new/who 644 1000:50 1000 50 29 /home/app /out/new",
        "start 644 1000:50 /closed",
        "variables 644 0:0 g x 1 none unset proxy.test",
    ];
    assert_eq!(tree(scene, "/out"), expected);
    let whole = configuration(scene);
    assert_eq!(whole["config"]["Env"], json!(["PATH=/bin", "OLD=2", "SEEN=1 none"]));
    assert!(!whole.to_string().contains("proxy.test"));
});

build_test!(the_configuration_and_its_history_are_written, |scene| {
    let dockerfile = r#"FROM base
MAINTAINER Me <me@example.test>
LABEL "a b"="c \"d\"" e=$OLD
EXPOSE 80 5${OLD}-52/UDP
VOLUME ["/v 1"]
VOLUME /v2 /v$OLD
STOPSIGNAL SIGRTMIN+3
HEALTHCHECK --interval=1m30s --retries=2 CMD true $OLD
ENTRYPOINT echo $OLD
WORKDIR /data/../tmp
ONBUILD COPY <<END /triggered
$OLD
END
"#;
    build(scene, "--label e=flag --iidfile ../id -t second:name", dockerfile).output();
    let expected = json!({
        "Env": ["PATH=/bin", "OLD=1"],
        "Labels": {"a b": "c \"d\"", "e": "flag"},
        "ExposedPorts": {"80/tcp": {}, "51/udp": {}, "52/udp": {}},
        "Volumes": {"/v 1": {}, "/v2": {}, "/v1": {}},
        "StopSignal": "SIGRTMIN+3",
        "Healthcheck": {"Test": ["CMD-SHELL", "true $OLD"], "Interval": 90_000_000_000_u64, "Retries": 2},
        "Entrypoint": ["/bin/sh", "-c", "echo $OLD"],
        "WorkingDir": "/tmp",
        "OnBuild": ["COPY <<END /triggered\n$OLD\nEND"],
    });
    let whole = configuration(scene);
    assert_eq!((&whole["config"], &whole["author"]), (&expected, &json!("Me <me@example.test>")));
    let history = whole["history"].as_array().unwrap();
    assert_eq!((history.len(), history.iter().filter(|it| it["empty_layer"] == true).count()), (12, 10));
    assert_eq!(history[4]["created_by"], "EXPOSE 80 5${OLD}-52/UDP");
    let windows = format!("\u{feff}{}", dockerfile.replace('\n', "\r\n"));
    assert_eq!(build(scene, "--label e=flag", &windows).output(), scene.read("../id"));

    build(scene, "", "FROM second:name\nCMD [\"a\"]\nENTRYPOINT [\"b\"]").output();
    assert_eq!(inside(scene, "cat /triggered"), "1");
    let config = &configuration(scene)["config"];
    assert_eq!((&config["OnBuild"], &config["Cmd"]), (&Value::Null, &json!(["a"])));
});

build_test!(files_are_copied_from_the_context_a_stage_and_an_image, |scene| {
    scene
        .host_shell(
            r"umask 022; mkdir -p d/sub skipped/kept etc; for it in a.txt b.txt d/sub/f d/x.log skipped/no skipped/kept/yes etc/mine; do echo $it >$it; done
            chmod 750 d/sub; ln d/sub/f d/hard; ln -s /etc/passwd d/link; ln -s /etc/mine inward; ln -s ../../../a.txt upward
            printf '\357\273\277**/*.log\r\nskipped\r\n!skipped/*/yes\r\n' >.dockerignore
            tar -C d --owner=3 --group=4 -czf d.tgz sub; gzip -c a.txt >a.gz",
        )
        .output();
    let dockerfile = r#"FROM scratch AS first
COPY --chown=5 --chmod=u+x,go= a.txt /made/
FROM base
WORKDIR /out
COPY d dir
COPY --chown=app *.txt none* globbed/
COPY --chown=app:audio --chmod=640 --link ["a.txt", "new name"]
COPY inward upward skipped followed/
COPY --from=0 /m*/a.txt staged
COPY --from=base /to-data/ image
COPY <<one <<"two" ./
"$OLD"
one
$OLD
two
ADD d.tgz a.gz added/
COPY b.txt /to-data
COPY b.txt /etc/hostname
FROM scratch
COPY --from=1 /out /data /etc/hostname /out/
"#;
    build(scene, "", dockerfile).output();
    let expected = [
        "added/ 755 0:0",
        "added/a.gz 644 0:0 binary",
        "added/sub/ 750 3:4",
        "added/sub/f 644 3:4 d/sub/f",
        "b.txt 644 0:0 b.txt",
        "dir/ 755 0:0",
        "dir/hard 644 0:0 d/sub/f",
        "dir/link 777 0:0 -> /etc/passwd",
        "dir/sub/ 750 0:0",
        "dir/sub/f 644 0:0 -> dir/hard",
        "followed/ 755 0:0",
        "followed/inward 644 0:0 etc/mine",
        "followed/kept/ 755 0:0",
        "followed/kept/yes 644 0:0 skipped/kept/yes",
        "followed/upward 644 0:0 a.txt",
        "globbed/ 755 1000:50",
        "globbed/a.txt 644 1000:50 a.txt",
        "globbed/b.txt 644 1000:50 b.txt",
        "hostname 644 0:0 b.txt",
        "image/ 755 0:0",
        "image/owned 4711 7:8 o",
        "new name 640 1000:29 a.txt",
        "one 644 0:0 \"1\"",
        "owned 4711 7:8 o",
        "staged 700 5:5 a.txt",
        "two 644 0:0 $OLD",
    ];
    assert_eq!(tree(scene, "/out"), expected);
});

build_test!(copy_keeps_parents_and_leaves_out_what_is_excluded, |scene| {
    let files = "a.txt a.md x/b.txt x/b.md x/y/c.txt x/y/ignored.txt z/d.md";
    scene.host_shell(&format!("umask 022; mkdir -p x/y z; chmod 750 x; touch {files}")).output();
    scene.write(".dockerignore", "**/ignored.txt");
    let dockerfile = "FROM base
WORKDIR /out
COPY --parents x/y/c.txt a.md named
COPY --parents --exclude=x/y **/*.txt any/
COPY --parents ./x/./y pivot/
COPY --exclude=*.txt --exclude=*.md --exclude=!b.md x tree
COPY --exclude=*.md a.* files/";
    build(scene, "", dockerfile).output();
    let expected = "any/ any/a.txt any/x/ any/x/b.txt files/ files/a.txt named/ named/a.md named/x/ named/x/y/ \
        named/x/y/c.txt pivot/ pivot/y/ pivot/y/c.txt tree/ tree/b.md tree/y/ tree/y/c.txt";
    let tree = tree(scene, "/out");
    assert_eq!(Vec::from_iter(tree.iter().filter_map(|it| it.split(' ').next())).join(" "), expected);
    assert!(tree.contains(&"named/x/ 750 0:0".into()));
    scene.write("z/d.md", "is copied nowhere");
    assert_eq!(cached(build(scene, "", dockerfile)), "-cccccc");
    scene.write("x/b.txt", "changed");
    assert_eq!(cached(build(scene, "", dockerfile)), "-cc----");
});

build_test!(a_step_is_cached_until_what_it_reads_changes, |scene| {
    scene.write("file", "1");
    scene.write(".dockerignore", "ignored");
    let dockerfile = "FROM base AS first\nRUN echo $$ >/a\nCOPY . /context\nARG X\nRUN echo $X >/b\nFROM scratch\nCOPY --from=first /b /";
    let id = build(scene, "", dockerfile).output();
    scene.host_shell("touch -d 2001-01-01 file; touch ignored").output();
    let again = build(scene, "--build-arg HTTP_PROXY=proxy.test", dockerfile);
    assert_eq!(again.stdout.trim(), id);
    assert_eq!(cached(again), "-cc-c-c");
    assert_eq!(cached(build(scene, "--build-arg X=1", dockerfile)), "-cc----");
    for change in ["echo 2 >file", "chmod +x file", "mv file renamed"] {
        scene.host_shell(change).output();
        assert_eq!(cached(build(scene, "--target first", dockerfile)), "-c---", "{change}");
    }
    assert_eq!(cached(build(scene, "--no-cache --target first", dockerfile)), "-----");
    assert_eq!(scene.run(&["list", "-q"]).output(), "");
});

build_test!(a_step_runs_again_when_it_may_reach_other_hosts, |scene| {
    let dockerfile = "FROM base\nRUN --network=none : >/a\nRUN : >/b";
    for (flags, expected) in [
        ("", "---"),
        ("--allow-host 127.0.0.1:1", "-c-"),
        ("--allow-host 127.0.0.1:1 --allow-host 127.0.0.1:2", "-c-"),
        ("--allow-host 127.0.0.1:2 --allow-host 127.0.0.1:1", "-cc"),
        ("--network open", "-c-"),
        ("", "-cc"),
    ] {
        assert_eq!(cached(build(scene, flags, dockerfile)), expected, "{flags}");
    }
});

build_test!(mounts_are_in_no_layer_and_a_cache_keeps_its_owners, |scene| {
    scene.write("file", "bound");
    let fill = "FROM base
RUN --mount=type=cache,target=/var/cache/c,sharing=locked --mount=source=file,target=/in/file --mount=type=tmpfs,target=/scratch \
    --mount=type=bind,from=base,source=/data,target=/etc/d,rw \
    cd /var/cache/c && mkdir -pm 700 partial && chown 42:65534 partial && echo $N >>partial/count && \
    ! echo 2>/dev/null >/in/file && echo >/scratch/x && echo >>/etc/d/owned && cat /in/file /etc/d/owned >/tmp/seen";
    // Two builds at once must each find what the other has left.
    let numbered = |number| fill.replace("$N", number);
    scene.write("../one", numbered("1"));
    scene.write("../two", numbered("2"));
    scene
        .host_shell("cloison build -q -f ../one . & cloison build -q -t built -f ../two .; wait $!")
        .output();
    assert_eq!(
        inside(scene, "cat /tmp/seen; echo /var* /in* /scratch* /etc/d*"),
        "boundo\n/var* /in* /scratch* /etc/d*"
    );
    let show = "FROM base\nUSER app
RUN --mount=type=cache,id=/var/cache/c,target=/c,ro --mount=type=cache,target=/own,uid=1000 : >/own/new && stat -c %a:%u:%g /c/* || :
USER 0
RUN --mount=type=cache,id=/var/cache/c,target=/c echo $(cat /c/partial/count)";
    let printed = build(scene, "", show).stderr;
    assert!(
        printed.contains("  700:42:65534\n")
            && (printed.ends_with("  1 2\n") || printed.ends_with("  2 1\n")),
        "{printed}"
    );
    scene.run(&["image", "prune", "--build-cache"]).output();
    assert!(build(scene, "", show).stderr.contains("/c/partial/count: No such file"));
});

build_test!(what_cannot_be_built_is_refused_with_its_line_before_any_step, |scene| {
    for (line, cause) in [
        ("RUN --mount=type=ssh true", "type=ssh is not supported"),
        ("RUN --mount=type=cache,target=/a,from=base true", "from is not supported with type=cache"),
        ("RUN --network=host true", "--network=host is not supported"),
        ("ADD --parents a b", "ADD --parents is not supported"),
        ("COPY --from=base --exclude=a / b", "are not supported with --from"),
        ("COPY --exclude=[ a b", "--exclude: [ is not a valid pattern"),
        ("COPY --chmod=9 a b", "--chmod=9 is not a mode"),
        ("COPY --from=0 a b", "the stages need each other"),
        ("COPY --from=3 a b", "there is no stage 3"),
        ("COPY --from=oci:../base a b", "oci:../base is a file of the host's"),
        ("FROM docker-archive:../base.tar", "is a file of the host's"),
        ("COPY a", "needs a source and a destination"),
        ("ADD http://127.0.0.1/a.git /a", "git repository is not supported"),
        ("ENV B ${B:?set it}", "B: set it"),
        ("ENV A=1 B", "B is not name=value"),
        ("EXPOSE 70000", "70000 is not a port"),
        ("FROM --platform=linux/arm64 base", "only linux/amd64"),
        ("\u{1b}[2J", "\\u{1b}[2J is not an instruction"),
    ] {
        let outcome = build(scene, "", &format!("FROM base\nRUN true\n{line}"));
        assert!(outcome.stderr.contains("../Dockerfile: line 3: "), "{outcome:#?}");
        outcome.assert_refused(125, cause);
    }
    let doubling = "ENV A=$A$A$OLD\n".repeat(19);
    build(scene, "", &format!("FROM base\n{doubling}LABEL {}", "a=$A ".repeat(999)))
        .assert_refused(125, "more than 64 MiB");
    build(scene, "--target none", "FROM base").assert_refused(125, "there is no stage none");
    build(scene, "", "# nothing").assert_refused(125, "it has no FROM");
    for (rules, cause) in
        [("a\rb\r", "its lines end in CR alone"), ("a\0", "it has a NUL"), ("a\n[", "line 2")]
    {
        scene.write(".dockerignore", rules);
        build(scene, "", "FROM base").assert_refused(125, &format!(".dockerignore: {cause}"));
    }
    scene.host_shell("ln -s $PWD/../Dockerfile Dockerfile").output();
    scene.run(&["build", "."]).assert_refused(125, "has no Dockerfile");
});

build_test!(a_failed_step_says_why_and_leaves_no_image, |scene| {
    scene.host_shell("echo outside >../outside; ln -s ../outside up; ln -s $PWD/../outside absolute; ln -s loop loop; touch a b").output();
    scene.host_shell("echo hidden >.dockerignore; touch hidden; ln -s hidden shown; seq 99999 >c; tar -cz c | head -c 9999 >cut.tgz").output();
    for (flags, line, status, cause) in [
        (
            "",
            r"RUN printf 'a\033[2J\n' >&2; exit 3",
            1,
            "  a\\u{1b}[2J\ncloison: ../Dockerfile: line 2: RUN printf",
        ),
        ("", "RUN exit 3", 1, "it exited with status 3"),
        ("", "RUN [\"none\"]", 127, "none"),
        ("--timeout 1s", "RUN sleep 1000", 124, "--timeout"),
        ("--disk 1M", "RUN cat /bin/* /lib*/*/* >/big", 1, "No space left"),
        ("", "COPY up /", 125, "up is not in the context"),
        ("", "COPY absolute /", 125, "absolute is not in the context"),
        ("", "COPY ../outside /", 125, "outside is not in the context"),
        ("", "COPY shown /", 125, ".dockerignore leaves it out"),
        ("", "COPY --parents hidden /", 125, ".dockerignore leaves it out"),
        ("", "COPY loop /", 125, "too many levels"),
        ("", "COPY a b /new", 125, "must end in /"),
        ("", "COPY a /etc/passwd/", 125, "/etc/passwd/: not a directory"),
        ("", "COPY --chown=none a /", 125, "there is no user \"none\""),
        ("", "COPY --from=base /proc /", 125, "/proc is not in the stage or image"),
        ("", "ADD cut.tgz /", 125, "cut.tgz: "),
    ] {
        let outcome = build(scene, &format!("-q {flags}"), &format!("FROM base\n{line}"));
        assert!(outcome.status == Some(status) && outcome.stderr.contains(cause), "{line}: {outcome:#?}");
    }
    assert_eq!(scene.run(&["image", "list", "-q"]).output().lines().count(), 1);
});

build_test!(a_build_that_is_killed_leaves_no_sandbox_and_keeps_its_finished_steps, |scene| {
    let start = "FROM base\nRUN echo $$ >/a\nRUN --mount=type=cache,target=/c,sharing=locked";
    scene.write("Dockerfile", format!("{start} echo started; sleep 1000"));
    let (output, writer) = std::io::pipe().unwrap();
    let mut running = Running::start(scene.cloison(&["build", "."]).stderr(writer));
    assert!(BufReader::new(output).lines().any(|line| line.unwrap() == "  started"));
    running.child.kill().unwrap();
    eventually(|| scene.run(&["list", "-q"]).output().is_empty());
    assert_eq!(cached(build(scene, "", &format!("{start} :"))), "-c-");
});

build_test!(a_base_is_pulled_once_unless_pull_is_given, |scene| {
    let (registry, image) = (Registry::start(), |text| TestImage::new([Layer::new().file("version", text)]));
    let name = registry.add("a", "v", &image("1"));
    scene.write("kept", "");
    scene.write("left-out", "");
    scene.write(".dockerignore", "kept");
    scene.write("../Dockerfile.dockerignore", "*\n!kept");
    // Under --pull, the name `base` would stand for Docker Hub's.
    let seen = |flags: &str| {
        build(
            scene,
            &format!("{flags} --build-arg BASE=oci:../base"),
            &format!("ARG BASE\nFROM {name} AS pulled\nFROM $BASE\nCOPY --from=pulled version /\nCOPY . /c"),
        )
        .output();
        inside(scene, "cat /version; echo /c/*")
    };
    assert_eq!(seen(""), "1/c/kept");
    registry.add("a", "v", &image("2"));
    assert_eq!([seen(""), seen("--pull")], ["1/c/kept", "2/c/kept"]);
});

test!(each_run_is_in_the_audit_log, |scene| {
    store_base(scene);
    build(
        scene,
        "--audit ../log",
        "FROM base\nRUN mkdir /a; sleep 1000 &\nRUN --mount=from=base,target=/b rm -r /a",
    )
    .output();
    let summary = scene.run(&["audit", "../log"]).output();
    assert!(summary.contains("mkdir /a") && summary.contains("rm -r /a"), "{summary}");
});

build_test!(nothing_of_a_secret_is_in_the_image, |scene| {
    let try_to = |command: &str| {
        scene.write("Dockerfile", format!("FROM base\nRUN {command}"));
        let mut build = scene.cloison(&["build", "-qt", "built", "--secret", "KEY@localhost:8443", "."]);
        run(build.env("KEY", "the-real-value"))
    };
    try_to("test -n \"$KEY\" && test -s $SSL_CERT_FILE && test -s /etc/ssl/certs/ca-certificates.crt && : >/made").output();
    assert_eq!(
        inside(scene, "echo /made /etc/ssl* /run/* ${KEY-unset} ${SSL_CERT_FILE-unset}"),
        "/made /etc/ssl* /run/* unset unset"
    );
    try_to("--network=none test -z \"$KEY\"").output();
    try_to("echo $KEY >/token").assert_refused(125, "placeholder in a file");
    try_to("echo >>/etc/ssl/certs/ca-certificates.crt")
        .assert_refused(125, "certificate authority in a file");
    try_to("cat /run/cloison/cacerts >/copy").assert_refused(125, "certificate authority in a file");
});

build_test!(
    add_downloads_under_the_network_rules_and_unpacks,
    ignore = "needs curl, xz and bzip2",
    |scene| {
        scene.host_shell("umask 022; echo text >f; tar --owner=0 --group=0 -cJf f.txz f; mv f g; tar --owner=0 --group=0 -cjf g.tbz g").output();
        let mut server =
            Running::start(scene.host("python3").args(["-um", "http.server", "-b", "127.0.0.1", "8080"]));
        server.line();
        let checksum = super::layout::digest(b"text\n");
        let dockerfile = format!(
            "FROM base\nADD --checksum={checksum} http://127.0.0.1:8080/g?x=/y /out/url/\nADD --unpack http://127.0.0.1:8080/f.txz /out\nADD g.tbz /out"
        );
        build(scene, "-q", &dockerfile).assert_refused(125, "line 2: ");
        let flags = "-q --allow-host 127.0.0.1:8080";
        build(scene, flags, &dockerfile).output();
        assert_eq!(
            tree(scene, "/out"),
            ["f 644 0:0 text", "g 644 0:0 text", "url/ 755 0:0", "url/g 600 0:0 text"]
        );
        build(scene, flags, &dockerfile.replace("/g?", "/none?")).assert_refused(125, "404");
        scene.write("g", "other");
        build(scene, flags, &dockerfile).assert_refused(125, &format!("should be {checksum}"));
    }
);
