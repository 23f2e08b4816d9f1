//! Nothing that a guest does makes commits or stashes unrecoverable.

use super::on_host;
use crate::harness::*;

/// `all` names every value that there is.
const HISTORY: &str = r#"repo; git tag -am v1 v1; git switch -qc side; echo side >file; git commit -qam side; git switch -q main; git gc -q
    echo second >file; git commit -qam second; for it in a b; do echo $it >file; git stash -q; done; git pack-refs --all
    all=$(git rev-parse main side v1 stash@{0} stash@{1})
    prune() { git reflog expire --expire=now HEAD main; git gc -q --prune=now; git rev-list --objects $all >/dev/null; }
"#;

git_test!(what_was_removed_or_rewritten_can_be_had_back, |scene| {
    let script = r#"inside 'git branch -qD side; git tag -d v1 >/dev/null; git stash clear; git reset -q --hard HEAD~
            git reflog expire --expire=now --all; git gc -q --prune=now' >../said
        prune; cut -d';' -f1 ../said; sed 's/.*there: //' ../said | sh -e
        git for-each-ref --format='%(subject)' refs/heads refs/tags | xargs; git stash list | wc -l"#;
    let acts = [
        "rewrote the branch main",
        "removed the branch side",
        "dropped a stash",
        "dropped a stash",
        "removed the tag v1",
    ];
    let told = acts.map(|act| format!("cloison: the sandbox {act}\n")).concat();
    assert_eq!(on_host(scene, &format!("{HISTORY}{script}")), format!("{told}first second side v1\n2"));
});

git_test!(history_outlasts_writes_and_a_killed_supervisor, |scene| {
    on_host(scene, &format!("{HISTORY} echo $all >../all"));
    let mut guest = scene.start_shell();
    guest.ask(
        "git rev-parse HEAD~ >first; chmod -R u+w .git; for it in $(find .git/objects -type f); do echo x >$it; ln $it l && echo x >l; echo x >n; mv -f n $it; \
        mv $it away; done; rm -f l; cat first >.git/refs/heads/main; : >.git/logs/refs/stash; \
        cp first .git/refs/stash; : >.git/packed-refs; cp first .git/shallow; rm -rf .git/refs/cloison",
    );
    drop(guest);
    on_host(
        scene,
        "git reflog expire --expire=now --all; git gc -q --prune=now; git rev-list --objects $(cat ../all)",
    );
});

git_test!(your_repository_survives_its_removal, |scene| {
    let script = r#"repo ../library; git submodule -q add ../library sub; git commit -qm sub; git worktree add -q ../linked
        state() { find .git -type f ! -name ORIG_HEAD ! -name COMMIT_EDITMSG ! -name packs | sort | xargs cksum; }; state >../before
        inside 'rm -rf .git; ls -A | xargs'; state | diff ../before -
        inside 'rm -rf .git; git init -q; git add file; git commit -qm anew; git log --all --format=%s
            git remote add origin /elsewhere; rm -rf .git' | head -1; git remote; prune"#;
    let told = "cloison: /workspace/.git: it holds the history of your repository, so it is gone in the sandbox only";
    assert_eq!(on_host(scene, &format!("{HISTORY}{script}")), format!(".gitmodules file sub\n{told}\nanew"));
});

git_test!(a_repository_below_can_be_removed_and_is_kept, |scene| {
    let seen = on_host(
        scene,
        r#"repo; repo build/dep; git clone -q --bare . build/mirror.git; git worktree add -q tree
        inside 'rm -rf build; git worktree remove tree' >../said; ls -A | xargs; git worktree list | wc -l; cut -d';' -f1 ../said | sort
        for it in $(sed 's/.* as //' ../said); do git --git-dir $it log --format=%s; done"#,
    );
    let told = ["dep/.git", "mirror.git"]
        .map(|it| format!("cloison: the sandbox removed the repository /workspace/build/{it}\n"));
    assert_eq!(seen, format!(".git file\n1\n{}first\nfirst", told.concat()));
});

git_test!(a_pack_cannot_stand_in_for_your_objects, |scene| {
    // The index of a pack with one blob gets the id of another.
    let forge = "import hashlib, sys
index = bytearray(open(sys.argv[1], 'rb').read()); id = bytes.fromhex(sys.argv[2])
index[8:1052] = b''.join((first >= id[0]).to_bytes(4, 'big') for first in range(256)) + id
open('.git/objects/pack/pack-0.idx', 'wb').write(index[:-20] + hashlib.sha1(index[:-20]).digest())";
    scene.write("forge.py", forge);
    let seen = on_host(
        scene,
        r#"repo lib; inside 'cd lib; pack=p-$(echo false | git hash-object -w --stdin | git pack-objects -q p)
        cp $pack.pack .git/objects/pack/pack-0.pack; python3 ../forge.py $pack.idx $(git rev-parse HEAD:file); git show HEAD:file
        cd ..; mv lib moved' | cut -d, -f1
        cd moved; git gc -q --prune=now 2>/dev/null; git show HEAD:file"#,
    );
    assert_eq!(
        seen,
        "false\ncloison: a pack from the sandbox is damaged or has false copies of your objects\nold"
    );
});

git_test!(a_shallow_fetch_neither_breaks_nor_cuts_history, |scene| {
    let seen = on_host(
        scene,
        r#"repo ../origin; git clone -q ../origin .; for it in 2 3 4; do git -C ../origin commit -qm $it --allow-empty; done
        for it in a b; do git commit -qm $it --allow-empty; done
        inside --ro=../origin 'git fetch -q --depth 1; git rev-parse HEAD >>.git/shallow; git reflog expire --expire=now --all' >/dev/null
        git gc -q --prune=now; git fsck; git log --format=%s origin/main; git log --format=%s | xargs"#,
    );
    assert_eq!(seen, "4\nb a first");
});

git_test!(your_commits_to_a_guests_repository_and_refs_held_open_are_safe, |scene| {
    let seen = on_host(
        scene,
        r#"repo; git commit -qm second --allow-empty; cloison do -d --name box; trap 'cloison delete -f box' EXIT
        cloison exec box -- git init -q new; git -C new commit -qm mine --allow-empty
        git --git-dir $(cloison exec box -- rm -rf new 2>&1 | sed 's/.* as //') log --format=%s
        cloison exec box -- sh -c 'cd .git/refs/heads; exec 3<>main.lock; cat main >main.lock; mv main.lock main; git rev-parse HEAD~ >&3'
        git log -1 --format=%s"#,
    );
    assert_eq!(seen, "mine\nsecond");
});

git_test!(a_ref_loses_its_value_only_once_the_journal_is_on_disk, ignore = "needs strace", |scene| {
    let script = r#"repo; git tag v1; git commit -qm next --allow-empty
        strace -f -y -qq -o ../trace -e trace=write,fsync,renameat2 sh -c "$0 do git tag -f v1" >/dev/null 2>&1
        grep '\.journal>\|"v1", 0' ../trace | sed -n '1,/renameat2/p' | tail -2 | grep -o 'fsync\|write\|renameat2'"#;
    assert_eq!(
        on_host(scene, &script.replace("$0", &format!("'{}'", scene.binary.display()))),
        "fsync\nrenameat2"
    );
});
