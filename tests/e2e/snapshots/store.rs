//! The store: names, export and import, damage, and what a kill or a full disk leaves.

use super::{STORE, read_note, save_ready, script};
use crate::harness::*;
use serde_json::Value;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

seccomp_test!(snapshots_are_listed_replaced_and_removed, |scene| {
    assert_eq!(scene.run(&["snapshot", "list", "--quiet"]).output(), "");
    save_ready(scene);
    let report: Value = serde_json::from_str(&scene.run(&["snapshot", "list", "--json"]).output()).unwrap();
    assert_eq!([&report["snapshots"][0]["name"], &report["snapshots"][0]["sandbox"]], ["ready", "base"]);
    let open = format!("find {STORE} ! -perm 600 -type f -o ! -perm 700 -type d");
    assert_eq!(script(scene, &open).output(), "");

    script(scene, "inside base 'echo later >/tmp/note'").output();
    scene.run(&["snapshot", "save", "base", "ready"]).assert_refused(125, "already");
    scene.run(&["snapshot", "save", "nobody", "other"]).assert_refused(125, "does not exist");
    assert_ne!(scene.run(&["snapshot", "save", "base", "../other"]).status, Some(0));
    assert_eq!(read_note(scene, "ready").output(), "saved");
    scene.run(&["snapshot", "save", "--force", "base", "ready"]).output();

    let outlives = "keep clone --from ready; cloison snapshot remove ready; cloison snapshot save clone again
        cloison delete --force base; inside clone 'cat /tmp/note'";
    assert_eq!(script(scene, outlives).output(), "later");
    assert_eq!(read_note(scene, "again").output(), "later");
    read_note(scene, "ready").assert_refused(125, "there is no snapshot named ready");
    scene.run(&["snapshot", "remove", "ready"]).assert_refused(125, "there is no snapshot named ready");
});

test!(a_second_save_writes_only_what_changed, |scene| {
    let guest = "import os, sys; held = bytearray(os.urandom(1 << 20) * 16); os.write(fd := os.open('/tmp/file', os.O_CREAT | os.O_RDWR), held)
for line in sys.stdin: held[int(line) << 20] ^= 1; print(sum(a != b for a, b in zip(held[::1 << 20], (os.pread(fd, 1, n << 20)[0] for n in range(16)))), flush=True)";
    let start = |arguments: &[&str]| Running::start(scene.cloison(&["do", "--no-workspace"]).args(arguments));
    let ask = |guest: &mut Running, number: u32| {
        std::io::Write::write_all(guest.child.stdin.as_mut().unwrap(), format!("{number}\n").as_bytes())
            .unwrap();
        guest.line()
    };
    let mut base = start(&["--name", "base", "python3", "-c", guest]);
    // More saves than a snapshot may have files of pages.
    for round in 0..12 {
        assert_eq!(ask(&mut base, round), (round + 1).to_string());
        scene.run(&["snapshot", "save", "base", &format!("round-{round}")]).output();
    }
    let written = |round: u32| {
        let pages = scene.path(STORE).join(format!("named/round-{round}/pages.{}", round + 1));
        (pages.metadata().unwrap().blocks() * 512) >> 20
    };
    assert!(written(0) >= 32, "{}", written(0));
    assert!((1..12).all(|round| written(round) < 8), "{:?}", Vec::from_iter((1..12).map(written)));
    drop(base);
    script(scene, "cloison snapshot remove $(seq -f round-%g 0 10)").output();
    assert_eq!(ask(&mut start(&["--from", "round-11"]), 15), "13");
});

seccomp_test!(an_export_is_one_file_that_is_checked_whole, |scene| {
    save_ready(scene);
    let moved = "cloison snapshot export ready file; stat -c %a file; cloison snapshot remove ready
        cloison snapshot import file moved; cloison snapshot export moved - | cloison snapshot import - piped";
    assert_eq!(script(scene, moved).output(), "600");
    assert_eq!(read_note(scene, "piped").output(), "saved");

    let whole = fs::read(scene.path("file")).unwrap();
    let flipped =
        |at: usize| Vec::from_iter(whole.iter().enumerate().map(|(index, it)| it ^ u8::from(index == at)));
    for (bytes, cause) in [
        (b"a text".to_vec(), "it is not a snapshot"),
        (whole[..40].to_vec(), "its manifest is cut short"),
        (whole[..whole.len() - 1].to_vec(), "is cut short"),
        ([&whole[..], b"x"].concat(), "more follows its end"),
        (flipped(40), "its manifest has the wrong checksum"),
        (flipped(whole.len() - 9), "has the wrong checksum"),
    ] {
        scene.write("bad", bytes);
        scene.run(&["snapshot", "import", "--force", "bad", "moved"]).assert_refused(125, cause);
    }
    assert_eq!(read_note(scene, "moved").output(), "saved");
});

