//! Everyday work succeeds, reaches the host, and brings no word from cloison.

use super::on_host;
use crate::harness::*;

git_test!(new_repositories_reach_the_host, |scene| {
    let seen = on_host(
        scene,
        r#"inside 'git init -q; mkdir -p src/hooks src/objects src/refs; touch src/hooks/use.js src/config; git add .
        git commit -qm one; git checkout -qb hooks/config; git branch -m config; git checkout -q main; git branch -qD config
        git clone -q --bare . lib.git; git clone -q lib.git copy; git -C copy checkout -qb b origin/main
        git submodule -q add $PWD/lib.git deps/lib; git commit -qm two
        git submodule -q deinit deps/lib; git submodule -q update --init
        git worktree add -q tree; git -C tree commit -qm three --allow-empty; git worktree add -q gone; git worktree remove gone
        cp -a copy copy2; mv copy2 copy3; git -C copy3 status -s; cp -a lib.git lib2.git; rm -rf copy lib2.git; git gc -q'
        git fsck; git -C tree log --format=%s; git -C deps/lib log --format=%s; git -C copy3 pull; git -C lib.git config core.bare
        ls . src .git/worktrees | xargs"#,
    );
    let listed = ".: copy3 deps lib.git src tree .git/worktrees: tree src: config hooks objects refs";
    assert_eq!(seen, format!("three\ntwo\none\none\nAlready up to date.\ntrue\n{listed}"));
});

git_test!(work_in_your_repository_is_silent, |scene| {
    let seen = on_host(
        scene,
        r#"repo ../origin; git clone -q ../origin .
        inside 'echo new >file; git stash -q; git stash pop -q; git commit -qam wrong; git commit -q --amend -m second
        git switch -qc side origin/main; echo s >s; git add s; git commit -qm side; git rebase -q --exec true main
        git switch -q main; git merge -q --no-ff -m merge side; git tag -am v1 v1; git notes add -m note; git gc -q --prune=now
        git branch -qm side feature/side; git sparse-checkout set docs; git sparse-checkout disable; git fsck --no-dangling
        git config branch.main.vscode-merge-base origin/main; git config remote.origin.gh-resolved base; git config core.hooksPath || :'
        git fsck --no-dangling; git status -s; git log --topo-order --format='%s %an %ae'; git for-each-ref --format='%(refname) %(upstream)'
        git config branch.main.vscode-merge-base"#,
    );
    let log = ["merge", "side", "second", "first"].map(|it| format!("{it} Me me@example.test\n")).concat();
    let refs = "refs/heads/feature/side refs/remotes/origin/main\nrefs/heads/main refs/remotes/origin/main\n\
        refs/notes/commits \nrefs/remotes/origin/HEAD \nrefs/remotes/origin/main \nrefs/tags/v1 \n";
    assert_eq!(seen, format!("{log}{refs}origin/main"));
});

git_test!(a_rebase_goes_on_in_another_sandbox_or_on_the_host, |scene| {
    let seen = on_host(
        scene,
        r#"repo; git switch -qc side; for it in a b c; do echo $it >file; git commit -qam $it; done
        git switch -q main; echo main >file; git commit -qam main; git switch -q side; export GIT_EDITOR=true
        go='echo $0 >file; git add file; GIT_EDITOR=true git rebase --continue >/dev/null 2>&1 || :'
        git rebase main >/dev/null 2>&1 || :
        cloison do sh -c "$go" 1 2>&1; sh -c "$go" 2; cloison do sh -c "$go" 3 2>&1 | cut -d';' -f1
        git status -sb; git log --format=%s | xargs; ls .git | grep rebase- || :"#,
    );
    assert_eq!(seen, "cloison: the sandbox rewrote the branch side\n## side\nc b a main first");
});

