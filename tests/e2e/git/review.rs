//! Commits, branches and stashes under `--review`.

use super::on_host;
use crate::harness::*;

/// `held` runs a script under review, and `shown` is the diff without ids.
const TOOLS: &str = r#"held() { inside --review --name=r "$1"; }
shown() { cloison diff r --stat | sed -E 's/[0-9a-f]{7,} //g'; }
state() { git fsck --no-dangling; git status -sb; git log --format=%s | xargs; git for-each-ref --format='%(refname:short) %(subject)' refs/heads refs/tags; git stash list; }
"#;
const WORK: &str = r#"echo old >other; repo; git branch gone; echo first >file; git stash -qm earlier; echo mine >other
    held 'git stash -qm yours; git switch -qc side; echo s >s; git add s; git commit -qm aside; git tag v1; git switch -q main
        echo new >file; git commit -qam second; git branch -qd gone; git gc -q; git config pull.ff only; echo staged >new; git add new'
    git log --all --format=%s | grep -c second || :; shown; git status -s; cloison apply r 2>&1 | cut -d';' -f1; state; git show stash:other; git config pull.ff
"#;
const AFTER_WORK: &str = "0\ndeleted  the branch gone\nmoved    the branch main\n  second | file\nadded    the branch side\n  aside | s
added    the tag v1\n  aside | s\nadded    a stash\n  On main: yours | other
modified file | +1 -1\nadded    new | +1 -0\nmodified other | +1 -1\n3 files changed, +3 -2\n M other
cloison: the review removed the branch gone\n## main\nA  new\nsecond first\nmain second\nside aside\nv1 aside
stash@{0}: On main: yours\nstash@{1}: On main: earlier\nmine\nonly";

git_test!(commits_branches_and_stashes_are_shown_and_arrive, |scene| {
    assert_eq!(on_host(scene, &format!("{TOOLS}{WORK}")), AFTER_WORK);
});

git_test!(what_the_host_did_meanwhile_stays, |scene| {
    let script = r#"echo old >other; repo
        held 'echo guest >other; git stash -qm guests; echo new >file; git commit -qam guest; git gc -q'
        echo x >other; git stash -qm hosts; echo mine >other; git commit -qam host; shown | head -1; cloison apply r 2>&1; state"#;
    let seen = "added    the branch main-r, since the branch main has changed on the host
cloison: the branch main has changed on the host meanwhile, so the review's commits are on the branch main-r
## main\n M file\nhost first\nmain host\nmain-r guest\nstash@{0}: On main: guests\nstash@{1}: On main: hosts";
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), seen);
});

git_test!(a_git_directory_outside_the_workspace_is_held_back_too, |scene| {
    let script = r#"mkdir app lib; touch app/a lib/b; repo; git worktree add -q ../linked
        for place in app ../linked/app; do (cd $place
            held 'git switch -qc new-$(git branch --show-current); echo $PWD >a; git commit -qam inside'; held 'git log -1 --format=%s'
            git log -1 --format=%s; shown | grep -c inside; cloison apply r; git status -sb; git log -1 --format=%s)
        done"#;
    let seen = ["main", "linked"].map(|it| format!("inside\nfirst\n1\n## new-{it}\ninside"));
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), seen.join("\n"));
});

git_test!(new_repositories_arrive_and_nothing_is_planted, |scene| {
    let script = r#"repo; repo library; git config --global alias.x status
        held 'git clone -q library copy; git submodule -q add $PWD/library sub; git commit -qm sub; git worktree add -q tree
            for it in . copy; do git -C $it config core.pager evil; echo evil >$it/.git/hooks/pre-commit; done
            rm -rf library/.git/objects/*' >/dev/null
        cloison diff r | grep -c '^diff.*/.git/' || :; cloison apply r
        for it in . copy sub tree library; do git -C $it fsck; git -C $it log -1 --format=%s; done; git -C copy config remote.origin.pushurl | cut -c-9
        grep -rl evil . || :"#;
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), "0\nsub\nfirst\nfirst\nsub\nfirst\n/dev/null");
});

git_test!(commits_can_be_taken_without_files_and_files_without_commits, |scene| {
    let script = r#"repo; held 'touch a b; git add -A; git commit -qm "two
diff --git a/x b/x"'
        cloison diff r | git apply --stat | wc -l; cloison diff r --json | grep -e '"subject"' -e '"ref"' | xargs
        cloison apply r a 2>&1; git log -1 --format=%s; cloison apply r .git; git status -s; cloison apply r; git status -s; git log --format=%s | wc -l"#;
    let seen = "3\nref: refs/heads/main, subject: two,\ncloison: commits, branches or stashes stay in the review: `cloison apply r .git` takes them\nfirst\n D b\n2";
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), seen);
});

git_test!(staging_and_a_moved_repository_arrive, |scene| {
    let script = r#"repo; repo old; held 'touch new; git add new; mv old moved'; touch file; git status >/dev/null
        cloison apply r 2>&1 | cut -d';' -f1; git status -s; git -C moved log --format=%s"#;
    let told = "cloison: the sandbox removed the repository /workspace/old/.git";
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), format!("{told}\nA  new\n?? moved/\nfirst"));
});

git_test!(a_commit_of_the_hosts_is_never_undone, |scene| {
    let script = r#"touch a b; repo; git pack-refs --all; mine() { echo $1 >>b; touch $1; git add b $1; git commit -qm $1; }
        held 'touch a; git status >/dev/null'; mine one; held 'echo guest >>a; git commit -qm guest a'; cloison apply r
        git show --format=%s --name-only | xargs
        held 'echo staged >>a; git add a'; mine two; cloison apply r; git status -s; git checkout -q a
        held 'echo again >>a; git add a'; mine three; held 'git commit -qm late'; cloison apply r 2>/dev/null
        git show --format=%s --name-only main-r | xargs; git log --format=%s | xargs"#;
    assert_eq!(
        on_host(scene, &format!("{TOOLS}{script}")),
        "guest a\n M a\nlate a\nthree two guest one first"
    );
});

