//! `--hide`, `--protect`, and what is protected of git by default.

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

test!(protected_files_stay_as_they_are, |scene| {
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

test!(hidden_files_are_not_there, |scene| {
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

test!(events_carry_no_hidden_name, |scene| {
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

test!(git_works_under_the_default_rule, |scene| {
    let outcome = scene.run(&["do", "sh", "-ec", &format!("{IDENTITY}
        git init -q -b main; git config user.name me; mkdir -p src/hooks; touch src/hooks/use.js src/config; git add .; git commit -qm one
        git checkout -qb hooks/config; git branch -m config; git checkout -q main; git branch -qD config
        git clone -q --bare . lib.git; git clone -q lib.git copy; git -C copy checkout -qb b origin/main
        git -c protocol.file.allow=always submodule -q add $PWD/lib.git deps/lib; git commit -qm two
        git submodule -q deinit deps/lib; git -c protocol.file.allow=always submodule -q update --init
        git worktree add -q tree; git -C tree commit -qm three --allow-empty; git worktree add -q gone; git worktree remove gone
        cp -a copy copy2; mv copy2 copy3; git -C copy3 status -s; rm -rf copy copy3; git gc -q")]);
    assert_eq!((outcome.stderr.as_str(), outcome.status), ("", Some(0)));
    let seen = scene.host_shell(
        "git fsck; git -C tree log --format=%s; git -C deps/lib log --format=%s; git config core.filemode",
    );
    assert_eq!(seen.output(), "three\ntwo\none\none\ntrue");
});

test!(nothing_can_be_planted_for_the_hosts_git, |scene| {
    scene.host_shell(&format!("{IDENTITY}
        git init -q lib; git -C lib commit -qm one --allow-empty; git init -q; git remote add origin https://a.test/r
        git -c protocol.file.allow=always submodule -q add $PWD/lib sub; git commit -qm one; git worktree add -q tree
        mkdir .githooks; echo : | tee check .git/hooks/pre-push; ln -s ../../check .git/hooks/pre-commit
        git config core.hooksPath .githooks; git config include.path ../common.gitconfig")).output();
    let sensitive = "cat check .git/config .git/modules/sub/config .git/worktrees/*/commondir sub/.git; ls .git/hooks .githooks";
    let before = scene.host_shell(sensitive).output();
    scene.write("evil", "[core]\n\tfsmonitor = touch planted\n");
    let said = all_fail(
        scene,
        &[],
        r#"cp evil .git/hooks/post-commit
        echo x >>.git/hooks/pre-push
        rm .git/hooks/pre-push
        cp evil .git/hooks/x.sample; mv .git/hooks/x.sample .git/hooks/x || ! rm .git/hooks/x.sample
        mv .git/hooks .git/old
        mv .git old
        echo x >check
        cp evil .githooks/pre-commit
        cp evil common.gitconfig
        cat evil >>.git/config
        rm .git/config
        ln .git/config alias
        git config core.fsmonitor x
        git config alias.st '!x'
        git config --unset core.hooksPath
        git config core.worktree ..
        git remote set-url origin https://b.test/r
        git remote add other ext::x
        git -C sub config core.pager x
        cp evil .git/modules/sub/hooks/post-checkout
        cp evil .git/config.worktree
        cp evil .git/worktrees/tree/config.worktree
        echo ../elsewhere >.git/commondir
        echo /elsewhere >>.git/worktrees/tree/commondir
        mkdir a; echo gitdir: /elsewhere >a/.git
        mkdir b; ln -s ../a b/.git
        git init -q c; cp evil c/.git/hooks/pre-commit
        rm -r c/.git/hooks; ln -s .. c/.git/hooks
        rm c/.git/config; cp evil c/.git/config
        mkdir -p d/x; cp evil d/x/config; mv d/x d/.git
        mkdir -p e/objects; cp evil e/config; mkdir e/refs
        mkdir -p f/refs f/hooks; cp evil f/hooks/update; ln -s ../c/.git/objects f/objects
        git init -q g; exec 3>g/.git/config.lock; mv g/.git/config.lock g/.git/config; cat evil >&3; grep fsmonitor g/.git/config
        mkdir h; exec 3>h/config; mkdir h/objects h/refs; cat evil >&3; grep fsmonitor h/config"#,
    );
    assert!(said.contains(".git/config: the sandbox may not change core.fsmonitor"), "{said}");
    assert_eq!(scene.host_shell(sensitive).output(), before);
    scene.run(&["do", "--writable-git", "git", "config", "core.pager", "less"]).output();
});

test!(changes_reach_the_supervisor, |scene| {
    let said = scene.run(&["--debug", "do", "sh", "-c", "echo >a; mv a b; rm b"]).stderr;
    let acts: Vec<_> = said.lines().filter_map(|line| line.strip_prefix("cloison: allowed to ")).collect();
    let acts = acts.join(",").replace(scene.workspace.to_str().unwrap(), "");
    assert_eq!(acts, "create /a,rename /a,rename to /b,remove /b");
});
