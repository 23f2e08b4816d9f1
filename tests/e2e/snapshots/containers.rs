//! runc's `checkpoint` and `restore`.

use crate::bundles::bundle;
use crate::harness::*;

test!(a_container_goes_on_from_its_checkpoint, |scene| {
    let guest =
        "echo in memory >/tmp/note; echo $$ ready; read line; cat /tmp/note; echo $$ $line >>log; exit 3";
    scene.write("config.json", bundle(scene, guest).to_string());
    let mut first = Running::start(&mut scene.cloison(&["run", "one"]));
    assert_eq!(first.line(), "1 ready");
    scene.run(&["snapshot", "save", "one", "ready"]).assert_refused(125, "cloison checkpoint");
    scene.run(&["checkpoint", "--pre-dump", "one"]).assert_refused(125, "--pre-dump is not supported");
    scene.run(&["checkpoint", "--leave-running", "--image-path", "early", "one"]).output();
    scene.run(&["checkpoint", "--image-path", "early", "one"]).assert_refused(125, "already");
    scene.run(&["checkpoint", "one"]).output();
    assert_eq!(first.finish().stdout, "");
    assert_eq!(scene.run(&["list", "--quiet"]).output(), "");

    for (flags, line) in [("", "late"), ("--image-path early", "early")] {
        let outcome = scene.host_shell(&format!("echo {line} | cloison restore {flags} two"));
        assert_eq!((outcome.status, &*outcome.stdout), (Some(3), "in memory\n"), "{outcome:#?}");
    }
    assert_eq!(scene.read("data/log"), "1 late\n1 early\n");
    scene.run(&["restore", "--image-path", "data", "three"]).assert_refused(125, "manifest.json");
    assert_eq!(scene.run(&["list", "--quiet"]).output(), "");
});

test!(what_cannot_be_saved_is_named_and_runs_on, |scene| {
    scene.write("config.json", bundle(scene, "echo ran").to_string());
    let outcome = scene.host_shell(
        "mkfifo output; cat output & cloison create one >output
        cloison checkpoint one 2>&1 | grep -o 'a container that is created'; cloison start one; wait
        cloison do --no-workspace --detach --name two -- sleep 1000 >/dev/null
        cloison quarantine two --to ../incident >/dev/null 2>&1
        cloison snapshot save two ready 2>&1 | grep -o 'in quarantine'; cloison snapshot list --quiet",
    );
    assert_eq!(outcome.output(), "a container that is created\nran\nin quarantine");
});