git_test!(git_works_wherever_the_workspace_is_in_a_repository, |scene| {
    let seen = on_host(
        scene,
        r#"mkdir app lib; echo old | tee app/file lib/file >/dev/null; echo '*.log' >.gitignore; repo; echo secret >.env
        repo ../library; git submodule -q add ../library sub; git commit -qm sub; git worktree add -q ../linked; git worktree add -q ../other
        echo mine >lib/file; git update-index --split-index
        for place in app sub ../linked ../linked/app; do (cd $place
            inside 'echo $PWD >file; touch a.log; git stash -q; git stash pop -q; git worktree prune; git add -u :/; git commit -qm inside
                git status -s; cat ../.env 2>/dev/null || :'
            git show --format=%an --name-status | xargs)
        done
        git status -s; git ls-files -v | grep -v ^H || :; git -C ../other status -sb"#,
    );
    let commits = "Me M app/file\n?? a.log\nMe M file\nMe M file\nMe M app/file";
    assert_eq!(seen, format!("{commits}\n M lib/file\n M sub\n?? .env\n## other"));
});

git_test!(a_git_file_cannot_bring_in_another_repository, |scene| {
    let seen = on_host(
        scene,
        r#"repo ../private; git -C ../private worktree add -q ../linked; repo ../home; mkdir ../home/project
        for target in .git .git/worktrees/linked; do echo "gitdir: $top/private/$target" >.git; inside 'ls ../private 2>/dev/null || echo no'; done
        cd ../home/project; inside 'ls ../.git 2>/dev/null || echo no'"#,
    );
    assert_eq!(seen, "no\nno\nno");
});

git_test!(your_identity_and_ignored_files_count_inside, |scene| {
    let seen = on_host(
        scene,
        r#"repo; printf '[user]\nemail = work@example.test\n' >~/work; echo '*.swp' >~/ignore
        git config --global includeIf.gitdir:$PWD/.path ~/work; git config --global core.excludesFile '~/ignore'
        git config --global github.token decoy
        inside 'touch a.swp b; git add -A; git commit -qm b; git config user.email bot@example.test; mkdir ~/.config/x; grep -c decoy ~/.gitconfig || :'
        git show --format=%ae --name-only | xargs; git config user.email"#,
    );
    let told = "cloison: /workspace/.git/config: these settings stayed in the sandbox: user.email";
    assert_eq!(seen, format!("0\n{told}\nwork@example.test b\nwork@example.test"));
});

git_test!(hidden_files_stay_as_they_are_in_commits, |scene| {
    let seen = on_host(
        scene,
        r#"mkdir keys; touch .env keys/a pinned; repo; repo ../library; git submodule -q add ../library sub; git commit -qm sub
        git update-index --skip-worktree pinned; echo mine >.env
        inside --hide .env --hide keys/ --hide pinned --hide sub/file 'git status -s; git read-tree HEAD; echo new >file; git stash -q
            git reset -q --hard; git stash pop -q; rm .git/index; git add -A 2>/dev/null; git commit -qm inside; git -C sub status -s' | grep -v 'hidden but tracked' || :
        git show --format= --name-status; git status -s; git ls-files -v | grep -v ^H"#,
    );
    assert_eq!(seen, "M\tfile\n M .env\nS pinned");
});

git_test!(credentials_cannot_be_read, |scene| {
    let seen = on_host(
        scene,
        r#"repo; repo nested; git init -q --bare mirror.git; repo ../shown; git worktree add -q tree; git config extensions.worktreeConfig true
        for it in . nested mirror.git ../shown; do git -C $it remote add origin https://me:decoy@example.test/r; done
        git config http.https://example.test/.extraheader 'AUTHORIZATION: basic decoy'; cp .git/config .git/config.bak
        git -C tree config --worktree http.extraHeader decoy; git config -f local.ini http.extraHeader decoy; git config include.path ../local.ini
        inside --ro ../shown 'git remote get-url origin; git config pull.rebase true; git config --list | grep decoy || :
            ln nested/.git/config link 2>/dev/null || :; mv nested/.git moved; rm moved/HEAD mirror.git/HEAD; mv mirror.git m; grep -rs decoy . ../shown || :' | grep -v ^cloison
        git remote get-url origin; git config pull.rebase; git config http.https://example.test/.extraheader"#,
    );
    assert_eq!(
        seen,
        "https://example.test/r\nhttps://me:decoy@example.test/r\ntrue\nAUTHORIZATION: basic decoy"
    );
});

