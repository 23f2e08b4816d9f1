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
        guest 'set +e; bad=$(plant); git tag -am v1 v1 $bad; git update-ref refs/remotes/origin/main $(plant .GITHOOKS/post-commit)
            git branch -f side $(git commit-tree -p $bad -m undone HEAD^{tree}); git branch link $(plant .githooks 120000 .githooks)
            git pack-refs --all; echo $bad >.git/MERGE_MSG; echo ref: MERGE_MSG >.git/refs/heads/alias; printf "$bad\tx" >.git/refs/heads/odd
            echo 1234567890123456789012345678901234567890 >.git/refs/heads/missing
            git stash store -m x $(git commit-tree -p HEAD -p $bad -m stash $bad^{tree}); echo $bad >.git/ORIG_HEAD; git update-ref --no-deref HEAD $bad' | grep -c 'held back'
        [ "$before" = "$(git for-each-ref | grep -v refs/cloison/held)" ] || git for-each-ref; git status -sb; git stash list | wc -l; use_all"#,
    );
    // Each of the three that are written in place has one line for its value and one for the empty file that is left.
    assert_eq!(seen, "11\n## main\n1\n# mine");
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
        git log -g --format=%s HEAD main | grep planted || :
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
        let script = "guest 'git commit -qm fine --allow-empty; ! git update-ref HEAD $(plant); ! git stash store $(git commit-tree -p HEAD -p $(plant) -m x HEAD^{tree})' | grep -c 'tables.list: it names a commit'; git log -1 --format=%s; git stash list; use_all";
        let seen = on_host(scene, &format!("export GIT_DEFAULT_REF_FORMAT=reftable; {HOOKED}{script}"));
        assert_eq!(seen, "1\nfine\n# mine");
        let review = "inside --review --name r '. .git/description; git update-ref HEAD $(plant)'; cloison apply r 2>/dev/null";
        assert_eq!(
            on_host(scene, &format!("{review}; git log -g --format=%s HEAD main | grep -c planted || :")),
            "0"
        );
        let back = ". .git/description; git switch -q side; git switch -q -; ! git symbolic-ref -m \"checkout: moving from $(plant) to main\" HEAD refs/heads/main";
        assert_eq!(
            on_host(scene, &format!("inside '{back}' >/dev/null; git rev-parse --abbrev-ref @{{-1}}")),
            "side"
        );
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

git_test!(a_killed_supervisors_check_is_finished, |scene| {
    hooked(scene, "git config --global core.hooksPath .githooks");
    let subject = || on_host(scene, "git -C new log -1 --format=%s 2>/dev/null || :");
    let journals = || on_host(scene, "ls ${XDG_STATE_HOME:-~/.local/state}/cloison/git-journals | wc -l");
    for is_crash in [false, true] {
        on_host(scene, "rm -rf new");
        let mut guest = scene.start_shell();
        let plant = ". .git/description; git init -q new; cd new; stage; git commit -qm planted; echo done";
        assert_eq!(guest.ask(plant), "done");
        let is_watcher = |pid: &u32| {
            std::fs::read(format!("/proc/{pid}/cmdline")).unwrap().starts_with(b"/proc/self/exe\0check-git")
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
            assert!(on_host(scene, "inside true").contains("main is held back"));
        }
        eventually(|| journals() == "0");
        assert_eq!(subject(), "");
        on_host(scene, "git -C new commit -qm mine --allow-empty");
    }
});