seccomp_test!(a_damaged_snapshot_is_refused_with_the_cause, |scene| {
    let directory = save_ready(scene);
    scene.run(&["delete", "--force", "base"]).output();
    for (name, what) in
        [("state", "its state"), ("pages.1", "its file of pages 1"), ("manifest.json", "its manifest")]
    {
        let (path, refused) =
            (directory.join(name), |cause: &str| read_note(scene, "ready").assert_refused(125, cause));
        let (whole, file) = (fs::read(&path).unwrap(), fs::File::options().write(true).open(&path).unwrap());
        let middle = whole.len() / 2;
        file.write_all_at(&[whole[middle] ^ 1], middle as u64).unwrap();
        refused(&format!("it is damaged: {what}"));
        file.set_len(middle as u64).unwrap();
        refused(&format!("it is damaged: {what}"));
        fs::rename(&path, directory.join("aside")).unwrap();
        refused(&format!("its file {name} is missing"));
        assert_eq!(scene.run(&["snapshot", "list", "--quiet"]).output(), "ready");
        fs::rename(directory.join("aside"), &path).unwrap();
        file.write_all_at(&whole, 0).unwrap();
        assert_eq!(read_note(scene, "ready").output(), "saved");
    }
    fs::write(directory.join("manifest.json"), r#"{"version": 2}"#).unwrap();
    read_note(scene, "ready").assert_refused(125, "it has format 2");
    scene.run(&["snapshot", "remove", "ready"]).output();
});

seccomp_test!(a_killed_save_leaves_the_earlier_one_and_the_sandbox, |scene| {
    save_ready(scene);
    let mut delay = std::time::Duration::from_millis(1);
    loop {
        script(scene, "inside base 'head -c 8000000 /dev/urandom >/tmp/large'").output();
        let mut save = Running::start(&mut scene.cloison(&["snapshot", "save", "--force", "base", "ready"]));
        std::thread::sleep(delay);
        save.child.kill().unwrap();
        let has_finished = save.finish().status == Some(0);
        assert_eq!(read_note(scene, "ready").output(), "saved");
        if has_finished {
            break;
        }
        delay = delay * 3 / 2;
    }
    assert_eq!(script(scene, &format!("cloison snapshot list -q; ls {STORE}/tmp")).output(), "ready");
});

seccomp_test!(a_full_disk_leaves_the_earlier_one_and_the_sandbox, |scene| {
    scene.make_directory("../home/.local");
    let flags = rustix::mount::MountFlags::empty();
    rustix::mount::mount("none", scene.path("../home/.local"), "tmpfs", flags, c"size=5m,mode=777").unwrap();
    save_ready(scene);
    let sum = "inside base 'cksum /tmp/large'";
    let before =
        script(scene, &format!("inside base 'head -c 1000000 /dev/urandom >/tmp/large'; {sum}")).output();
    fs::write(scene.path("../home/.local/filler"), vec![1; 5 << 20]).unwrap_err();
    let filler = fs::File::options().write(true).open(scene.path("../home/.local/filler")).unwrap();
    // Each step lets the save get further.
    for freed in [0, 4096, 980_000].into_iter().chain([16384; 8]).chain(std::iter::repeat(500_000)) {
        filler.set_len(filler.metadata().unwrap().len() - freed).unwrap();
        let outcome = scene.run(&["snapshot", "save", "--force", "base", "ready"]);
        if outcome.status == Some(0) {
            break;
        }
        outcome.assert_refused(125, "no space left");
        assert_eq!(
            script(scene, &format!("{sum}; cloison do --from ready ls /tmp | grep -v cloison-test")).output(),
            format!("{before}\nnote")
        );
    }
    assert_eq!(scene.run(&["do", "--from", "ready", "cksum", "/tmp/large"]).output(), before);
});

test!(a_paused_sandbox_is_saved_and_stays_paused, |scene| {
    save_ready(scene);
    let paused =
        "cloison pause base; cloison snapshot save base paused; cloison state base | grep -o '\"paused\"'
        cloison resume base; inside base 'cat /tmp/note'; cloison do --from paused cat /tmp/note";
    assert_eq!(script(scene, paused).output(), "\"paused\"\nsaved\nsaved");
});

#[test]
#[ignore = "needs root"]
fn a_store_in_memory_gets_no_guest_killed() {
    Scene::as_root("seccomp", |scene| {
        let outcome = script(
            scene,
            "export XDG_DATA_HOME=/dev/shm; keep base --no-workspace --memory 100m -- python3 -c \\
                'import os, time; held = os.urandom(1 << 20) * 60; open(\"/tmp/ready\", \"w\"); time.sleep(999)'
            inside base 'until [ -e /tmp/ready ]; do sleep 0.05; done'; cloison snapshot save base ready 2>&1 || true
            inside base 'cat /proc/*/comm' | grep python",
        );
        assert!(
            outcome.stdout.ends_with("does not fit within the sandbox's limit\npython3\n"),
            "{outcome:#?}"
        );
    });
}
