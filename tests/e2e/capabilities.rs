//! A root that lacks capabilities, as in a container.

use crate::harness::*;
use std::os::unix::fs::chown;
use std::process::Command;

fn without(scene: &Scene, capabilities: &str, arguments: &[&str]) -> Command {
    let mut command = scene.host("setpriv");
    command.args(["--inh-caps=-all", "--bounding-set", capabilities]).arg(&scene.binary);
    command.args(["--platform", scene.platform]).args(arguments);
    command
}

root_test!(without_sys_admin_the_jail_is_still_roots, ignore = "needs root", |scene| {
    scene.host_shell("echo theirs >file; chmod 600 file").output();
    chown(scene.path("file"), Some(4321), None).unwrap();
    let mut shell = Running::start(&mut without(scene, "-sys_admin", &["do", "sh"]));
    assert_eq!(shell.ask("cat file; touch new"), "theirs");
    let [sentry, _] = shell.sentry_and_gofer();
    assert!(status_field(sentry, "Uid").unwrap().starts_with("65534"));
    shell.finish().output();
    assert_eq!(scene.host_shell("stat -c %u new").output(), "0");
});

root_test!(doctor_agrees_with_do, ignore = "needs root", |scene| {
    assert_eq!(run(&mut without(scene, "-all,+setfcap", &["do", "echo", "ran"])).output(), "ran");
    run(&mut without(scene, "-all,+setfcap", &["doctor"])).output();
    run(&mut without(scene, "-all", &["do", "true"])).assert_refused(125, "root needs CAP_SETFCAP");
    let report = run(&mut without(scene, "-all", &["doctor"]));
    assert!(report.status == Some(1) && report.stdout.contains("root needs CAP_SETFCAP"), "{report:#?}");
});
