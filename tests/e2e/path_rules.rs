//! `--hide` and `--protect`.

use crate::harness::*;

pub const IDENTITY: &str =
    "export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@b GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@b\n";
const SNAPSHOT: &str = "find . -printf '%p %y %m %n %l\\n' -type f -exec cksum {} + | sort";

/// Runs each line in one sandbox, and checks that each fails. Returns what cloison said.
#[track_caller]
fn all_fail(scene: &Scene, flags: &[&str], attempts: &str) -> String {
    let script = "while read -r line; do if sh -ec \"$line\" >/dev/null 2>&1; then echo \"$line\"; fi; done <<EOF\n$1\nEOF";
    let outcome = scene.run(&[&["do"], flags, &["sh", "-c", script, "sh", attempts]].concat());
    let said = outcome.stderr.clone();
    assert_eq!(outcome.output(), "", "these were allowed");
    said
}

seccomp_test!(protected_files_stay_as_they_are, |scene| {
    scene.host_shell("mkdir -p ci/jobs spare/jobs; echo a >ci/jobs/a.yml; echo b >spare/jobs/b.yml; echo f >free; echo r >real
         ln ci/jobs/a.yml twin; ln -s real linked").output();
    let before = scene.host_shell(SNAPSHOT).output();
    let flags = [
        "--protect",
        "ci/jobs/*.yml",
        "--protect",
        "/later/file",
        "--protect",
        "linked",
        "--rw",
        "ci:/ci",
        "--rw",
        "..:/up",
    ];
    let said = all_fail(
        scene,
        &flags,
        r#"echo x >>ci/jobs/a.yml
        truncate -s0 ci/jobs/a.yml
        rm -f ci/jobs/a.yml
        chmod +x ci/jobs/a.yml
        touch ci/jobs/a.yml
        touch ci/jobs/new.yml
        mv free ci/jobs/a.yml
        mv ci moved
        mv ci/jobs ci/moved
        ln ci/jobs/a.yml link
        ln free ci/jobs/new.yml
        ln -s ../../free ci/jobs/new.yml
        ln -s $PWD/ci/jobs/a.yml /tmp/link; echo x >/tmp/link
        ln -s spare later
        echo x >twin
        echo x >linked
        echo x >/ci/jobs/a.yml
        echo x >/up/workspace/ci/jobs/a.yml
        mv /up/workspace /up/moved
        python3 -c 'import os; os.setxattr("ci/jobs/a.yml", "user.a", b"")'
        python3 -c 'import os; f = os.open("ci/jobs/a.yml", 0); open(f"/proc/self/fd/{f}", "w")'
        python3 -c 'import os; f = os.open(".", os.O_TMPFILE | 1); os.link(f"/proc/self/fd/{f}", "ci/jobs/t.yml", src_dir_fd=f)'
        python3 -c 'import ctypes; exit(ctypes.CDLL(None).renameat2(-100, b"spare", -100, b"ci", 2))'"#,
    );
    assert_eq!(scene.host_shell(SNAPSHOT).output(), before);
    let line = format!(
        "cloison: refused to write {}/ci/jobs/a.yml: --protect ci/jobs/*.yml\n",
        scene.workspace.display()
    );
    assert!(said.starts_with(&line) && said.matches(&line).count() == 1, "{said}");
    all_fail(scene, &flags, "mkdir d; touch d/file; mv d later");
    let allowed = "cat ci/jobs/a.yml; touch ci/jobs/notes; mv spare other; mkdir later; touch later/other";
    assert_eq!(scene.run(&[&["do"], &flags[..], &["sh", "-ec", allowed]].concat()).output(), "a");
});

seccomp_test!(hidden_files_are_not_there, |scene| {
    scene.host_shell("mkdir -p app keys; echo s | tee .env app/.env keys/k; echo e >.env.example; ln .env twin; ln -s .env link").output();
    let before = scene.host_shell(SNAPSHOT).output();
    let flags = ["--hide", ".env*", "--hide", "!.env.example", "--hide", "/keys/", "--ro", ".:/again"];
    let said = all_fail(scene, &flags, "cat .env\nstat app/.env\nls keys\ncat link\ncat twin\ncat /again/keys/k\nln twin third
         echo x >.env\ntouch .env.new\nmkdir keys\nmv app moved\nmv .env.example app/.env\nrm -r app\ntouch '.env\x1b[2J'");
    assert!(said.contains("/.env: --hide .env*\n") && said.contains(".env\\u{1b}[2J: --hide"), "{said}");
    assert_eq!(scene.host_shell(SNAPSHOT).output(), before);
    let listed = scene.run(&[&["do"], &flags[..], &["sh", "-c", "find | sort | xargs"]].concat()).output();
    assert_eq!(listed, ". ./.env.example ./app ./link ./twin");
    scene.run(&["do", "--hide", ".env", "--ro", ".env:/x", "true"]).assert_refused(125, "hidden");
});

seccomp_test!(events_carry_no_hidden_name, |scene| {
    let watcher = "import ctypes, os, re
libc = ctypes.CDLL(None); fd = libc.inotify_init(); libc.inotify_add_watch(fd, b'.', 0xfff); os.listdir()
print('ready', flush=True); seen = b''
while b'last' not in seen: seen += os.read(fd, 4096)
print(*sorted({name.decode() for name in re.findall(rb'[a-z.]{4,}', seen)}), '|', *sorted(os.listdir()))";
    let mut guest = Running::start(
        &mut scene.cloison(&["do", "--hide", "*.key", "--hide", "*.dir/", "python3", "-c", watcher]),
    );
    assert_eq!(guest.line(), "ready");
    scene
        .host_shell("touch first; echo s >one.key; mv one.key two.key; ln -s . link.dir; touch last")
        .output();
    assert_eq!(guest.line(), "first last | first last");
});

seccomp_test!(changes_reach_the_supervisor, |scene| {
    let said = scene.run(&["--debug", "do", "sh", "-c", "echo >a; mv a b; rm b"]).stderr;
    let acts: Vec<_> = said.lines().filter_map(|line| line.strip_prefix("cloison: allowed to ")).collect();
    let acts = acts.join(",").replace(scene.workspace.to_str().unwrap(), "");
    assert_eq!(acts, "create /a,rename /a,rename to /b,remove /b");
});
