//! `--audit` and `cloison audit`.

use crate::harness::*;
use crate::network::in_world;
use crate::path_rules::IDENTITY;
use serde_json::Value;

pub fn records(scene: &Scene, path: &str) -> Vec<Value> {
    scene.read(path).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// These fields of each record of these events, as lines.
pub fn digest(records: &[Value], events: &[&str], fields: &[&str]) -> String {
    let line = |record: &Value| {
        let values = fields.iter().filter_map(|field| record.get(field));
        values.map(|it| it.as_str().map_or(it.to_string(), Into::into)).collect::<Vec<_>>().join(" ")
    };
    let chosen = records.iter().filter(|record| events.contains(&record["event"].as_str().unwrap()));
    chosen.map(line).collect::<Vec<_>>().join("\n")
}

test!(the_log_says_what_happened, |scene| {
    scene.write("p.toml", "version = 1\naudit = 'log'\nprotect = 'fixed'");
    let facts = scene.host_shell(&format!(
        "{IDENTITY}git init -q; git commit -q --allow-empty -m one; git gc -q; git rev-parse HEAD; sha256sum <p.toml"
    ));
    let script = r#"cat log; rm log; echo forged >>log; touch fixed; getent hosts a.test
        echo CONTENTS | tr A-Z a-z | tee new; mv new "$(printf 'odd\033[2J\302\233')"; exit 3"#;
    let outcome = scene.run(&["do", "--policy", "p.toml", "--task-id", "T-1", "sh", "-c", script]);
    assert_eq!((outcome.status, &*outcome.stdout), (Some(3), "contents\n"), "{outcome:#?}");
    assert_eq!(scene.host_shell("stat -c %a log").output(), "600");

    let all = records(scene, "log");
    let start = digest(&all, &["start"], &["task_id", "cloison", "commit", "policy_sha256"]);
    assert_eq!(
        format!("{start}  -"),
        format!("T-1 {} {}", env!("CARGO_PKG_VERSION"), facts.output().replace('\n', " "))
    );
    assert!(
        digest(&all, &["exec"], &["source", "program", "arguments"])
            .contains(r#"sentry /usr/bin/tr ["tr","A-Z","a-z"]"#)
    );
    let files = digest(&all, &["file"], &["source", "verdict", "act", "path", "rule"]);
    let files = files.replace(scene.workspace.to_str().unwrap(), "");
    for line in ["denied create /fixed --protect fixed", "allowed create /new", "allowed rename-to /odd\x1b"]
    {
        assert!(files.contains(&format!("gofer {line}")), "{files}");
    }
    assert!(digest(&all, &["lookup"], &["source", "verdict", "name"]).starts_with("sentry denied a.test"));
    assert_eq!(digest(&all, &["exit"], &["reason", "status"]), "exited 3");
    let summary = scene.run(&["audit", "log"]).output();
    assert!(summary.contains("* /usr/bin/tr: tr A-Z a-z") && summary.contains("odd\\u{1b}[2J"), "{summary}");
    assert!(
        !(summary + &scene.read("log")).contains(['\x1b', '\u{9b}'])
            && !scene.read("log").contains("contents")
    );
});

#[test]
fn any_change_to_a_log_is_found() {
    Scene::for_each_caller("seccomp", |scene| {
        scene
            .host_shell("cloison do --audit log touch a; cloison do --audit log --timeout 0.1 sleep 99 || :")
            .output();
        assert_eq!(
            digest(&records(scene, "log"), &["limit", "exit"], &["limit", "reason"]),
            "exited\ntimeout\ntimeout"
        );
        let check = |edit: &str| scene.host_shell(&format!("{edit} <log >copy; cloison audit copy"));
        for harmless in ["cat", "head -c -1", r"sed 's/$/\r/; 1s/^/\xef\xbb\xbf/'"] {
            assert_eq!(check(harmless).output().matches("Started").count(), 2);
        }
        for (edit, fault) in [
            ("sed s/touch/touci/", "altered: line 1"),
            ("sed 1d", "altered: line 1"),
            ("sed 3d", "altered: line 3"),
            ("sed 2p", "altered: line 3"),
            ("sed '2{h;d};3G'", "altered: line 2"),
            ("sed '$s/124/0/'", "altered"),
            ("sed '$a{}'", "altered"),
            ("sed '$d'", "cut short"),
            ("head -c -9", "cut short"),
            ("true", "cut short"),
        ] {
            let outcome = check(edit);
            assert!(outcome.status == Some(1) && outcome.stdout.contains(fault), "{edit}: {outcome:#?}");
        }
        check("sed '1s/:1,/:2,/'").assert_refused(125, "has format 2");
    });
}

seccomp_test!(a_log_that_cannot_be_written_stops_the_run, |scene| {
    scene.host_shell("echo mine >notes; ln -s notes link; : >one; ln one two").output();
    for (path, cause) in [
        ("notes", "not a log"),
        ("link", "not a regular"),
        ("two", "another name"),
        ("no/log", "no such file"),
    ] {
        scene.run(&["do", "--audit", path, "touch", "ran"]).assert_refused(125, cause);
    }
    scene.host_shell("cloison do --audit out touch ran >out").assert_refused(125, "the command's streams");
    assert!(scene.read("notes") == "mine\n" && !scene.path("ran").exists());

    scene.write("flood", "long=$(seq 9000); while :; do /bin/true $long; done");
    scene
        .run(&["do", "--audit", "log", "--audit-limit", "1M", "sh", "flood"])
        .assert_refused(125, "limit of 1 MiB");
    assert!(scene.read("log").len() <= 1 << 20);
    assert_eq!(
        digest(&records(scene, "log"), &["limit", "exit"], &["limit", "reason"]),
        "audit-limit\nfailed"
    );
    scene.run(&["audit", "log"]).output();

    let full = "mkdir ../small; mount -t tmpfs -o size=64k none ../small
        $0 do --audit ../small/log sh flood 2>&1 | grep -o 'no space left'
        $0 audit ../small/log | grep -o 'log is whole'";
    assert_eq!(
        run(scene.host("unshare").args(["-Urm", "sh", "-ec", full]).arg(&scene.binary)).output(),
        "no space left\nlog is whole"
    );
});

seccomp_test!(the_network_is_logged_and_no_secret_is, ignore = "needs ip, curl and openssl", |scene| {
    let script = r#"export KEY=the-keys-value PASSED=the-passed-value; mkdir ../logs
        cloison do --audit ../logs --secret KEY@api.test -e PASSED -e A_TOKEN=the-tokens-value --allow-host files.test bash -c '
            : 3<>/dev/tcp/files.test/8443; : 3<>/dev/tcp/10.1.1.1/80; getent hosts $PASSED.test
            /bin/true $A_TOKEN --password the-typed-value; touch $PASSED' $KEY
        cp ../logs/*.jsonl log"#;
    in_world(scene, script).output();
    let network = digest(
        &records(scene, "log"),
        &["lookup", "connect"],
        &["source", "verdict", "event", "name", "address", "rule"],
    );
    for line in [
        "allowed lookup files.test --allow-host files.test",
        "allowed connect files.test 192.0.2.10:8443 --allow-host files.test",
        "denied connect 10.1.1.1:80 it is not a public address",
        "denied lookup [redacted].test no rule has this name",
    ] {
        assert!(network.contains(&format!("gofer {line}")), "{network}");
    }
    assert!(!scene.read("log").contains("-value"), "{}", scene.read("log"));
});

seccomp_test!(a_secret_with_no_sign_is_kept_out_of_the_arguments, |scene| {
    scene.write(
        ".env",
        "export DB_PASSWORD='filed-value' # note\nURL=postgres://me:joined-value@db/x\nPLAIN=ordinary\n",
    );
    scene.write("key", "q7Lm2ZxP0aVt9RbK4wYe1NcD");
    let script = r#"export MY_TOKEN=callers-value
        cloison do --audit ../log sh -c '. ./.env; url=${URL%@*}; /bin/true $0 $DB_PASSWORD ${url##*:} $(cat key) $PLAIN' $MY_TOKEN"#;
    scene.host_shell(script).output();
    let log = scene.read("../log");
    assert!(
        log.contains(&format!("{}\"ordinary\"", "\"[redacted]\",".repeat(4))) && !log.contains("-value"),
        "{log}"
    );
});

#[test]
#[ignore = "needs root"]
fn limits_that_are_hit_are_logged() {
    Scene::as_root("seccomp", |scene| {
        let script = "python3 -c 'bytearray(1 << 30)'; for n in $(seq 20); do sleep 9 & done";
        scene.run(&["do", "--audit", "log", "--memory", "200M", "--pids", "9", "sh", "-c", script]);
        assert_eq!(
            digest(&records(scene, "log"), &["limit"], &["limit", "source"]),
            "pids sentry\nmemory supervisor"
        );
    });
}

seccomp_test!(no_change_is_missing_from_a_log_that_has_failed, |scene| {
    let script = "long=$(printf %0200d 0); mkdir -p $long/$long/$long; cd $long/$long/$long
        for job in a b c d; do (for n in $(seq 9000); do : >$job$n; done) 2>/dev/null & done; wait";
    scene
        .run(&["do", "--audit", "../log", "--audit-limit", "1M", "sh", "-c", script])
        .assert_refused(125, "limit of");
    let acts = digest(&records(scene, "../log"), &["file"], &["path"]);
    let logged =
        std::collections::BTreeSet::from_iter(acts.lines().map(|path| path.rsplit('/').next().unwrap()));
    assert_eq!(
        Vec::from_iter(logged).join("\n"),
        scene.host_shell("find . -mindepth 1 -printf '%f\\n' | LC_ALL=C sort -u").output()
    );
});

seccomp_test!(no_connection_is_missing_from_a_log_that_has_failed, |scene| {
    let server = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    let port = server.local_addr().unwrap().port();
    // Long command lines bring the log close to its limit. Each address then has a record.
    let script = format!(
        "long=$(printf %032000d 0 | tr 0 -); for n in $(seq 31); do /bin/true $long; done
        for n in $(seq 2 250); do echo >/dev/udp/127.0.0.$n/{port}; done"
    );
    let flags = ["do", "--audit", "../log", "--audit-limit", "1M", "--allow-host", "127.0.0.0/8"];
    scene.run(&[&flags[..], &["bash", "-c", &script]].concat()).assert_refused(125, "limit of");
    server.set_nonblocking(true).unwrap();
    let received = std::iter::from_fn(|| server.recv(&mut [0; 8]).ok()).count();
    let logged = digest(&records(scene, "../log"), &["connect"], &["address"]).lines().count();
    assert!((1..=logged).contains(&received), "{received} of {logged}");
});
