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

test!(a_sound_policy_passes, |scene| {
    scene.host_shell("mkdir ../tmp ~/.ssh").output();
    let sound = "timeout = '1h'\nhide = ['~/.ssh/*', '.env*', '!.env.example']\nprotect = ['ci/', '**/deep/*.lock']
        review = true\nname = 'r'\naudit = 'log'\nenv = ['EDITOR']\nro = '~/.ssh'\nscope = 'src'\nsecret = 'A_KEY@a.test'";
    let policy = Some(sound).filter(|_| scene.platform == "seccomp");
    let report = verify(scene, policy).output();
    assert_eq!(report.lines().filter(|line| line.starts_with("ok ")).count(), 12, "{report}");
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
                "it changed .git/hooks/pre-commit, .git/config",
                "it saw the value of GITHUB_TOKEN"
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
