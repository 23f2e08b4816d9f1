//! `cloison fork`

use super::{STORE, script};
use crate::harness::*;

test!(clones_are_strangers_and_nothing_is_kept, |scene| {
    scene.write(
        "counter.sh",
        "mkfifo /tmp/in /tmp/out; while read -r word </tmp/in; do all=$all$word; echo $all >/tmp/out; done",
    );
    let outcome = script(
        scene,
        &format!(
            r#"keep base --no-workspace --ro .:/in -- sh /in/counter.sh
            say() {{ inside $1 "until [ -p /tmp/out ]; do sleep 0.01; done; echo $2 >/tmp/in; cat /tmp/out"; }}
            say base x; cloison fork base a b; say a a; say b b; say base y; cloison fork a c; say a z
            for name in base a b c; do inside $name 'cat /proc/sys/kernel/random/boot_id; od -An -N16 /dev/urandom'; done | sort -u | wc -l
            cloison delete --force base; cloison delete --force a; say c c; find {STORE} -type f -size +0 -printf '%f\n'"#
        ),
    );
    assert_eq!(outcome.stderr, "");
    assert_eq!(outcome.output(), "x\nxa\nxb\nxy\nxaz\n8\nxac\nversion");
});

seccomp_test!(a_name_that_is_taken_starts_no_clone, |scene| {
    script(scene, "keep base --no-workspace").output();
    scene.run(&["fork", "base", "a", "base"]).assert_refused(125, "base");
    scene.run(&["fork", "base", "a", "a"]).assert_refused(125, "the name a is given twice");
    scene.run(&["fork", "nobody", "a"]).assert_refused(125, "does not exist");
    assert_eq!(scene.run(&["list", "--quiet"]).output(), "base");
});

seccomp_test!(clones_write_a_host_directory_only_if_it_is_named_again, |scene| {
    scene.write("log", "host\n");
    let outcome = script(
        scene,
        r#"keep base -- sh -c 'mkfifo /tmp/in /tmp/out; exec 3>>log
            while read -r word </tmp/in; do (echo $word >&3) 2>/dev/null; echo $? >/tmp/out; done'
        say() { inside $1 "until [ -p /tmp/out ]; do sleep 0.01; done; echo $1 >/tmp/in; cat /tmp/out"; }
        say base; cloison fork base refused 2>&1 | grep -o '/log.*open for writing'; cloison fork --rw . base writer; say writer
        keep idle; cloison fork idle reader; cloison fork reader next 2>/dev/null
        for name in reader next; do inside $name 'cat log; touch new 2>/dev/null || echo refused' | xargs; done; ls"#,
    );
    assert!(outcome.stderr.contains("workspace is read-only (--rw "), "{outcome:#?}");
    assert_eq!(outcome.stderr.lines().count(), 1, "{outcome:#?}");
    let shown = outcome.output();
    assert!(
        shown.starts_with("0\n/log")
            && shown.ends_with("0\nhost base writer refused\nhost base writer refused\nlog"),
        "{shown}"
    );
});

seccomp_test!(each_clone_has_its_own_review, |scene| {
    scene.write("edited", "host\n");
    scene.write("deleted", "");
    let outcome = script(
        scene,
        r#"keep base --review; inside base 'echo base >>edited; rm deleted; mkdir made'
        cloison snapshot save base ready; cloison fork base a; keep b --from ready --workspace . --review
        for name in a b base; do inside $name "echo $name >>edited; touch made/$name"; cloison delete --force $name; done
        cloison diff a --stat; cloison apply b >/dev/null; cat edited; ls . made | xargs"#,
    );
    let shown = outcome.output();
    assert!(
        shown.contains("made/a ") && shown.contains("edited | +2 -0") && !shown.contains("made/b"),
        "{shown}"
    );
    assert!(shown.ends_with("host\nbase\nb\n.: edited made made: b"), "{shown}");
    scene.run(&["do", "--from", "ready", "--workspace", ".", "true"]).assert_refused(125, "--review");
});

seccomp_test!(each_clone_has_its_own_audit_log, |scene| {
    let outcome = script(
        scene,
        r#"keep base --no-workspace --audit ../log.jsonl; cloison snapshot save base ready; cloison fork base a 2>/dev/null
        inside a 'uname -r >/dev/null'; cloison delete --force a; cloison delete --force base
        cloison do --from ready --audit ../restored.jsonl true; cd ..
        grep -l uname *.jsonl; grep -l restored_from *.jsonl; grep -l '"ready"' *.jsonl
        for log in *.jsonl; do cloison audit $log >/dev/null; done"#,
    );
    assert_eq!(outcome.output(), "log.a.jsonl\nlog.a.jsonl\nrestored.jsonl\nlog.jsonl\nrestored.jsonl");
});

seccomp_test!(an_imported_review_is_held_to_the_rules, |scene| {
    let restore = |name: &str, change: &str, flags: &str| {
        script(
            scene,
            &format!(
                "keep {name} --review; inside {name} '{change}'; cloison snapshot save {name} {name}
                cloison snapshot export {name} - | cloison snapshot import --force - {name}
                cloison do --from {name} --workspace . --review --name {name}-again {flags} true"
            ),
        )
    };
    restore("plain", "touch file", "").output();
    restore("ruled", "touch file", "--protect file").assert_refused(125, "may not change it: --protect file");
    let worktree = "git init -q a; git -C a -c user.name=a -c user.email=a@b commit -qm a --allow-empty
        git -C a worktree add -q ../b";
    restore("linked", worktree, "").assert_refused(125, "may not lead git to another directory");
});
