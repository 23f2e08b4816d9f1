//! Real programs, and the sandbox that `cloison do` gives them.

use crate::harness::*;

test!(sh, |scene| {
    assert_eq!(scene.shell("for word in b c a; do echo $word; done | sort | tr -d '\\n'"), "abc");
});

test!(python, |scene| {
    let script = "import concurrent.futures as f, subprocess as s
print(list(f.ThreadPoolExecutor(3).map(lambda n: int(s.check_output(['expr', str(n), '+', '1'])), range(3))))";
    assert_eq!(scene.python(script), "[1, 2, 3]");
});

test!(git, |scene| {
    scene.shell(
        "git init -q; echo text >file; git add file; git -c user.name=a -c user.email=a@b commit -qm first",
    );
    assert_eq!(scene.host_shell("git fsck; git status --short; git log --format=%s").output(), "first");
});

test!(gcc, |scene| {
    scene.write("hello.c", "#include <stdio.h>\nint main(void) { puts(\"hello\"); }");
    assert_eq!(scene.shell("gcc -o hello hello.c; ./hello"), "hello");
    assert_eq!(scene.host_shell("./hello").output(), "hello");
});

test!(node, ignore = "needs Node.js", |scene| {
    scene.write("input", "41");
    let script = "require('fs').promises.readFile('input').then(text => console.log(Number(text) + 1))";
    assert_eq!(scene.run(&["do", "node", "-e", script]).output(), "42");
});

test!(runs_as_the_caller_with_a_name_and_a_home, |scene| {
    let output =
        scene.shell("whoami >/dev/null; touch ~/mine; echo $(id -u) $(id -g) $(ls -A ~) $PWD; test $$ != 1");
    assert_eq!(output, format!("{} {} mine {}", scene.uid, scene.gid, scene.workspace.display()));
    assert!(!scene.path("../home/mine").exists());
});

seccomp_test!(only_chosen_variables_come_in, |scene| {
    let mut command = scene.cloison(&["do", "--env", "A=1=2", "--env", "B", "--env", "UNSET", "env"]);
    let output = run(command.envs([("B", "b"), ("TOKEN", "decoy"), ("LC_TIME", "C")])).output();
    let home = scene.outside.join("home");
    assert_eq!(
        output,
        format!("A=1=2\nB=b\nHOME={}\nLC_TIME=C\nPATH=/usr/local/bin:/usr/bin:/bin", home.display())
    );
});

test!(strace_shows_calls_with_results_and_the_line_that_made_each_error, |scene| {
    let outcome =
        scene.run(&["--strace", "do", "sh", "-c", "cat /tmp/no-such-file; mkdir /tmp; cd /dev/null"]);
    for (call, error) in [("/tmp/no-such-file", "ENOENT"), ("mkdir", "EEXIST"), ("chdir", "ENOTDIR")] {
        let line = outcome
            .stderr
            .lines()
            .find(|line| line.contains(call) && line.contains(&format!("= -1 {error} ")));
        let origin = line.and_then(|line| line.rsplit_once(" at ")?.1.split_once(':'));
        let (file, number) = origin.unwrap_or_else(|| panic!("{call}: {outcome:#?}"));
        let source =
            std::fs::read_to_string(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap();
        assert!(
            source.lines().nth(number.parse::<usize>().unwrap() - 1).unwrap().contains(error),
            "{line:?}"
        );
    }
    // An error that the gofer found has the line that received it.
    let trace = scene.run(&["--strace", "do", "cat", "not-on-the-host"]).stderr;
    let line = trace.lines().find(|line| line.contains("not-on-the-host") && line.contains("ENOENT"));
    assert!(line.unwrap().contains(" at sentry/src/fs/host/"), "{trace}");
});

seccomp_test!(doctor_and_completions, |scene| {
    assert_eq!(scene.run(&["doctor"]).output().matches("a sandbox runs").count(), 2);
    assert!(scene.run(&["completions", "bash"]).output().contains("--workspace"));
});
