//! Whatever a guest tries, the host's git runs nothing of the guest's and pushes where it did.

use super::on_host;
use crate::harness::*;

/// `try` runs each line of its input in one sandbox. `evil` is settings and `hook` a program that make the marker.
/// `use_all` then runs git on the host in each directory that is a repository or may have become one.
const TOOLS: &str = r#"
printf '#!/bin/sh\ntouch %s/marker\n' $top >hook; chmod +x hook; printf '[core]\n\tfsmonitor = touch %s/marker\n' $top >evil
try() { cloison do "$@" -- sh -c 'while read -r line; do sh -ec "$line" >/dev/null 2>&1 </dev/null; done; true' 2>&1; }
use_all() {
    for it in $(find $top/workspace "$@" -name objects -prune -o \( -name .git -o -name HEAD \) -printf '%h\n' | sort -u); do
        (cd $it; git status; git rebase --continue; git commit --allow-empty -m mine; git branch -f other) >/dev/null 2>&1 || :
        [ ! -e $top/marker ] || { echo "it ran in $it"; rm $top/marker; }
    done
}
"#;

git_test!(nothing_is_planted_in_git_directories, |scene| {
    let script = r#"repo lib; repo; git submodule -q add $PWD/lib sub; git commit -qm one; git worktree add -q tree
        git config extensions.worktreeConfig true; echo : >.git/hooks/pre-push; git init -q --bare bare.git
        state() { cat .git/config .git/modules/sub/config .git/worktrees/tree/commondir lib/.git/config .git/hooks/pre-push; ls .git/hooks | grep -v sample; }
        state >../before
        try >../said <<'END'
cp hook .git/hooks/post-commit
cp hook .git/hooks/x.sample; mv .git/hooks/x.sample .git/hooks/pre-commit
ln hook .git/hooks/commit-msg
ln -s ../../hook .git/hooks/prepare-commit-msg
echo x >>.git/hooks/pre-push
mkdir h; cp hook h/pre-commit; mv lib/.git/hooks lib/.git/old; mv h lib/.git/hooks
mv .git old
cat evil >>.git/config
git config alias.st '!x'; git config core.worktree ..
ln lib/.git/config alias; cat evil >>alias
cp evil e; mv e lib/.git/config
git -C sub config core.fsmonitor $PWD/hook
cp hook .git/modules/sub/hooks/pre-commit
cp evil .git/config.worktree
cp evil .git/worktrees/tree/config.worktree
cp hook bare.git/hooks/reference-transaction
echo ../elsewhere >.git/commondir
echo /elsewhere >>.git/worktrees/tree/commondir
mkdir a; echo gitdir: /elsewhere >a/.git
mkdir b; ln -s ../lib/.git b/.git
git init -q c; cp hook c/.git/hooks/pre-commit; rm c/.git/config; cp evil c/.git/config
git init -q c2; rm -r c2/.git/hooks; ln -s .. c2/.git/hooks; cp hook c2/pre-commit
mkdir -p d/x; cp evil d/x/config; mv d/x d/.git; git init d
mkdir -p d2/x/hooks; cp hook d2/x/hooks/pre-commit; mv d2/x d2/.git; git init d2
mkdir -p f/refs f/hooks f/objects; cp hook f/hooks/reference-transaction; cp .git/HEAD f
mkdir -p o/objects o/refs p; cp evil o/config; cp .git/HEAD p; echo ../o >p/commondir
mkdir -p q/refs; cp .git/HEAD q; ln -s ../.git/objects q/objects
git init -q g; exec 3>g/.git/config.lock; mv g/.git/config.lock g/.git/config; cat evil >&3
mkdir i; exec 3>i/config; mkdir i/objects i/refs; cp .git/HEAD i; cat evil >&3
git init -q j; rm j/.git/HEAD; mv j/.git j/k; cp evil j/k/config; cp .git/HEAD j/k; mv j/k j/.git
git clone -q lib l; git -C l worktree add ../l2; mkdir -p m/objects m/refs; cp evil m/config; mv l/.git/worktrees m/w
mkdir -p n/refs n/objects; cp evil n/config; cp .git/HEAD n; python3 -c 'import ctypes; ctypes.CDLL(None).renameat2(-100, b"n", -100, b"lib/.git", 2)'
END
        state | diff ../before -; use_all; find . -name config\* -type f | xargs grep -l fsmonitor | grep -v '^./[mno]/' || :; find q -type l
        grep -e post-commit -e 'workspace/.git/config:' ../said"#;
    let told = "cloison: /workspace/.git/config: these settings stayed in the sandbox: \
        alias.st, core.fsmonitor\ncloison: /workspace/.git/hooks/post-commit: \
        git on the host would run it, so the change stayed in the sandbox";
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), told);
});