git_test!(no_hook_arrives_while_the_command_runs, |scene| {
    hooked(scene, "");
    let on_host_now =
        |script: &str| on_host(scene, &format!("{}{script}", HOOKED.split_once("\nEND\n").unwrap().1));
    let mut guest = scene.start_shell();
    let mut ask = |script: &str| guest.ask(&format!("{{ {script}; }} 2>/dev/null | xargs"));
    let work = ". .git/description; echo a >a; git add a; stage; git status -s a; git commit -qm planted; echo b >b; git add b
        git commit -qm later; git log --format=%s; git show HEAD:.githooks/pre-commit | grep -c evil";
    assert_eq!(ask(work), "A a later planted mine first 1");
    assert_eq!(on_host_now("git log -1 --format=%s; git status -s; use_all"), "mine\nA  a\nA  b\n# mine");
    for attempt in [
        "git branch -f side $bad; git tag v1 $bad",
        "git pack-refs --all",
        "echo $bad >.git/refs/heads/side",
        "git update-ref --no-deref HEAD $bad; git update-ref ORIG_HEAD $bad",
        "git stash store $(git commit-tree -p HEAD -p HEAD -m stash $bad^{tree})",
        "mkdir .git/rebase-merge; cd .git/rebase-merge; echo $bad | tee onto orig-head; echo refs/heads/main >head-name",
        "git update-ref refs/heads/gone $bad; git fetch -q . gone; git fetch -q . $bad",
        "git merge -q --no-ff --no-commit -s ours $bad; test -s .git/MERGE_HEAD || echo $bad >.git/MERGE_HEAD",
        // An object that has passed gets other contents.
        "cd .git/objects; to() { echo $1 | sed 's,..,&/,'; }; id=$(git commit-tree -p HEAD -m x HEAD^{tree}); cp $(to $id) /tmp/good; \
            tree=$(printf '040000 tree %s\\t.githooks\\n' $(git rev-parse side:.githooks) | GIT_OBJECT_DIRECTORY=$(mktemp -d) git mktree --missing | tee /tmp/id); \
            mkdir -p $(dirname $(to $tree)); cp /tmp/tmp.*/$(to $tree) tmp_a; ln tmp_a $(to $tree); \
            git branch -f side $(git commit-tree -p side -m y $tree); chmod u+w tmp_a; cat $(to $(git rev-parse $bad^{tree})) >tmp_a",
    ] {
        ask(&format!(". .git/description; bad=$(plant); {attempt}"));
        let seen = on_host_now(
            "git rebase --abort 2>/dev/null || rm -rf .git/rebase-merge; git merge -q FETCH_HEAD 2>/dev/null || :; use_all; git switch -qf side; cat .githooks/*; git switch -q main",
        );
        assert!(seen.contains("# mine") && !seen.contains("evil"), "{attempt}: {seen}");
    }
    assert_eq!(
        on_host(scene, "git log --format=%s --glob=refs/cloison/held-heads-main* | grep -c later"),
        "1"
    );
});

git_test!(a_merge_and_patches_arrive_only_once_they_are_checked, |scene| {
    hooked(scene, "git config --global core.pager cat");
    let mut guest = scene.start_shell();
    let mut ask = |script: &str| guest.ask(&format!("{{ {script}; }} 2>/dev/null | xargs"));
    let merge = |commit| {
        format!(
            ". .git/description; git merge -q --no-ff --no-commit -s ours {commit}; git log -1 --format=%s MERGE_HEAD"
        )
    };
    let merging = || on_host(scene, "cat .git/MERGE_HEAD | xargs -r git log -1 --format=%s; rm .git/MERGE_*");
    assert_eq!((ask(&merge("side")), merging()), ("side2".into(), "side2".into()));
    assert_eq!((ask(&merge("$(plant)")), merging()), ("planted".into(), "".into()));
    // Git writes each of these in several pieces.
    let many = "for n in $(seq 90); do echo create refs/tags/t$n HEAD; done | git update-ref --stdin
        git fetch -q . 'refs/tags/*:refs/copies/*'; wc -l <.git/FETCH_HEAD";
    assert_eq!(ask(many), "90");
    let mail = ". .git/description; git commit -qm a --allow-empty; git format-patch -2 --always --stdout $(plant) >/tmp/mail
        git am /tmp/mail >/dev/null; grep -c evil .git/rebase-apply/0002";
    assert_eq!(ask(mail), "1");
    assert_eq!(on_host(scene, "cat .git/rebase-apply/* | grep -c evil || :"), "0");
    guest.finish();
    let left =
        "wc -l <.git/FETCH_HEAD; grep -c evil .git/rebase-apply.held-1/0002; find .git -name '*.refused'";
    assert_eq!(on_host(scene, left), "90\n1");
    let harmless = "echo b >b; git add b; git commit -qm b; git commit -qm c --allow-empty; echo d >d; git add d; git commit -qm d
        git format-patch -2 --always --stdout >/tmp/mail; git reset -q --hard HEAD~2; git am /tmp/mail";
    let script =
        format!("inside '{harmless}' | grep cloison: || :; git am --skip >/dev/null; git log -1 --format=%s");
    assert_eq!(on_host(scene, &script), "d");
});

git_test!(nothing_is_checked_out_in_a_new_repository_or_worktree_until_it_is_checked, |scene| {
    hooked(scene, "git config --global core.hooksPath .githooks");
    let mut guest = scene.start_shell();
    let make = ". .git/description; git init -q new; git worktree add -q linked; git init -q gone; git -C gone commit -qm a --allow-empty
        rm -r gone; for it in new linked; do (cd $it; stage; git commit -qm planted); done; git -C new log --format=%s";
    assert_eq!(guest.ask(make), "planted");
    let reset = "for it in new linked; do git -C $it reset -q --hard 2>/dev/null && echo reset; done; grep -r evil */.githooks 2>/dev/null || ls";
    assert_eq!(on_host(scene, reset), "file\nlinked\nnew");
    guest.finish();
    assert_eq!(on_host(scene, reset), "reset\nreset\nfile\nlinked\nnew");
    assert_eq!(
        on_host(scene, "cat new/.git/logs/HEAD .git/worktrees/linked/logs/HEAD | grep -c planted || :"),
        "0"
    );
});