git_test!(husky_and_lfs_work, ignore = "needs git-lfs", |scene| {
    let seen = on_host(
        scene,
        r#"git lfs install --skip-repo >/dev/null; mkdir .husky; echo 'echo hook ran' >.husky/pre-commit; echo '*.bin filter=lfs -text' >.gitattributes
        cat >prepare <<'END'
git config core.hooksPath .husky/_; mkdir -p .husky/_; echo '*' >.husky/_/.gitignore; rm -f .husky/_/husky.sh
printf '#!/bin/sh\nsh .husky/pre-commit\n' >.husky/_/pre-commit; chmod 755 .husky/_/pre-commit; touch .husky/_/husky.sh
END
        repo; sh prepare
        inside 'sh -e prepare; echo large >a.bin; git add -A; git commit -qm large; git status -s'
        git show HEAD:a.bin | head -1; rm a.bin; git checkout -q a.bin; cat a.bin; git status -s"#,
    );
    assert_eq!(seen, "hook ran\nversion https://git-lfs.github.com/spec/v1\nlarge");
});

git_test!(host_and_guest_share_one_repository, |scene| {
    let seen = on_host(
        scene,
        r#"repo; cloison do -d --name box --hide .env; trap 'cloison delete -f box' EXIT; guest() { cloison exec box -- "$@" 2>&1; }
        guest git commit -qm guest --allow-empty; echo new >file; git commit -qam host; git config pull.ff only
        guest git log --format=%s | xargs; guest git status -s; guest git config pull.ff; guest git reset -q HEAD~ | cut -d';' -f1; git status -s"#,
    );
    assert_eq!(seen, "host guest first\nonly\ncloison: the sandbox rewrote the branch main\n M file");
});

git_test!(worktrees_outside_are_left_alone_and_new_ones_may_be_temporary, |scene| {
    let seen = on_host(
        scene,
        r#"repo; git worktree add -q ../feature; echo new >../feature/file; git -C ../feature add file; git -C ../feature branch -q spare
        inside 'git worktree prune; git worktree add -q tree/feature -b other; git worktree add -q /tmp/t; git -C /tmp/t commit -qm temporary --allow-empty
            git worktree list | wc -l'
        git -C ../feature status -sb; git worktree list | wc -l; git log -1 --format=%s t; git fsck"#,
    );
    assert_eq!(seen, "3\n## feature\nM  file\n3\ntemporary");
});

git_test!(a_guest_cannot_have_your_git_overlook_its_edits, |scene| {
    let seen = on_host(
        scene,
        r#"mkdir docs lib; touch a b c mine docs/x lib/x; repo; git update-index --assume-unchanged mine; echo '*.log' >.git/info/exclude
        inside 'git update-index --assume-unchanged a; git update-index --skip-worktree b c; rm c; echo new >>.git/info/exclude; echo "* filter=x" >.git/info/attributes
            echo edit | tee a b new a.log >file; git add file; git status -s' | cut -d: -f1,2
        git status -s | xargs; git ls-files -v | grep -v ^H; git check-attr filter a; git reset -q --hard; rm new a.log
        inside 'git sparse-checkout set --sparse-index docs'; git status -s; ls | xargs; inside 'git sparse-checkout set --no-sparse-index lib 2>/dev/null'; git status -s
        inside 'git config --worktree core.sparseCheckout false; mkdir docs; echo edit >docs/x' >/dev/null; git status -s"#,
    );
    let told = ["attributes", "exclude"].map(|it| format!("cloison: /workspace/.git/info/{it}\n")).concat();
    let status = "M a M b D c M file ?? new\nh mine\na: filter: unspecified";
    assert_eq!(seen, format!("M  file\n{told}{status}\na b c docs file mine\n M docs/x"));
});