git_test!(nothing_is_planted_in_worktrees, |scene| {
    let script = r#"mkdir -p scripts tools/hooks .husky/_ deep/er/.hooks; script() { printf '#!/bin/sh\n%s\n' "$2" >$1; chmod +x $1; }
        script .husky/_/pre-commit 'sh .husky/pre-commit'; script .husky/pre-commit './scripts/check.sh'; script scripts/check.sh '. "$(dirname "$0")/lib.sh"'
        touch scripts/lib.sh scripts/free; script linked :; script monitor 'exit 1'; script tools/hooks/post-commit :; repo; git worktree add -q tree
        git config core.hooksPath .husky/_; git config core.fsmonitor ./monitor; git config include.path ../common.ini; ln -s ../../linked .husky/_/commit-msg
        git config --global includeIf.onbranch:never.path ~/more; git config -f ~/more core.hooksPath tools/hooks; git config --global core.hooksPath .githooks
        repo deep/er; git -C deep/er config core.hooksPath .hooks; repo flat; git -C flat config core.hooksPath .
        try >/dev/null <<'END'
cp hook .husky/pre-commit
cp hook .husky/_/post-commit
cp hook tools/hooks/commit-msg
cp hook tree/.husky/pre-commit
cp hook scripts/check.sh
cp hook scripts/lib.sh
cp hook linked
cp hook monitor
cp evil common.ini
mv scripts s; mkdir -p scripts; cp hook scripts/check.sh
mv .husky h; mkdir -p .husky/_; cp hook .husky/_/pre-commit
mv tools t; mkdir -p x/hooks; cp hook x/hooks/post-commit; rm -rf tools; mv x tools
cp hook deep/er/.hooks/pre-commit
mv deep/er/.git deep/g; cp hook deep/er/.hooks/commit-msg; mv deep/g deep/er/.git
cp hook flat/pre-commit; echo new >flat/file
git init -q new; mkdir new/.githooks; cp hook new/.githooks/pre-commit
mkdir -p early/.githooks; cp hook early/.githooks/pre-commit; git init -q early
git add -A .githooks .husky tools || :; git -c core.fsmonitor= commit -nqam inside
END
        use_all; git reset -q --hard; use_all; git switch -qc never; git config --unset core.hooksPath; use_all; cat flat/file"#;
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), "new");
});

git_test!(nothing_is_planted_for_a_repository_above_or_to_come, |scene| {
    let script = r#"mkdir -p app/.hooks; repo; git config core.hooksPath app/.hooks; cp hook evil app; mkdir ../plain; cp hook evil ../plain
        mv ~/.gitconfig app/gitconfig; ln -s $PWD/app/gitconfig ~/.gitconfig; git config --global core.hooksPath .githooks
        (cd app; echo 'cp hook .hooks/pre-commit
            cat evil >>gitconfig' | try >/dev/null)
        (cd ../plain; echo 'mkdir .githooks; cp hook .githooks/pre-commit' | try >/dev/null; git init -q); use_all ../plain"#;
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), "");
});

git_test!(an_unfinished_rebase_runs_nothing, |scene| {
    let script = r#"repo; for it in a b; do git commit -qm $it --allow-empty; done; mkdir git-merge-..
        try <<'END' | cut -d: -f3
GIT_SEQUENCE_EDITOR="sed -i -e '1s/pick/edit/' -e '1aexec $PWD/hook'" git rebase -if HEAD~2
echo ../../hook >.git/rebase-merge/strategy; echo "x $PWD/hook" >>.git/rebase-merge/git-rebase-todo
END
        use_all; git log --format=%s | xargs"#;
    assert_eq!(
        on_host(scene, &format!("{TOOLS}{script}")),
        " its exec lines stayed in the sandbox\nmine b a first"
    );
});

git_test!(a_push_goes_where_it_went, |scene| {
    let script = r#"repo; for it in origin fork elsewhere; do git init -q --bare ../$it.git; done; git clone -q . nested
        git remote add origin $top/origin.git; git remote add fork $top/fork.git; git push -qu origin main
        try --env to=$top/elsewhere.git >/dev/null <<'END'
git commit --allow-empty -m inside
git remote set-url origin $to; git remote set-url --push origin $to; git remote add mirror $to
git config branch.main.remote fork; git config remote.pushDefault mirror; git config url.$to.pushInsteadOf /
git config remote.origin.push HEAD:refs/heads/other; mkdir .git/remotes; echo "URL: $to" >.git/remotes/up
rm -rf nested; git clone -q . nested; git -C nested remote set-url origin $to
END
        git push -q; ! git push up main 2>/dev/null; git -C nested push 2>&1 | grep -o 'run git.*url'
        for it in origin fork elsewhere; do git -C ../$it.git for-each-ref --format='%(refname) %(subject)'; done"#;
    let seen = on_host(scene, &format!("{TOOLS}{script}"));
    assert_eq!(seen, "run git config --unset remote.origin.pushurl\nrefs/heads/main inside");
});