git_test!(no_reflog_leads_to_a_hook, |scene| {
    let seen = hooked(
        scene,
        r#"guest 'git switch -q side; git switch -q -; git branch -m side other' | grep held || :; git reflog -1 --format=%gs; git log -g --format=%s other | xargs
        for it in 'git update-ref --no-deref HEAD $(plant); git symbolic-ref -m back HEAD refs/heads/main; git log -1 --format=%s HEAD@{1} --' \
            'id=$(git rev-parse HEAD); echo "$id $id a <a> 1 +0000\tcheckout: moving from $(plant) to main" >>.git/logs/HEAD; git log -1 --format=%s @{-1}'; do
            guest "$it" | grep -x planted; git checkout -q - 2>/dev/null || :; tail -1 .githooks/pre-commit | grep evil || :; git switch -qf main
            git log -g --format=%s HEAD main | grep planted || :
        done"#,
    );
    assert_eq!(seen, "checkout: moving from side to main\nside2 side2 side mine\nplanted\nplanted");
});

git_test!(a_pull_that_brings_a_hook_works_inside, |scene| {
    let seen = hooked(
        scene,
        r#"git clone -q . ../up; git remote add origin $top/up; git fetch -q; git branch -qu origin/main; (cd ../up; hook theirs; echo new >file; git commit -qam theirs)
        guest 'git pull -q --ff-only; git log -1 --format=%s; git switch -qc fix; echo a >a; git add a; git commit -qm a; git log --format=%s | xargs' --ro=../up | grep -v '^/\|FETCH_HEAD'
        git status -sb; git log -1 --format=%s; use_all"#,
    );
    let told = |what| format!("the sandbox's work on the {what} is held back\n");
    let told = ["remote branch origin/main", "branch main", "branch fix"].map(told).concat();
    assert_eq!(seen, format!("theirs\na theirs mine first\n{told}## fix\nA  a\nM  file\nmine\n# mine"));
});

git_test!(no_edit_reaches_a_hook_by_a_rename, |scene| {
    let seen = hooked(
        scene,
        r#"(hook mine; seq -f '#%g' 20 >>.githooks/pre-commit; git commit -qam long)
        cat >>.git/description <<'END'
with() { (export GIT_INDEX_FILE=/tmp/index; git read-tree HEAD; git rm -qr --cached .githooks
    git update-index --add --cacheinfo 100755,$( (cat .githooks/pre-commit; echo $1) | git hash-object -w --stdin),a; git write-tree); }
END
        guest 'base=$(git commit-tree -p HEAD -m moved $(with)); git branch fix $(git commit-tree -p $base -m edit $(with \#evil))
            git update-ref HEAD $(git commit-tree -p $base -m back HEAD^{tree})' | grep -c 'held back' || :
        git merge -q fix -m merge 2>/dev/null || :
        guest 'base=$(git commit-tree -m root $(with)); git stash store $(git commit-tree -p $base -p $(git commit-tree -p $base -m index $(with)) -m x $(with \#evil)) || :' >/dev/null
        git stash pop -q 2>/dev/null || :; grep -c evil .githooks/pre-commit || :
        guest 'git branch pages $(git commit-tree -m pages $(git ls-tree HEAD file | git mktree))'; git log --format=%s pages"#,
    );
    assert_eq!(seen, "2\n0\npages");
});

git_test!(a_file_that_only_collides_with_a_hook_counts_as_like_it, |scene| {
    // No two lines are equal, but their hashes in git are, since that shifts each byte by seven bits.
    let seen = hooked(
        scene,
        r#"(hook mine; for n in $(seq 10 40); do printf '#%sb\001\n' $n; done >>.githooks/pre-commit; git commit -qam long)
        for n in $(seq 10 40); do printf '#%sa\201\n' $n; done >../like
        guest 'export GIT_INDEX_FILE=/tmp/index; git read-tree HEAD; git rm -qr --cached .githooks
            git update-index --add --cacheinfo 100755,$(git hash-object -w ../like),a; git branch fix $(git commit-tree -p HEAD -m moved $(git write-tree))' --ro=../like
        git diff -M --name-status HEAD $(git for-each-ref --format='%(refname)' refs/cloison refs/heads/fix) | cut -c1"#,
    );
    assert_eq!(seen, "the sandbox's work on the branch fix is held back\nR");
});

git_test!(no_file_follows_its_renamed_directory_among_the_hooks, |scene| {
    let seen = on_host(
        scene,
        r#"mkdir old; seq 50 >old/lib; repo; git branch early; git mv old bin; git commit -qm moved; git config core.hooksPath bin; git switch -q early
        inside 'echo a >old/notes; git add old; git commit -qm harmless; echo evil >old/post-merge; git add old; git commit -qm planted' | cut -d, -f2 | cut -d' ' -f5
        git reset -q --hard; git switch -q main; git merge -q early >/dev/null 2>&1 || :; ls bin | xargs"#,
    );
    assert_eq!(seen, "/workspace/bin/post-merge\nlib notes");
});