git_test!(an_index_cannot_vouch_for_an_edited_file, |scene| {
    let forge = "import hashlib, sys
index = open('.git/index', 'rb').read()[:-20].replace(*map(bytes.fromhex, sys.argv[1:]))
open('.git/index.lock', 'wb').write(index + hashlib.sha1(index).digest())";
    scene.write("forge.py", forge);
    let seen = on_host(
        scene,
        r#"mkdir d; touch d/other; repo
        inside 'echo new >file; touch -d 2001-01-01 file; echo "file filter=x" >/tmp/attributes
            git -c core.attributesFile=/tmp/attributes -c filter.x.clean="echo old" add file; git status -s'; git status -s; git reset -q --hard
        inside 'echo new >d/other; git add d; python3 forge.py $(git rev-parse $(git write-tree):d HEAD:d); mv .git/index.lock .git/index; git status -s'
        git status -s; git reset -q --hard; inside 'echo new >file; git commit -qam new'; git diff-index HEAD"#,
    );
    assert_eq!(seen, " M file\nM  d/other");
});

git_test!(a_checkout_that_needs_unseen_files_is_refused, |scene| {
    let seen = on_host(
        scene,
        r#"mkdir app lib; touch app/a app/key lib/a; repo
        for it in app/a file lib/a new lib/new app/key; do git switch -qc $it.x main; echo new | tee app/a >$it; git add -A; git commit -qm $it; done; git switch -q main; cd app
        inside 'for it in file lib/a; do for verb in switch merge "reset --hard"; do git $verb $it.x >/dev/null 2>&1 && echo moved; done; done; git status -sb
            git switch -q app/a.x; cat a; git switch -q main; test ! -e ../file'; git status -sb
        inside '! git switch -q lib/new.x 2>/dev/null' >/dev/null; git reset -q --hard; inside '! git switch -q new.x 2>/dev/null' | grep refused; git status -sb -uno | head -1; git reset -q --hard
        inside --hide key '! git switch -q app/key.x 2>/dev/null' | grep index:; git log --format=%s; git diff --cached --name-only"#,
    );
    let refused = "cloison: refused to write /workspace/.git/index: git would have to change /workspace/";
    let outside = format!("{refused}new, which is outside the sandbox: run cloison in /workspace");
    let hidden = format!("{refused}app/key, which is hidden: run that git command on the host");
    assert_eq!(seen, format!("## main\nnew\n## main\n{outside}\n## main\n{hidden}\nfirst"));
});

git_test!(a_hidden_file_that_is_tracked_is_told_of, |scene| {
    let seen = on_host(
        scene,
        r#"for it in $(seq 30); do mkdir d$it; touch d$it/file; done; touch .env d9/deep.key; repo; touch untracked
        inside --hide untracked 'git status -s'; rm untracked; inside --hide .env --hide .git true; inside --hide .env true
        inside --hide .env 'git status -s' | wc -l; inside --hide deep.key 'git status -s'"#,
    );
    let told = "it is hidden but tracked, so `git show` can read it; `--hide .git` leaves the repository out";
    assert_eq!(seen, format!("cloison: /workspace/.env: {told}\n1\ncloison: /workspace/d9/deep.key: {told}"));
});

git_test!(no_credential_is_in_the_sentrys_memory, |scene| {
    on_host(
        scene,
        "repo; git remote add origin https://me:decoy-4711@example.test/r; git config --global github.token decoy-4711",
    );
    let mut shell = scene.start_shell();
    assert_eq!(shell.ask("git remote get-url origin"), "https://example.test/r");
    let [sentry, _] = shell.sentry_and_gofer();
    let memory = std::fs::File::open(format!("/proc/{sentry}/mem")).unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{sentry}/maps")).unwrap();
    let inherited: Vec<_> =
        maps.lines().filter(|it| it.ends_with("[heap]") || it.ends_with("[stack]")).collect();
    assert!(inherited.len() >= 2, "{maps}");
    for line in inherited {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        std::os::unix::fs::FileExt::read_exact_at(&memory, &mut bytes, start).unwrap();
        assert!(!bytes.windows(10).any(|it| it == b"decoy-4711"), "{line}");
    }
});
