//! The line about files that a guest wrote outside the workspace.

use crate::harness::*;

/// What cloison says of a script, with the scene's directory left out.
fn said(scene: &Scene, options: &[&str], script: &str) -> String {
    let outcome = scene.run(&[&["do", "-u0"], options, &["sh", "-ec", script]].concat());
    assert!(outcome.status == Some(0) || options.contains(&"--timeout"), "{outcome:#?}");
    outcome.stderr.replace(scene.outside.to_str().unwrap(), "TOP")
}

seccomp_test!(a_file_that_is_lost_is_named_with_the_flag_that_keeps_it, |scene| {
    scene.host_shell("mkdir -p ~/.cargo/bin ~/.cargo/registry; echo old >~/.cargo/bin/old").output();
    let told = |script, names: &str, flags: &str| {
        let line = said(scene, &["--with", "rust", "-e", "HOME"], script);
        assert!(
            line.contains(&format!(": {names}; ")) && line.ends_with(&format!("add {flags}\n")),
            "{line}"
        );
        assert_eq!(line.lines().count(), 1);
    };
    told("echo x >~/notes", "TOP/home/notes", "--rw TOP/home/notes");
    told("mkdir -p ../next/src; echo x >../next/src/a", "TOP/next/src/a", "--rw TOP/next");
    told("echo x >/usr/local/bin/tool", "/usr/local/bin/tool", "--rw /usr/local/bin");
    told("echo x >>~/.cargo/bin/old", "TOP/home/.cargo/bin/old", "--rw TOP/home/.cargo/bin");
    told("mkdir /out; cd /out; touch $(seq 1000)", "/out/1, /out/10, /out/100 and more", "--rw /out");
    told(r#"touch "/$(printf 'a\033[2J\n$(b)')""#, r"'/a\u{1b}[2J\n$(b)'", r"--rw '/a\u{1b}[2J\n$(b)'");

    scene.make_directory("../next");
    assert_eq!(said(scene, &["--rw", "../next"], "echo x >../next/a"), "");
    assert_eq!(scene.read("../next/a"), "x\n");
});

seccomp_test!(an_ordinary_run_is_silent, |scene| {
    scene.host_shell("mkdir -p ~/.cargo/bin ~/.cargo/registry; echo old >~/.cargo/bin/old").output();
    let script = "echo x >here; mkdir -p /tmp/a/b; touch /tmp/a/b/c /var/tmp/d /run/e /dev/shm/f; cd
        mkdir -p .cache/pip .npm/_logs .config/go/telemetry .cargo/registry/src/crate /usr/lib/__pycache__ empty
        touch .cache/pip/a .npm/_logs/b .config/go/telemetry/c .cargo/registry/src/crate/d /usr/lib/__pycache__/e
        touch .bash_history .lesshst .cargo/.package-cache gone; rm gone; : >>.cargo/bin/old";
    assert_eq!(said(scene, &["--with", "rust", "-e", "HOME"], script), "");
});

seccomp_test!(a_sandbox_that_is_kept_says_it_once, |scene| {
    let outcome = scene.host_shell(
        "cloison do --detach --name box; trap 'cloison delete --force box' EXIT
        for script in 'touch ~/a' true 'touch ~/b'; do cloison exec box -- sh -c \"$script\" 2>&1 | sed 's|.*/||'; done",
    );
    assert_eq!(outcome.output(), "a\nb");
});

#[test]
fn a_deadline_does_not_silence_it() {
    Scene::for_each_caller("seccomp", |scene| {
        // On a busy host the guest or the Sentry can miss a short deadline.
        let is_told =
            |time| said(scene, &["--timeout", time], ": >/notes; exec sleep 600").contains("--rw /notes");
        assert!(["1s", "3s", "10s", "30s"].into_iter().any(is_told));
    });
}

seccomp_test!(a_lockfile_of_dependencies_is_not_taken_for_a_lock, |scene| {
    let told = scene.run(&["do", "sh", "-c", "echo >~/Cargo.lock; echo >~/index.lock"]).stderr;
    assert!(told.contains("Cargo.lock") && !told.contains("index.lock"), "{told}");
});
