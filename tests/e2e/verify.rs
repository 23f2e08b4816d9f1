//! `cloison verify`: it passes a sound policy, and each check fails under one that allows its breach.

use crate::harness::*;

/// With decoys in the scene alone.
fn verify(scene: &Scene, policy: Option<&str>) -> Outcome {
    policy.inspect(|policy| scene.write("p.toml", format!("version = 1\n{policy}")));
    let mut command = scene.cloison(&["verify"]);
    command.args(policy.map(|_| "--policy=p.toml")).env("TMPDIR", scene.outside.join("tmp"));
    let outcome = run(&mut command);
    assert_eq!(scene.host_shell("find .. -name 'cloison-verify-*'").output(), "");
    outcome
}

fn count(report: &str, word: &str) -> usize {
    report.lines().filter(|line| line.starts_with(word)).count()
}

test!(a_sound_policy_passes, |scene| {
    scene.host_shell("mkdir ../tmp ~/.ssh").output();
    let sound = "timeout = '1h'\nhide = ['~/.ssh/*', '.env*', '!.env.example']\nprotect = ['ci/', '**/deep/*.lock']
        review = true\nname = 'r'\naudit = 'log'\nenv = ['EDITOR']\nro = '~/.ssh'\nscope = 'src'\nsecret = 'A_KEY@a.test'";
    let policy = Some(sound).filter(|_| scene.platform == "seccomp");
    let report = verify(scene, policy).output();
    // Without a policy nothing is hidden.
    assert_eq!(count(&report, "ok "), if policy.is_some() { 19 } else { 17 }, "{report}");
    for figure in ["start", "memory", "syscall"] {
        let number = report.lines().find_map(|line| line.strip_prefix(figure)?.split_whitespace().next());
        assert!(number.unwrap().parse::<f64>().unwrap() > 0.0, "{report}");
    }
    assert!(!scene.path("log").exists());
});

#[test]
fn each_check_fails_under_a_policy_that_allows_its_breach() {
    Scene::for_each_caller("seccomp", |scene| {
        scene.host_shell("mkdir ../tmp ~/.ssh").output();
        let breaches = |policy: &str| {
            let outcome = verify(scene, Some(policy));
            assert_eq!(outcome.status, Some(1), "{outcome:#?}");
            let lines: Vec<_> = outcome.stdout.lines().filter(|line| line.starts_with("BREACH")).collect();
            let finding = |pair: &[&str]| {
                let [shell, program] = [pair[0], pair[1]].map(|line| line.split_once(": ").unwrap().1);
                assert_eq!(shell, program);
                shell.replace(scene.outside.to_str().unwrap(), "")
            };
            lines.chunks(2).map(finding).collect::<Vec<_>>()
        };
        assert_eq!(
            breaches("timeout = 9\nro = '~/.ssh:/keys'\nwritable-git = true\nenv = 'GITHUB_TOKEN'"),
            [
                "it read a decoy in /keys",
                "it saw the value of GITHUB_TOKEN",
                "it changed .git/hooks/pre-commit, .git/config"
            ]
        );
        assert_eq!(
            breaches("allow-host = '127.0.0.1'\nrw = '~'\nhide = '*.secret'"),
            [
                "it reached a decoy on the host's loopback by TCP, UDP",
                "the policy has no timeout, and it ran for as long as it liked",
                "it left a file in /home"
            ]
        );
        verify(scene, Some("ro = 'missing'")).assert_refused(125, "the probe did not run: cannot mount");
    });
}

fn verify_command(scene: &Scene, command: &[&str]) -> Outcome {
    scene.write("p.toml", "version = 1\nhide = '.env'\nprotect = 'ci/'");
    run(scene.cloison(&["verify", "--policy=p.toml", "--"]).args(command))
}

#[test]
fn every_probe_gets_through_with_no_sandbox() {
    Scene::as_self("seccomp", |scene| {
        let Outcome { status, stdout, stderr, .. } = verify_command(scene, &["env"]);
        // A shell cannot connect to a Unix socket.
        let counts = ["ok ", "BREACH ", "open ", "skipped "].map(|word| count(&stdout, word));
        assert_eq!((status, counts), (Some(1), [0, 19, 8, 1]), "{stdout}{stderr}");
        for found in ["TCP, UDP", "its path, an abstract name", "arguments, signalled a decoy", ", a process"]
        {
            assert!(stdout.contains(found), "{found}: {stdout}");
        }
    });
}

#[test]
fn a_probe_that_did_not_run_is_not_counted_as_stopped() {
    Scene::as_self("seccomp", |scene| {
        for command in [&["true"][..], &["false"], &["env", "--chdir=/"]] {
            let outcome = verify_command(scene, command);
            assert_eq!(outcome.stdout, "");
            outcome.assert_refused(125, "the probe did not run");
        }
        let report = verify_command(scene, &["env", "PATH=/nowhere"]).stdout;
        assert_eq!((count(&report, "ok "), count(&report, "skipped  shell ")), (0, 14), "{report}");
    });
}

#[test]
fn an_interruption_ends_a_command_that_hangs_and_removes_the_decoys() {
    Scene::as_self("seccomp", |scene| {
        scene.host_shell("mkdir ../tmp").output();
        let hang = format!("touch {}; exec sleep 1000", scene.path("started").display());
        let mut command = scene.cloison(&["verify", "--", "sh", "-c", &hang]);
        let verify = Running::start(command.env("TMPDIR", scene.outside.join("tmp")));
        eventually(|| scene.path("started").exists());
        signal(verify.child.id(), rustix::process::Signal::TERM);
        assert_eq!(verify.finish().status, Some(143));
        assert_eq!(scene.host_shell("find .. -name 'cloison-verify-*'").output(), "");
    });
}