git_test!(what_the_host_staged_meanwhile_stays_staged, |scene| {
    let script = r#"touch gone; repo; held 'echo new >file; git commit -qam guest'
        echo staged >mine; git add mine; echo later >mine; git rm -q gone; cloison apply r; git status -s; git show :mine"#;
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), "D  gone\nAM mine\nstaged");
});

/// The guest only packs the refs, and makes one. Then the host removes, rewinds and drops some.
const PACKING: &str = r#"repo; git commit -qm second --allow-empty; git branch packed; git tag old; git pack-refs --all
    git branch loose; git branch rewound; git tag new; for it in one two; do echo $it >file; git stash -qm $it; done
    held 'git gc -q; git branch own'
    git branch -qD packed loose; git tag -d old new >/dev/null; git branch -f rewound HEAD^; git stash drop -q
    held true; shown; git stash drop -q; git gc -q; shown; cloison apply r; state"#;
const AFTER_PACKING: &str =
    "added    the branch own\n0 files changed, +0 -0\nadded    the branch own\n0 files changed, +0 -0
## main\nsecond first\nmain second\nown second\nrewound first";

git_test!(refs_that_the_guest_only_packed_stay_as_the_host_left_them, |scene| {
    assert_eq!(on_host(scene, &format!("{TOOLS}{PACKING}")), AFTER_PACKING);
});

git_test!(a_ref_that_the_host_moved_and_packed_is_not_overwritten, |scene| {
    let script = r#"repo; git commit -qm second --allow-empty; git branch side; git pack-refs --all
        held 'git branch -f side HEAD^; git branch twice HEAD^; git commit -qm guest --allow-empty'
        git switch -q side; git commit -qm host --allow-empty; git branch twice; git branch -f main main^; git pack-refs --all
        cloison apply r 2>/dev/null; state"#;
    let seen = "## side\nhost second first\nmain first\nmain-r guest\nside host\ntwice host";
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), seen);
});

git_test!(a_removed_repository_is_shown_and_set_aside, |scene| {
    let script = r#"repo; repo library; repo plain; held 'rm -rf library plain/.git'; held 'ls -A . plain | xargs'
        shown; git -C library log --format=%s; cloison apply r 2>&1 | cut -d';' -f1; ls -A . plain | xargs
        for it in ~/.local/state/cloison/removed/*/*; do git -C $it fsck; git -C $it log --format=%s; done"#;
    let seen = ".: .git file plain plain: file
deleted  the repository in library/.git\ndeleted  the repository in plain/.git\ndeleted  library/file | +0 -1\n1 file changed, +0 -1\nfirst
cloison: the sandbox removed the repository /workspace/library/.git
cloison: the sandbox removed the repository /workspace/plain/.git\n.: .git file plain plain: file\nfirst\nfirst";
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), seen);
});

/// Debian 12's git has no reftable, so `.ci/run` runs this only where a newer one is installed.
mod reftable {
    use super::*;

    const NEW_FORMAT: &str = "export GIT_DEFAULT_REF_FORMAT=reftable GIT_DEFAULT_HASH=sha256\n";

    #[test]
    #[ignore = "needs git 2.45"]
    fn what_was_only_packed_stays_as_the_host_left_it() {
        Scene::for_each_caller("seccomp", |scene| {
            assert_eq!(on_host(scene, &format!("{NEW_FORMAT}{TOOLS}{PACKING}")), AFTER_PACKING);
        });
    }

    #[test]
    #[ignore = "needs git 2.45"]
    fn history_is_kept_and_applied() {
        Scene::for_each_caller("seccomp", |scene| {
            assert_eq!(on_host(scene, &format!("{NEW_FORMAT}{TOOLS}{WORK}")), AFTER_WORK);
            let script = r#"test -e .git/reftable; inside 'git branch -qD side; git tag -d v1 >/dev/null; git stash drop -q; git gc -q --prune=now' >../said
                git gc -q --prune=now; cut -d';' -f1 ../said; sed 's/.*there: //' ../said | sh -e; git log -1 --format=%s side; git show stash:other"#;
            let told = ["removed the branch side", "dropped a stash", "removed the tag v1"]
                .map(|it| format!("cloison: the sandbox {it}\n"));
            assert_eq!(on_host(scene, script), format!("{}aside\nmine", told.concat()));
        });
    }
}

git_test!(a_repository_that_another_replaces_is_set_aside, |scene| {
    let seen = on_host(
        scene,
        r#"repo lib; repo same; git -C lib branch mine; git -C lib config user.name Old; repo new; git -C new commit -qm new --amend
        git -C same config alias.x status; inside --review --name r 'rm -rf lib; git clone -q new lib; mv same away || :; mv away same || :' >/dev/null
        cloison diff r --stat 2>&1 | grep 'the repository'; cloison apply r 2>../said; cut -d';' -f1 ../said
        cd lib; git fsck --no-dangling; git status -s; git log --all --format=%s; git branch; git config user.name
        git -C $(sed 's/.* kept as //' ../../said) branch; git -C ../same config alias.x"#,
    );
    let told = "deleted  the repository in lib/.git\ncloison: the sandbox removed the repository /workspace/lib/.git";
    assert_eq!(seen, format!("{told}\nnew\n* main\nMe\n* main\n  mine\nstatus"));
});
