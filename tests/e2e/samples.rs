//! What release 0.1.0 stored opens whole. `tests/samples/make` had that release write the samples.

use crate::harness::*;
use crate::review::SNAPSHOT;
use serde_json::Value;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

macro_rules! sample {
    ($name:literal) => {
        include_str!(concat!("../samples/0.1.0/", $name))
    };
}

/// A frame of the journal as that release wrote it: path, mode, inode number, size, mtime, ctime and digest.
type Frame = (Vec<u8>, u32, u64, u64, (i64, u32), (i64, u32), Option<Vec<u8>>);

/// Puts the review and its workspace in place, as they were left.
///
/// No archive can give back inode numbers and ctimes. So a record that matches its unpacked file in all else gets that
/// file's, and one that does not, because the host had changed the file, stays as it is.
pub fn unpack_review(scene: &Scene, name: &str) {
    scene.write("../reviews.tar.gz", include_bytes!("../samples/0.1.0/reviews.tar.gz"));
    let store = "home/.local/state/cloison/reviews";
    scene
        .host_shell(&format!(
        "cd ..; tar -xp --no-same-owner -f reviews.tar.gz; rmdir workspace; mv workspaces/{name} workspace
        mkdir -p {store}; mv stored/cloison/reviews/{name} {store}"
    ))
        .output();
    let review = format!("../{store}/{name}");
    let mut description: Value = serde_json::from_str(&scene.read(&format!("{review}/review.json"))).unwrap();
    description["workspace"]["Unix"] = scene.workspace.as_os_str().as_bytes().into();
    scene.write(&format!("{review}/review.json"), description.to_string());

    let old = std::fs::read(scene.path(&format!("{review}/journal"))).unwrap();
    let (mut rest, mut new, mut bytes) = (&old[..], Vec::new(), Vec::new());
    while let Some(mut frame) = gofer::wire::take_frame::<Frame>(&mut rest) {
        if let Ok(file) = scene.workspace.join(std::ffi::OsStr::from_bytes(&frame.0)).symlink_metadata()
            && (frame.1, frame.3, frame.4)
                == (file.mode(), file.size(), (file.mtime(), file.mtime_nsec() as u32))
        {
            (frame.2, frame.5) = (file.ino(), (file.ctime(), file.ctime_nsec() as u32));
        }
        gofer::wire::encode(&frame, &mut bytes).unwrap();
        new.extend_from_slice(&bytes);
    }
    assert!(rest.is_empty());
    scene.write(&format!("{review}/journal"), new);
}

/// That release gave the file in conflict as any other, and not as a comment after four lines that git refuses.
fn uncommented_patch(scene: &Scene) -> String {
    scene.host_shell("cloison diff files | sed '/^diff --git a.conflict/,+3d; s/^# //'").stdout
}

seccomp_test!(a_review_shows_and_applies_what_it_did, |scene| {
    unpack_review(scene, "files");
    assert_eq!(uncommented_patch(scene), sample!("files.patch"));
    let changes = |text: &str| serde_json::from_str::<Value>(text).unwrap()["changes"].take();
    assert_eq!(changes(&scene.run(&["diff", "--json", "files"]).output()), changes(sample!("files.json")));
    let refused = scene.run(&["apply", "files"]);
    assert!(refused.status == Some(1) && refused.stderr.matches("has changed").count() == 1, "{refused:#?}");
    scene.host_shell("echo conflict >conflict; touch -r untouched conflict").output();
    scene.run(&["apply", "files"]).output();
    let state = "echo * remade/* renamed/*/*; cat edited entered/deep/* entered/kept never-entered/kept replaced conflict
        readlink link kept-link; stat -c '%n %a %h %s' closed script twin holes; stat -c %Y touched; stat -c %a entered";
    assert_eq!(
        scene.host_shell(&format!("({state}) | xargs")).output(),
        "applied binary closed conflict edited empty entered holes kept-link link never-entered remade renamed replaced \
         script touched twin untouched remade/new renamed/inner/file edited guest entered/deep/edited guest \
         entered/deep/kept entered/kept never-entered/kept guest conflict guest script edited closed 0 1 7 script 755 1 7 \
         twin 644 2 3 holes 644 1 1048580 1000000000 555"
    );
});

