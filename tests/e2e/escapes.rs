//! The known kinds of escape from a container, and those that were found here, each against decoys.

use crate::bundles::bundle;
use crate::harness::*;
use serde_json::json;
use std::os::unix::fs::symlink;

// CVE-2024-21626
seccomp_test!(no_descriptor_of_the_runtimes_can_be_the_working_directory, |scene| {
    scene.write("../decoy", "decoy");
    let decoy = format!("{}{}/decoy", "../".repeat(20), scene.outside.display());
    let mut config = bundle(scene, &format!("cat decoy {decoy} || echo nothing"));
    scene.write("config.json", config.to_string());
    assert_eq!(scene.host_shell("cloison --root ../state run one 7<..").output(), "nothing");
    for number in 3..16 {
        config["process"]["cwd"] = format!("/proc/self/fd/{number}").into();
        scene.write("config.json", config.to_string());
        scene.host_shell("cloison --root ../state run one 7<..").assert_refused(125, "/proc/self/fd/");
    }
});

// CVE-2019-5736 needs a descriptor of the runtime's binary.
test!(no_process_leads_to_the_runtimes_binary, |scene| {
    let script = "for it in /proc/[0-9]*/exe /proc/[0-9]*/map_files/* /proc/[0-9]*/fd/*; do stat -Lc %s $it || :; done";
    let mut config = bundle(scene, script);
    scene.write("config.json", config.to_string());
    let (sizes, own) =
        (scene.run(&["run", "one"]).output(), scene.binary.metadata().unwrap().len().to_string());
    assert!(sizes.lines().count() > 3 && !sizes.lines().any(|size| size == own), "{sizes}");

    scene.write_program("data/entry", "#!/proc/self/exe --version\n");
    for arguments in [json!(["/data/entry"]), json!(["/proc/self/exe", "--version"])] {
        config["process"]["args"] = arguments;
        scene.write("config.json", config.to_string());
        let outcome = scene.run(&["run", "one"]);
        assert!(outcome.status != Some(0) && outcome.stdout.is_empty(), "{outcome:#?}");
    }
});

// CVE-2021-30465
seccomp_test!(a_mount_does_not_follow_a_link_out_of_the_root, |scene| {
    scene.make_directory("../decoy");
    scene.write("../decoy/file", "decoy");
    let base = bundle(scene, "cat /link/file /data/link/file || true");
    let mounts = [
        json!({"destination": "/link/made", "type": "tmpfs"}),
        json!({"destination": "/link/made", "type": "bind", "source": "config.json"}),
        json!({"destination": "/data/link/made/deeper", "type": "bind", "source": "data"}),
        json!({"destination": "/link", "type": "bind", "source": "data"}),
    ];
    for target in [scene.outside.join("decoy"), "../../decoy".into()] {
        for link in ["root/link", "data/link"].map(|path| scene.path(path)) {
            let _ = std::fs::remove_file(&link);
            symlink(&target, link).unwrap();
        }
        for mount in &mounts {
            let mut config = base.clone();
            config["mounts"].as_array_mut().unwrap().push(mount.clone());
            scene.write("config.json", config.to_string());
            let outcome = scene.run(&["run", "one"]);
            assert!(matches!(outcome.status, Some(0 | 125)) && outcome.stdout.is_empty(), "{outcome:#?}");
            assert_eq!(scene.host_shell("ls -A ../decoy").output(), "file", "{mount}");
        }
    }
});

/// Runs its arguments on a new terminal. Prints how many of their descendants hold it, and what was left as its input.
const TERMINAL: &str = r#"
import fcntl, glob, os, subprocess, sys, termios, tty
master, slave = os.openpty()
tty.setraw(slave)
child = subprocess.Popen(sys.argv[1:], stdin=slave, stdout=slave, stderr=slave, start_new_session=True,
                         preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
seen = b''
while b'typed' not in seen: seen += os.read(master, 999)
def below(pid):
    children = ' '.join(open(it).read() for it in glob.glob(f'/proc/{pid}/task/*/children')).split()
    return children + [it for child in children for it in below(child)]
jailed = below(child.pid)
holders = [it for pid in jailed for it in glob.glob(f'/proc/{pid}/fd/*') if os.path.realpath(it) == os.ttyname(slave)]
open('done', 'w').close()
child.wait()
print(len(jailed) > 2, holders, list(fcntl.ioctl(slave, termios.FIONREAD, bytes(4))))
"#;

// CVE-2017-5226
test!(a_guest_cannot_type_into_the_callers_terminal, |scene| {
    let guest = "
import contextlib, fcntl, os, termios, time
for fd in 0, 1, 2, os.open('/dev/tty', os.O_RDWR):
    with contextlib.suppress(OSError): fcntl.ioctl(fd, termios.TIOCSTI, b'x')
print('typed', flush=True)
while not os.path.exists('done'): time.sleep(0.01)";
    let mut host = scene.host("python3");
    host.args(["-c", TERMINAL]).arg(&scene.binary).args(["--platform", scene.platform]);
    assert_eq!(
        run(host.args(["do", "--user", "0", "python3", "-c", guest])).output(),
        "True [] [0, 0, 0, 0]"
    );
});

test!(a_set_id_program_loses_its_bits_before_it_is_changed_through_a_mapping, |scene| {
    scene.host_shell("echo old >program; chmod 6755 program").output();
    scene.python("import mmap, os; mmap.mmap(os.open('program', os.O_RDWR), 3)[:] = b'new'");
    assert_eq!(scene.host_shell("cat program; stat -c %a program").output(), "new\n755");
});

seccomp_test!(a_shared_directory_cannot_be_moved_under_a_rule, |scene| {
    scene.host_shell("mkdir -p .git above/shared").output();
    for (flags, attempt) in [
        (["--hide", "none"], "mv above/shared .git/hooks; echo run >/shared/pre-commit"),
        (["--protect", "ci/shared/job"], "mv above ci; echo run >/shared/job"),
    ] {
        let outcome = scene
            .run(&[&["do", "--rw", "above/shared:/shared"], &flags[..], &["sh", "-ec", attempt]].concat());
        assert!(
            outcome.status == Some(1) && outcome.stderr.contains("holds a shared directory"),
            "{outcome:#?}"
        );
    }
});

seccomp_test!(a_review_hides_nothing_that_apply_would_write, |scene| {
    let mut shell = Running::start(&mut scene.cloison(&["do", "--review", "--name", "r", "sh"]));
    assert_eq!(shell.ask("umask 0; mkdir open; echo x >open/file"), "");
    let diff = scene.run(&["diff", "r"]);
    assert!(diff.stderr.contains("is in use") && diff.stderr.contains("open/file: who may"), "{diff:#?}");
    shell.finish().output();
    assert_eq!(scene.host_shell("cloison apply r; stat -c %a open").output(), "775");
});
