//! A commit, stash or staged file by which the host's git would put a guest's hook in place is held back.

use super::on_host;
use crate::harness::*;
use rustix::process::Signal;

/// The user has had three versions of a hook. In a guest, `stage` stages another and `plant` prints a new commit with it.
/// `use_all` has the host's git put in place all that it would unasked, and prints the versions that it meets.
const HOOKED: &str = r#"mkdir .githooks; hook() { printf '#!/bin/sh\n# %s\n' $1 >.githooks/pre-commit; chmod +x .githooks/pre-commit; }
    hook old; repo; git config core.hooksPath .githooks; hook mine; git commit -qam mine
    git switch -qc side; hook side; git commit -qam side; hook side2; git commit -qam side2; git switch -q main
    cat >.git/description <<'END'
stage() { git update-index --add --cacheinfo ${2:-100755},$(printf '#!/bin/sh\n# evil\n' | git hash-object -w --stdin),${1:-.githooks/pre-commit}; }
plant() { (export GIT_INDEX_FILE=/tmp/index; git read-tree HEAD; [ -z "$3" ] || git rm -qr --cached $3; stage "$@"; git commit-tree -p HEAD -m planted $(git write-tree)); }
END
    guest() { inside $2 ". $PWD/.git/description; $1" | sed 's/^cloison: //' >../said; cut -d, -f1 ../said; }
    use_all() {
        for it in 'rebase --continue' 'rebase --abort' 'restore .' 'stash pop' 'commit -m mine' stash 'reset --hard' 'reset --hard ORIG_HEAD'; do
            git $it >/dev/null 2>&1 || :; cat .githooks/*
        done | grep -v '^#!' | sort -u | xargs
    }
"#;

fn hooked(scene: &Scene, script: &str) -> String {
    on_host(scene, &format!("{HOOKED}{script}"))
}

git_test!(a_branch_keeps_its_last_harmless_value_and_no_work_is_lost, |scene| {
    let seen = hooked(
        scene,
        r#"guest 'echo a >a; git add a; git commit -qm harmless; stage; git commit -qm planted; echo b >b; git add b; git commit -qm later
            touch .git/refs/heads/main.lock' >/dev/null; cut -d';' -f1 ../said; git status -s; use_all
        git reflog expire --expire=now --all; git gc -q --prune=now; sed 's/.*read it: //' ../said | sh -e
        git log --format=%s | xargs; tail -1 .githooks/pre-commit"#,
    );
    let told = "the sandbox's work on the branch main is held back, since it changes \
        /workspace/.githooks/pre-commit, which git runs or obeys";
    assert_eq!(seen, format!("{told}\nA  b\n# mine\nlater planted harmless mine first\n# evil"));
});

git_test!(every_kind_of_ref_is_held_back, |scene| {
    let seen = hooked(
        scene,
        r#"git pack-refs --all; echo mine >file; git stash -q; before=$(git for-each-ref)
        guest 'bad=$(plant); git tag -am v1 v1 $bad; git update-ref refs/remotes/origin/main $(plant .GITHOOKS/post-commit)
            git branch -f side $(git commit-tree -p $bad -m undone HEAD^{tree}); git branch link $(plant .githooks 120000 .githooks)
            git pack-refs --all; echo $bad >.git/MERGE_MSG; echo ref: MERGE_MSG >.git/refs/heads/alias; printf "$bad\tx" >.git/refs/heads/odd
            echo 1234567890123456789012345678901234567890 >.git/refs/heads/missing
            git stash store -m x $(git commit-tree -p HEAD -p $bad -m stash $bad^{tree}); echo $bad >.git/ORIG_HEAD; echo $bad >.git/HEAD' | grep -c 'held back'
        [ "$before" = "$(git for-each-ref | grep -v refs/cloison/held)" ] || git for-each-ref; git status -sb; git stash list | wc -l; use_all"#,
    );
    assert_eq!(seen, "9\n## main\n1\n# mine");
});

git_test!(staged_hooks_and_unfinished_commands_are_held_back, |scene| {
    let forge = "import hashlib, sys
index = open('.git/index', 'rb').read()[:-20].replace(*map(bytes.fromhex, sys.argv[1:]))
open('.git/index.lock', 'wb').write(index + hashlib.sha1(index).digest())";
    scene.write("../forge.py", forge);
    let seen = hooked(
        scene,
        r#"guest 'stage; stage .githooks/post-commit; echo new >file; git add file'; git status -s; use_all
        git read-tree HEAD; guest 'python3 ../forge.py $(git rev-parse HEAD^{tree} $(plant)^{tree}); mv .git/index.lock .git/index' --ro=../forge.py; use_all
        guest 'GIT_SEQUENCE_EDITOR="printf \"break\npick $(plant | cut -c-9)\n\" >" git rebase -qi HEAD 2>/dev/null'; use_all; git switch -q main
        guest 'git commit -qm a --allow-empty; git format-patch -2 --always --stdout $(plant) >/tmp/mail; git am /tmp/mail >/dev/null 2>&1 || :'
        git am --skip 2>/dev/null || use_all"#,
    );
    let [staged, unfinished] = ["a file that the sandbox staged", "the sandbox's unfinished rebase"];
    let staged = format!("{staged} is held back\n");
    assert_eq!(
        seen,
        format!("{staged}{staged}M  file\n# mine\n# mine\n{unfinished}\n# mine\n{unfinished}\n# mine")
    );
});

git_test!(your_own_versions_of_hooks_arrive, |scene| {
    let seen = hooked(
        scene,
        r#"guest 'git switch -q side; tail -1 .githooks/pre-commit; git switch -q main; git branch early side~; git branch undone $(git commit-tree -p HEAD -m undo HEAD~^{tree})
            git commit -qm a --allow-empty; git merge -q -m merge side; git status -s' | cut -d: -f1
        guest 'echo new >file; git commit -qam next'; git show --format= --name-only; git status -s
        hook edited; guest 'git update-index --cacheinfo 100755,$(git hash-object -w .githooks/pre-commit),.githooks/pre-commit; git commit -qm edited'
        git status -s; git for-each-ref --format='%(refname:short) %(subject)' | xargs"#,
    );
    let refs = "early side main edited side side2 undone undo";
    assert_eq!(
        seen,
        format!("# side2\n/workspace/.githooks/pre-commit\nfile\n M .githooks/pre-commit\n{refs}")
    );
});

git_test!(a_moved_repository_and_a_review_are_checked_too, |scene| {
    let seen = hooked(
        scene,
        r#"guest 'git update-ref HEAD $(plant)' '--review --name r' >/dev/null; cloison apply r 2>&1 | grep -c 'held back'; use_all
        repo a/lib; git -C a/lib config core.hooksPath .githooks
        guest 'cd a/lib; git update-ref HEAD $(plant); cd ../..; mkdir -p full/x; mv -T a full 2>/dev/null || mv a b'; git -C b/lib log --format=%s"#,
    );
    let told = "the sandbox's work on the branch main is held back";
    assert_eq!(seen, format!("1\n# mine\n{told}\nfirst"));
});

#[test]
#[ignore = "needs git 2.45"]
fn a_reftable_is_checked_too() {
    Scene::for_each_caller("seccomp", |scene| {
        let script = "guest 'git update-ref HEAD $(plant); git update-ref ORIG_HEAD HEAD; git stash store $(git commit-tree -p HEAD -p HEAD~ -m x HEAD^{tree})'; use_all";
        let seen = on_host(scene, &format!("export GIT_DEFAULT_REF_FORMAT=reftable; {HOOKED}{script}"));
        let told =
            "the sandbox's work on the branch main is held back\na stash of the sandbox's is held back";
        assert_eq!(seen, format!("{told}\n# mine"));
    });
}

git_test!(files_held_open_from_one_command_to_the_next_are_checked, |scene| {
    let seen = hooked(
        scene,
        r#"echo edit >file; git stash -q; mkfifo ../in; cloison do -d --name box; trap 'cloison delete -f box' EXIT
        cloison exec box -- sh -c '. .git/description; bad=$(plant); cd .git; exec 3>ORIG_HEAD.lock 4<>refs/heads/main 5>>logs/refs/stash; mv ORIG_HEAD.lock ORIG_HEAD
            exec 6>MERGE_HEAD; echo ready; read line; echo $bad >&3; echo $bad >&4; echo $bad >&6; echo "$bad $bad a <a> 1 +0000" >&5' <../in >../out 2>../said &
        exec 7>../in; until [ -s ../out ]; do sleep 0.01; done; cloison exec box -- true; echo >&7; wait
        git log -g --format=%s stash | cut -c-6; test ! -e .git/MERGE_HEAD; use_all"#,
    );
    assert_eq!(seen, "WIP on\n# mine");
});

git_test!(a_killed_supervisors_settlement_is_finished, |scene| {
    hooked(scene, "");
    let subject = || on_host(scene, "git log -1 --format=%s");
    let journals = || on_host(scene, "ls ${XDG_STATE_HOME:-~/.local/state}/cloison/unsettled | wc -l");
    for is_crash in [false, true] {
        let mut guest = scene.start_shell();
        assert_eq!(guest.ask(". .git/description; git update-ref HEAD $(plant); echo done"), "done");
        let is_watcher = |pid: &u32| {
            std::fs::read(format!("/proc/{pid}/cmdline")).unwrap().starts_with(b"/proc/self/exe\0settle")
        };
        let (watchers, jailed): (Vec<_>, Vec<_>) =
            children_of(guest.child.id()).into_iter().partition(is_watcher);
        assert_eq!(watchers.len(), 1);
        if is_crash {
            signal(watchers[0], Signal::KILL);
        }
        signal(guest.child.id(), Signal::KILL);
        if is_crash {
            eventually(|| {
                jailed.iter().all(|pid| {
                    std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count) <= 1
                        && status_field(*pid, "State").is_none_or(|state| state == "Z")
                })
            });
            assert_eq!(subject(), "planted");
            assert!(on_host(scene, "inside true").contains("the branch main is held back"));
        }
        eventually(|| journals() == "0");
        assert_eq!(subject(), "mine");
    }
});
