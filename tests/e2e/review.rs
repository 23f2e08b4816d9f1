//! `--review`, `diff`, `apply` and `discard`.

use crate::harness::*;
use crate::path_rules::IDENTITY;
use serde_json::{Value, json};

const FILES: &str = r#"mkdir -p src/deep old to-file; seq 40 >src/lines; echo moved >src/deep/moved; printf 'no end' >tail
    printf 'a\0b' >binary; echo gone >old/gone; echo run >script; ln -s tail link; echo f >to-link; echo d >to-dir
    echo in >to-file/in; echo same >same; printf 'a\r\nb\r\n' >'dos file'; : >empty"#;
const EDITS: &str = r#"sed -i 's/^3$/three/; /^30$/d' src/lines; mv src/deep src/renamed; printf ' yet' >>tail; head -c 300 /bin/sh >>binary
    rm -r old empty; chmod +x script; ln -sf script link; ln -sf tail to-link; rm to-dir; mkdir to-dir; echo x >to-dir/x
    rm -r to-file; echo f >to-file; touch same new-empty; printf 'c\r\n' >>'dos file'
    echo odd >"$(printf 'a\n"b\\\033[2J\377')"; echo dash >./-rf; mkdir -p a/b; echo new >a/b/new"#;
pub const SNAPSHOT: &str = "find . -printf '%p %y %m %l\\n' -type f -exec cksum {} + | sort";

#[track_caller]
pub fn review(scene: &Scene, flags: &[&str], script: &str) -> String {
    scene.run(&[&["do", "--review", "--name", "r"], flags, &["sh", "-ec", script]].concat()).output()
}

pub fn changes(scene: &Scene) -> Vec<Value> {
    let all: Value = serde_json::from_str(&scene.run(&["diff", "--json", "r"]).output()).unwrap();
    all["changes"].as_array().unwrap().clone()
}

seccomp_test!(a_patch_and_apply_both_give_what_the_guest_saw, |scene| {
    scene
        .host_shell(&format!(
            "umask 22; {FILES}; cp -a . ../direct; cp -a . ../patched; cd ../direct; {EDITS}"
        ))
        .output();
    let snapshot = |directory: &str| scene.host_shell(&format!("cd {directory}; {SNAPSHOT}")).output();
    let (before, expected) = (snapshot("."), snapshot("../direct"));
    assert_eq!(review(scene, &[], SNAPSHOT), before);
    assert_eq!(scene.run(&["diff", "r"]).output(), "");
    assert_eq!(review(scene, &[], &format!("umask 22; {EDITS}; {SNAPSHOT}")), expected);
    assert_eq!(snapshot("."), before);

    scene.host_shell("umask 22; cloison diff r >../patch; cd ../patched; git apply ../patch").output();
    assert_eq!(snapshot("../patched"), expected);
    let stat = scene.run(&["diff", "--stat", "r"]).output();
    assert!(
        stat.contains("renamed  src/deep/moved => src/renamed/moved") && stat.contains("src/lines | +1 -2"),
        "{stat}"
    );
    assert!(!stat.contains(['\x1b', '\r']) && !stat.contains("same"), "{stat}");
    scene.run(&["apply", "r"]).output();
    assert_eq!(snapshot("."), expected);
    scene.run(&["diff", "r"]).assert_refused(125, "no review named r");
});

seccomp_test!(changes_that_matter_are_flagged, |scene| {
    let script = "mkdir -p src .github/workflows; touch src/a b .github/workflows/ci.yml src/Cargo.lock src/setup.py src/AGENTS.md";
    review(scene, &["--scope", "src/"], script);
    let flags: Vec<_> =
        changes(scene).iter().map(|change| json!([change["path"], change["flags"]])).collect();
    let expected = json!([
        [".github/workflows/ci.yml", ["ci", "outside-scope"]],
        ["b", ["outside-scope"]],
        ["src/AGENTS.md", ["agent-instructions"]],
        ["src/Cargo.lock", ["lockfile"]],
        ["src/a", []],
        ["src/setup.py", ["install-script"]]
    ]);
    assert_eq!(json!(flags), expected);
    assert!(scene.run(&["diff", "r"]).stderr.contains("look at b: outside the scope"));
    review(scene, &[], r"printf '\033[2J\n' >b; chmod 0 b src");
    let shown = scene
        .host_shell(&format!("script -qec '{} diff r' /dev/null </dev/null", scene.binary.display()))
        .output();
    assert!(shown.contains("+\\u{1b}[2J") && !shown.contains('\x1b'), "{shown}");
    scene.run(&["discard", "r"]).output();
    assert_eq!(scene.host_shell("ls -A . ~/.local/state/cloison/reviews | wc -l").output(), "3");
});

seccomp_test!(apply_refuses_what_the_host_changed, |scene| {
    scene.host_shell("mkdir dir ../elsewhere; echo base | tee edited removed touched read fine").output();
    review(scene, &[], "cat read; echo guest | tee edited touched fine added dir/new; rm removed");
    scene
        .host_shell(
            "echo host | tee edited removed added read; touch touched; rmdir dir; ln -s ../elsewhere dir",
        )
        .output();
    let before = scene.host_shell(SNAPSHOT).output();
    let outcome = scene.run(&["apply", "r"]);
    let named: Vec<_> = outcome
        .stderr
        .lines()
        .filter_map(|line| line.strip_suffix(" has changed on the host meanwhile"))
        .collect();
    assert_eq!(named.join(" ").replace("cloison: ", ""), "added dir/new edited removed");
    assert_eq!((outcome.status, scene.host_shell(SNAPSHOT).output()), (Some(1), before));
    scene.run(&["apply", "r", "./fine", "touched"]).output();
    assert_eq!(
        scene.host_shell("cat fine touched edited read; ls ../elsewhere").output(),
        "guest\nguest\nhost\nhost"
    );
    review(scene, &[], "echo again >fine");
    scene.run(&["apply", "r", "fine"]).output();
    assert_eq!((scene.read("fine").as_str(), changes(scene).len()), ("again\n", 4));
});

seccomp_test!(a_later_run_sees_what_the_host_did_in_between, |scene| {
    scene.host_shell("mkdir d; echo old | tee d/edited d/gone d/mine d/removed").output();
    review(scene, &[], "echo guest >d/mine; rm d/removed");
    scene.host_shell("echo much longer >d/edited; rm d/gone; mkdir new; echo n >new/n").output();
    assert_eq!(
        review(scene, &[], "stat -c %s d/edited; echo d/*; cat new/n d/mine; rm d/edited"),
        "12\nd/edited d/mine\nn\nguest"
    );
    scene.run(&["apply", "r"]).output();
    assert_eq!(scene.host_shell("echo */*").output(), "d/mine new/n");
});

seccomp_test!(a_host_edit_during_the_run_is_not_overwritten, |scene| {
    scene.write("f", "old");
    let mut guest = Running::start(&mut scene.cloison(&["do", "--review", "--name", "r", "sh"]));
    assert_eq!(guest.ask("cat f"), "old");
    scene.write("f", "the host's");
    assert_eq!(guest.ask("echo old and more >f"), "");
    guest.finish().output();
    assert_eq!((scene.run(&["apply", "r"]).status, scene.read("f")), (Some(1), "the host's".into()));
});

seccomp_test!(apply_can_be_run_again_after_it_is_killed, |scene| {
    scene.host_shell("echo old | tee a big z gone").output();
    review(scene, &[], "echo new | tee a z; seq 100000 >big; rm gone");
    // The limit on a file's size kills it in the middle of the large one.
    assert_ne!(scene.host_shell("ulimit -c 0; ulimit -f 64; cloison apply r").status, Some(0));
    assert_eq!(scene.host_shell("cat a big z").output(), "new\nold\nold");
    scene.run(&["apply", "r"]).output();
    assert_eq!(scene.host_shell("ls -A; cat z; wc -l <big").output(), "a\nbig\nz\nnew\n100000");
});

seccomp_test!(rules_hold_under_review, |scene| {
    scene.host_shell(&format!("{IDENTITY}mkdir d ro; echo s >d/.env; ln d/.env twin; echo p | tee p f; git init -q; git add f; git commit -qm one")).output();
    let script = format!("{IDENTITY}for attempt in 'cat d/.env' 'cat twin' 'mv d e' 'rm -r d' 'rm p' 'touch ro/x'
         do ! $attempt || exit 1; done; exec 3<f; echo more >>f; cat f; git config user.name me; git commit -qam two");
    assert_eq!(review(scene, &["--hide", ".env", "--protect", "p", "--ro", "ro"], &script), "p\nmore");
    assert_eq!(changes(scene).iter().map(|change| &change["path"]).collect::<Vec<_>>(), ["f"]);
    scene.run(&["apply", "r"]).output();
    assert_eq!(scene.host_shell("git log --format=%s; git diff --name-only").output(), "two\none");
});

seccomp_test!(a_review_is_kept_from_misuse, |scene| {
    scene.run(&["do", "--review", "true"]).assert_refused(125, "needs --name");
    scene
        .run(&["do", "--review", "--name", "r", "--rw", "..", "true"])
        .assert_refused(125, "past the review");
    let mut guest = Running::start(&mut scene.cloison(&["do", "--review", "--name", "r", "sh"]));
    assert_eq!(guest.ask("echo ready"), "ready");
    scene.run(&["apply", "r"]).assert_refused(125, "in use");
    guest.finish().output();
    assert_eq!(scene.run(&["do", "--rw", "../home:/h", "ls", "-A", "/h/.local/state/cloison"]).output(), "");
    scene.run(&["apply", "r", "../x"]).assert_refused(125, "not in the workspace");
    scene.host_shell("sed -i 's/\"version\":2/\"version\":3/' ~/.local/state/cloison/reviews/r/review.json; cloison diff r").assert_refused(125, "format 3");
});

seccomp_test!(a_patch_never_undoes_the_hosts_work, |scene| {
    for (guest, host) in [
        ("echo guest >>f", "echo host >>f"),
        ("echo guest >>f", "rm f"),
        ("echo guest >>f", "chmod +x f"),
        ("echo guest >new", "echo host >new"),
        ("rm f", "echo host >>f"),
        ("mv f new", "echo host >>f"),
        ("truncate -s 257M f", ":"),
    ] {
        scene.host_shell("rm -f *; seq 9 | tee f other").output();
        review(scene, &[], &format!("{guest}; echo more >>other"));
        let before = scene.host_shell(&format!("{host}; {SNAPSHOT}")).output();
        let patch = scene.host_shell("cloison diff r | tee ../patch").output();
        assert_eq!(patch.contains("\n# +guest"), guest.contains("guest"), "{patch}");
        assert_eq!(scene.host_shell("git apply ../patch").status, Some(1), "{patch}");
        assert_eq!(scene.host_shell(SNAPSHOT).output(), before, "{patch}");
        let rest = "git apply --exclude=f --exclude=new ../patch; cloison discard r; tail -1 other";
        assert_eq!(scene.host_shell(rest).output(), "more");
    }
});
