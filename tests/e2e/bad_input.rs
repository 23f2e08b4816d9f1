//! What cannot run gets one line that names the cause.

use crate::harness::*;

test!(programs_that_cannot_run, |scene| {
    let program = std::fs::read("/bin/true").unwrap();
    let (mut foreign, mut orphan) = (program.clone(), program.clone());
    // e_machine: AArch64
    foreign[18] = 183;
    orphan[program.windows(8).position(|bytes| bytes == b"ld-linux").unwrap()] = b'x';
    scene.write("plain", "true");
    scene.write_program("truncated", &program[..100]);
    scene.write_program("foreign", foreign);
    scene.write_program("orphan", orphan);
    scene.write_program("script", "#!/no/such/interpreter\n");
    for (command, status, cause) in [
        ("no-such-command", 127, "no-such-command"),
        ("./plain", 126, "permission denied"),
        ("./truncated", 126, "truncated"),
        ("./foreign", 126, "foreign"),
        ("./orphan", 127, "xd-linux"),
        ("./script", 127, "/no/such/interpreter"),
    ] {
        scene.run(&["do", command]).assert_refused(status, cause);
    }
});

seccomp_test!(mounts_that_cannot_be_made, |scene| {
    scene
        .run(&["do", "--ro", "missing:/data", "true"])
        .assert_refused(125, "missing: no such file or directory");
    scene
        .run(&["do", "--rootfs", "missing", "true"])
        .assert_refused(125, "missing: no such file or directory");
    scene
        .run(&["do", "--workspace", "missing", "true"])
        .assert_refused(125, "missing: no such file or directory");
    scene.host_shell("mkfifo fifo; cloison do --rw fifo true").assert_refused(125, "cannot be shared");
});

seccomp_test!(the_home_directory_is_shared_only_when_asked_for, |scene| {
    let home = scene.outside.join("home");
    for directory in [home.as_path(), "/".as_ref()] {
        run(scene.cloison(&["do", "true"]).current_dir(directory)).assert_refused(125, "--workspace");
    }
    scene.run(&["do", "--workspace", "../home", "touch", "made"]).output();
    assert!(home.join("made").exists());
});

seccomp_test!(control_characters_are_escaped, |scene| {
    scene.run(&["do", "--ro", "\x1b[2J\n", "true"]).assert_refused(125, "\\u{1b}[2J\\n");
});

seccomp_test!(a_wrong_option_is_our_failure, |scene| {
    let outcome = scene.run(&["do", "--pids", "many", "true"]);
    assert!(outcome.status == Some(125) && outcome.stderr.contains("--pids"), "{outcome:#?}");
});

test!(a_host_without_namespaces, |scene| {
    // The limit is that of a user namespace of our own.
    let script = "echo 0 >/proc/sys/user/max_user_namespaces; exec \"$@\"";
    let restricted = |arguments: &[&str]| {
        run(scene.host("unshare").args(["-r", "sh", "-ec", script, "sh"]).arg(&scene.binary).args(arguments))
    };
    restricted(&["do", "true"]).assert_refused(125, "cannot make user and PID namespaces");
    let report = restricted(&["doctor"]);
    assert!(report.status == Some(1) && report.stdout.contains("user.max_user_namespaces"), "{report:#?}");
});
