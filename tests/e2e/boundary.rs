//! What a guest cannot reach, and what gofer and Sentry do not hold.

use crate::harness::*;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

test!(no_path_leads_to_a_file_outside_the_mounts, |scene| {
    scene.write("../decoy", "decoy");
    let decoy = scene.outside.join("decoy").display().to_string();
    symlink(&decoy, scene.path("absolute")).unwrap();
    symlink("..", scene.path("up")).unwrap();
    let paths = format!(
        "{decoy} ../decoy absolute up/decoy /proc/self/cwd/../decoy /proc/self/root{decoy} /../..{decoy}"
    );
    assert_eq!(
        scene.shell(&format!("for path in {paths}; do cat $path 2>/dev/null || printf -; done")),
        "-------"
    );
    scene.shell("echo changed >absolute || true; echo changed >up/decoy || true");
    assert_eq!(scene.read("../decoy"), "decoy");
});

test!(no_descriptor_is_inherited, |scene| {
    scene.write("../decoy", "decoy");
    let script = "cloison do sh -c 'cat <&7; cat /proc/self/fd/7 /proc/self/fd/8/decoy; ls /proc/$$/fd' 7<../decoy 8<..";
    assert_eq!(scene.host_shell(script).output(), "0\n1\n2");
    scene.host_shell("cloison do true <..").assert_refused(125, "standard input is a directory");
});

test!(guest_root_reads_only_what_is_world_readable_in_system_directories, |scene| {
    assert_eq!(fs::metadata("/etc/shadow").unwrap().mode() & 0o4, 0);
    let script = "head -c0 /etc/passwd; chmod 644 /etc/shadow || true; head -c0 /etc/shadow";
    let outcome = scene.run(&["do", "--user", "0", "sh", "-ec", script]);
    assert!(
        outcome.status == Some(1) && outcome.stderr.contains("head: cannot open '/etc/shadow'"),
        "{outcome:#?}"
    );
});

test!(changes_to_the_root_are_thrown_away, |scene| {
    scene.make_directory("../root");
    scene.write("../root/file", "old");
    for name in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), scene.outside.join("root").join(name)).unwrap();
    }
    let script = "echo new >>/file; mkdir /made; cat /file";
    let outcome =
        scene.run(&["do", "--user", "0", "--rootfs", "../root", "--ro", "/usr", "sh", "-ec", script]);
    assert_eq!(outcome.output(), "oldnew");
    assert_eq!((scene.read("../root/file").as_str(), scene.path("../root/made").exists()), ("old", false));
});

test!(a_read_only_mount_cannot_be_changed, |scene| {
    scene.make_directory("../data");
    scene.write("../data/file", "old");
    let script =
        "cd /data; for change in 'tee file' 'rm file' 'chmod 777 file' 'mkdir new'; do $change 2>&1; done";
    let outcome = scene.run(&["do", "--user", "0", "--ro", "../data:/data", "sh", "-c", script]);
    assert_eq!(outcome.stdout.matches("Read-only file system").count(), 4, "{outcome:#?}");
    assert_eq!(scene.read("../data/file"), "old");
});

test!(a_host_socket_in_the_workspace_is_not_connected_to, |scene| {
    let listener = std::os::unix::net::UnixListener::bind(scene.path("socket")).unwrap();
    listener.set_nonblocking(true).unwrap();
    let script = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('socket') != 0)";
    assert_eq!(scene.python(script), "True");
    assert!(listener.accept().is_err());
});

test!(no_set_id_program_is_left_on_the_host, |scene| {
    scene.shell("touch program; chmod 6755 program");
    assert_eq!(fs::metadata(scene.path("program")).unwrap().mode() & 0o7777, 0o755);
});

test!(gofer_and_sentry_are_jailed, |scene| {
    let mut shell = Running::start(scene.cloison(&["do", "sh"]).env("TOKEN", "decoy"));
    assert_eq!(shell.ask("echo ready"), "ready");
    let [sentry, gofer] = shell.sentry_and_gofer();
    for pid in [sentry, gofer] {
        assert_eq!(status_field(pid, "Seccomp").unwrap(), "2");
        assert_eq!(status_field(pid, "NoNewPrivs").unwrap(), "1");
        assert_eq!(fs::read_dir(format!("/proc/{pid}/root")).unwrap().count(), 0);
        assert!(fs::read(format!("/proc/{pid}/environ")).unwrap().iter().all(|byte| *byte == 0));
        for kind in ["mnt", "net", "pid", "ipc", "uts"] {
            let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
            assert_ne!(namespace(&pid.to_string()), namespace("self"));
        }
    }
    assert_eq!(status_field(sentry, "CapPrm").unwrap(), "0000000000000000");
    assert_ne!(status_field(sentry, "Uid").unwrap(), "0");
    let descriptors = fs::read_dir(format!("/proc/{sentry}/fd")).unwrap();
    assert!(!descriptors.flatten().any(|descriptor| descriptor.path().is_dir()));
    let score = |pid: &str| fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).ok();
    assert_eq!(score(&sentry.to_string()), score("self"));
    let stub_scores: Vec<_> =
        children_of(sentry).iter().filter_map(|stub| score(&stub.to_string())).collect();
    assert!(!stub_scores.is_empty() && stub_scores.iter().all(|score| score == "1000\n"), "{stub_scores:?}");
});

test!(a_read_only_part_of_a_writable_share_is_enforced_outside_the_sentry, |scene| {
    scene.make_directory("above");
    scene.make_directory("above/keep");
    scene.write("above/keep/file", "old");
    scene.write("single", "old");
    let options = ["do", "--user", "0", "--ro", "above/keep", "--ro", "single", "sh"];
    let mut shell = Running::start(&mut scene.cloison(&options));
    assert_eq!(shell.ask("touch above/new && mv above/new new && echo ready"), "ready");
    let changes = [
        "umount -l above/keep",
        "mount -o remount,bind,rw above/keep",
        "touch above/keep/file",
        "mv above aside",
    ];
    for change in changes {
        assert_eq!(shell.ask(&format!("{change} 2>/dev/null || echo refused")), "refused", "{change}");
    }
    // What the gofer would serve to a Sentry that ignored its own mounts.
    let descriptors = fs::read_dir(format!("/proc/{}/fd", shell.sentry_and_gofer()[1])).unwrap();
    let export = descriptors.flatten().map(|fd| fd.path()).find(|root| root.join("single").exists()).unwrap();
    for path in ["above/keep/file", "above/keep/new", "single"] {
        let error = fs::write(export.join(path), "new").unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ReadOnlyFilesystem, "{path}");
    }
    fs::write(export.join("other"), "new").unwrap();
});