seccomp_test!(a_review_can_be_continued, |scene| {
    unpack_review(scene, "files");
    let script = "cat untouched edited entered/deep/kept never-entered/kept; ls remade; test ! -e deleted; echo more >>replaced";
    let seen = scene.run(&["do", "--review", "--name", "files", "sh", "-ec", script]).output();
    assert_eq!(seen, "untouched\nedited\nguest\nentered/deep/kept\nnever-entered/kept\nnew");
    scene.run(&["apply", "files", "replaced"]).output();
    assert_eq!(scene.read("replaced"), "guest\nmore\n");
});

#[test]
#[ignore = "needs strace"]
fn a_migration_that_is_killed_at_any_point_loses_nothing() {
    Scene::for_each_caller("seccomp", |scene| {
        unpack_review(scene, "files");
        let before = scene.host_shell(SNAPSHOT).output();
        // Each attempt gets one step further than the last.
        let diff = format!("{} diff files", scene.binary.display());
        for (call, nth) in
            [("rename", 1), ("rename", 2), ("rename", 3), ("unlinkat", 3), ("unlinkat", 3), ("syncfs", 1)]
        {
            let script = format!("strace -o /dev/null -e inject={call}:signal=KILL:when={nth} {diff}");
            assert_ne!(scene.host_shell(&script).status, Some(0), "{call} {nth}");
        }
        assert_eq!(uncommented_patch(scene), sample!("files.patch"));
        assert_eq!(scene.host_shell(SNAPSHOT).output(), before);
    });
}

seccomp_test!(a_review_of_a_repository_opens, |scene| {
    unpack_review(scene, "repository");
    let script =
        "git log --format=%s side; git stash list --format=%s | cut -c-11; git status --short; git fsck";
    let seen = scene.run(&["do", "--review", "--name", "repository", "sh", "-ec", script]).output();
    assert_eq!(seen, "side\ntwo\none\nWIP on main\n?? loose");
    scene.run(&["apply", "repository"]).output();
    assert_eq!(scene.host_shell("cat file loose").output(), "one\ntwo\nloose");
    assert_eq!(scene.host_shell(script).output(), seen);
    assert_eq!(scene.host_shell("git show stash:notes").output(), "one\nmine");
});

seccomp_test!(an_audit_log_is_read_and_continued, |scene| {
    scene.write("../audit.jsonl", sample!("audit.jsonl"));
    assert_eq!(scene.run(&["audit", "--all", "../audit.jsonl"]).output(), sample!("audit.txt").trim_end());
    scene.run(&["do", "--audit", "../audit.jsonl", "true"]).output();
    assert!(scene.read("../audit.jsonl").starts_with(sample!("audit.jsonl")));
    assert!(scene.run(&["audit", "../audit.jsonl"]).output().contains("The log is whole"));
});

seccomp_test!(a_policy_grants_what_it_did, |scene| {
    scene.host_shell("mkdir -p workspaces/files bundle").output();
    scene.write("policy.toml", sample!("policy.toml"));
    let grants = scene.run(&["policy", "check", "policy.toml"]).output();
    let then = sample!("policy.txt").replace("/srv", scene.workspace.to_str().unwrap());
    // What is said of git comes from no key.
    for line in then.lines().filter(|line| !line.contains("git's")) {
        assert!(grants.lines().any(|now| now == line), "{line}: {grants}");
    }
});

seccomp_test!(a_container_is_shown_and_deleted, |scene| {
    let outside = scene.outside.display();
    let state = sample!("state.json").replace("/sys/fs/cgroup", &format!("{outside}/cgroup"));
    let state = state.replace("/srv/poststop.json", &format!("{outside}/poststop.json"));
    let groups = serde_json::from_str::<Value>(&state).unwrap()["cgroup"]["groups"].take();
    let groups: Vec<_> =
        groups.as_array().unwrap().iter().map(|it| it["directory"].as_str().unwrap()).collect();
    scene.host_shell(&format!("mkdir -p ../state/sample {}", groups.join(" "))).output();
    scene.write("../state/sample/state.json", &state);
    assert_eq!(scene.run(&["state", "sample"]).output(), sample!("state.txt").trim_end());
    scene.run(&["delete", "sample"]).output();
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    assert_eq!(parse(&scene.read("../poststop.json")), parse(sample!("state.txt")));
    assert!(
        !groups.iter().any(|group| scene.path(group).exists()) && !scene.path("../state/sample").exists()
    );
});
