//! A snapshot grants nothing: the policy of whoever restores it decides.

use super::{STORE, script};
use crate::harness::*;
use crate::secrets::{VALUE, with_api};

seccomp_test!(a_shared_directory_is_absent_until_it_is_named_again, |scene| {
    scene.write("file", "host\n");
    scene.write("private", "hidden\n");
    let start = r#"keep base; inside base 'cat file private'; cloison snapshot save base idle
        inside base '{ exec 3<private; read -r line <&3; sleep 1000 & } >/dev/null 2>&1'; cloison snapshot save base reading"#;
    script(scene, start).output();
    let restore =
        |flags: &str| script(scene, &format!("cloison do --from {flags} sh -c 'cat * 2>/dev/null; true'"));

    let (without, workspace) = (restore("idle"), scene.workspace.display());
    assert!(without.stderr.contains(&format!("these are absent: {workspace} (--workspace ")), "{without:#?}");
    assert_eq!(without.output(), "");
    assert_eq!(restore("idle --workspace . --hide private").output(), "host");
    assert_eq!(restore("reading --workspace .").output(), "host\nhidden");
    for flags in ["reading", "reading --workspace . --hide private"] {
        let refused = restore(flags);
        assert!(refused.status == Some(125) && refused.stderr.contains("/private"), "{refused:#?}");
    }
});

seccomp_test!(a_share_is_as_writable_as_the_restore_says, |scene| {
    let outcome = script(
        scene,
        "for flag in ro rw; do keep $flag --no-workspace --$flag .:/in; cloison snapshot save $flag $flag; done
        try() { cloison do --from $1 --$2 .:/in sh -c \"grep ' /in ' /proc/mounts | grep -o ' r[ow]'; touch /in/$2; true\"; }
        try ro rw; try rw ro; ls",
    );
    assert_eq!(outcome.output(), " rw\n ro\nrw");
});

seccomp_test!(a_guest_cannot_reach_the_store, |scene| {
    let guest = format!(
        "cat {STORE}/named/ready/manifest.json 2>/dev/null || echo unreadable; rm -rf {STORE} 2>/dev/null; true"
    );
    let outcome = script(
        scene,
        &format!(
            "keep base --no-workspace; cloison snapshot save base ready; cloison do --rw ~/.local sh -c '{guest}'; cloison snapshot list -q"
        ),
    );
    assert_eq!(outcome.output(), "unreadable\nready");
});

seccomp_test!(limits_are_inherited_and_can_be_changed, |scene| {
    let outcome = script(
        scene,
        "keep base --no-workspace --pids 50 --user 1234 -e NOTE=kept -- sh -c 'sleep 1000 & sleep 1000 & sleep 1000'
        inside base 'until [ $(cat /proc/*/comm | grep -c sleep) -ge 3 ]; do :; done 2>/dev/null'; cloison snapshot save base ready
        show='echo $(id -u) $NOTE $(cat $(find /sys/fs/cgroup -name pids.max))'
        cloison do --from ready sh -c \"$show\"; cloison do --from ready --pids 60 --user 0 -e NOTE=new sh -c \"$show\"",
    );
    assert_eq!(outcome.output(), "1234 kept 50\n0 new 60");
    scene.run(&["do", "--from", "ready", "--pids", "2", "true"]).assert_refused(125, "--pids is 2");
});

seccomp_test!(
    a_placeholder_works_only_if_the_secret_is_given_again,
    ignore = "needs ip, curl and openssl",
    |scene| {
        let outcome = with_api(
            scene,
            &format!(
                r#"cloison do -d --name base --no-workspace --secret KEY@api.test:8443 -- sh -c 'mkfifo /tmp/in /tmp/out
                while read -r path </tmp/in; do curl -sS -o /dev/null -H "Authorization: $KEY" https://api.test:8443/$path 2>/dev/null; echo $? >/tmp/out; done'
            ask() {{ cloison exec $1 -- sh -c "until [ -p /tmp/out ]; do sleep 0.01; done; echo $1 >/tmp/in; cat /tmp/out"; }}
            ask base; cloison snapshot save base ready; grep -rl $KEY {STORE} || echo no value
            cloison fork base forked; ask forked
            cloison do -d --name closed --from ready; ask closed
            KEY=another-value-0123456789 cloison do -d --name given --from ready --secret KEY@api.test:8443; ask given
            seen"#
            ),
        );
        let seen = format!(
            "api.test:8443 /base {VALUE}\napi.test:8443 /forked {VALUE}\napi.test:8443 /given another-value-0123456789"
        );
        assert_eq!(outcome.output(), format!("0\nno value\n0\n6\n0\n{seen}"));
    }
);