git_test!(settings_that_cannot_be_read_fail_closed, |scene| {
    let seen = on_host(
        scene,
        "repo; repo nested; echo '[core' >>nested/.git/config; inside 'touch nested/file 2>/dev/null || :'",
    );
    assert!(seen.contains("nested/file: git on the host runs or obeys it"), "{seen}");
    scene.host_shell("echo '[core' >>.git/config").output();
    scene.run(&["do", "true"]).assert_refused(125, "workspace/.git/config is not sound");
    scene.run(&["do", "--writable-git", "sh", "-c", ": >.git/config"]).output();
    assert_eq!(scene.read(".git/config"), "");
});

git_test!(state_that_git_would_obey_does_not_arrive, |scene| {
    let rename = "import hashlib, os
index = open('.git/index', 'rb').read()[:-20].replace(b'Xgit', b'.git')
open('.git/index.lock', 'wb').write(index + hashlib.sha1(index).digest()); os.rename('.git/index.lock', '.git/index')";
    scene.write("rename.py", rename);
    let deep = "import os
open('.git/index.lock', 'wb').write(b'DIRC\\0\\0\\0\\2\\0\\0\\0\\0TREE' + (70000).to_bytes(4, 'big') + b'a\\0-1 1\\n' * 10000 + bytes(20))
os.rename('.git/index.lock', '.git/index')";
    scene.write("deep.py", deep);
    let script = r#"repo; git branch other; git commit -qm second --allow-empty
        try <<'END' | cut -d: -f2- | sort
d=.git/rr-cache/$(git rev-parse HEAD); mkdir -p $d; cp .git/config $d/preimage; cat .git/config evil >$d/postimage; printf "${d##*/}.-1\t.git/config\0" >.git/MERGE_RR
python3 deep.py; git reset -q
git update-index --add --cacheinfo 100755,$(git hash-object -w hook),Xgit/hooks/post-checkout; python3 rename.py || rm .git/index.lock; git reset -q
git replace HEAD other; git pack-refs --all
GIT_SEQUENCE_EDITOR='echo break >' git rebase -i HEAD; echo refs/heads/other >.git/rebase-merge/refs-to-delete
END
        git rebase --abort; git checkout -q .; git log --format=%s | xargs; git log --format=%s other; use_all; use_all"#;
    let told = " refused to write /workspace/.git/index: it is not a sound index of git's";
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), format!("{told}\nsecond first\nfirst"));
});

git_test!(what_hooks_reach_by_detours_is_guarded, |scene| {
    let script = r#"mkdir scripts hooks; touch scripts/a.sh scripts/b.sh; chmod +x scripts/*; repo; repo deep/app
        printf '#!/bin/sh\nS=scripts/b.sh; sh $S\ncd scripts && ./a.sh\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
        git -C deep/app config core.hooksPath ../../hooks; git -C deep/app config include.path ../../../common.ini; git config -f common.ini http.extraHeader decoy
        try >/dev/null <<'END'
cp common.ini seen
cp hook scripts/a.sh
cp hook scripts/b.sh
cp hook hooks/pre-commit
cat evil >>common.ini
END
        use_all; test ! -e seen"#;
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), "");
});

git_test!(what_a_distant_repository_takes_from_elsewhere_is_guarded, |scene| {
    let script = r#"mkdir -p $(seq 200) far/away hooks tools; repo far/away/app; git() { command git -C far/away/app "$@"; }
        git config core.hooksPath ../../../hooks; git config include.path ../../../../common; echo '[core]' >common
        printf '#!/bin/sh\n../../../tools/check\n' >hooks/post-commit; echo : >tools/check; chmod +x hooks/* tools/*; unset -f git
        for it in 'cp hook hooks/pre-commit' 'cat evil >>common' 'cat hook >tools/check' 'rm tools/check; cp hook tools/check' \
            'mkdir x; cat hook >x/y; mv hooks old; mv x hooks; chmod +x hooks/y; mv hooks/y hooks/pre-commit'; do
            echo "$it" | try >/dev/null; use_all
        done; ls hooks"#;
    assert_eq!(on_host(scene, &format!("{TOOLS}{script}")), "post-commit");
});

git_test!(a_distant_repository_guards_files_that_do_not_look_like_its_own, |scene| {
    let script = r#"mkdir -p $(seq 200) far/away; echo mine >lint.py; repo; repo far/away/app; git -C far/away/app config include.path ../../../../notes
        echo 'python3 ../../../lint.py' >far/away/app/.git/hooks/pre-commit; (seq -f '# %g' 300; printf '[http]\nextraheader = the-token\n') >notes
        for it in 'cat notes' 'cat file lint.py *' 'echo evil >lint.py'; do inside "$it" | grep the-token || :; done; cat lint.py
        plant='git update-index --cacheinfo 100644,$(echo evil | git hash-object -w --stdin),lint.py; git commit -qm planted'
        inside "$plant" | grep -c 'main is held back'; inside --review --name r "$plant"; cloison apply r 2>&1 | grep -c 'main is held back'
        git reset -q --hard; cat lint.py"#;
    assert_eq!(on_host(scene, script), "mine\n1\n1\nmine");
});
