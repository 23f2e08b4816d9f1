//! Files that guest and host share: the Sentry's cache must never show.

use crate::harness::*;
use std::fs;
use std::os::unix::fs::MetadataExt;

seccomp_test!(host_changes_are_seen_at_once, |scene| {
    let mut guest = scene.start_shell();
    let look = "{ find . -mindepth 1 -printf '%p:%y:%m:%s:%n:%l:%T@\\n' | sort; cat a d/b e/b link 2>&1; }";
    for change in [
        "true",
        "echo one >a",
        "echo two >>a",
        "chmod 600 a; touch -d 2001-01-01 a",
        "echo three >new; mv new a",
        "mkdir d; echo four >d/b; ln -s a link",
        "ln -sfn d/b link",
        "mv d e",
        "rm a; echo five >a; ln a e/hard",
        "echo more >>e/hard",
        "rm -r e; mkdir e; echo six >e/b",
        "rm a; mkdir a",
        "rm -r a e link",
    ] {
        let expected = scene.host_shell(&format!("{change}; echo $({look})")).output();
        assert_eq!(guest.ask(look), expected, "after {change}");
    }
});

seccomp_test!(a_change_through_a_link_made_later_is_seen_in_the_end, |scene| {
    scene.write("file", "a");
    let mut guest = scene.start_shell();
    assert_eq!(guest.ask("stat -c %h:%s file"), "1:1");
    scene.host_shell("ln file ../link; echo b >>../link").output();
    eventually(|| guest.ask("stat -c %h:%s file") == "2:3");
});

fn overflow_the_event_queue(scene: &Scene, name: &str) {
    let queue: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    for _ in 0..queue / 2 + 1 {
        fs::rename(scene.path(name), scene.path("other")).unwrap();
        fs::rename(scene.path("other"), scene.path(name)).unwrap();
    }
}

seccomp_test!(changes_survive_an_overflow_of_the_event_queue, |scene| {
    scene.write("late", "old");
    let mut guest = scene.start_shell();
    assert_eq!(guest.ask("ls; cat late"), "late old");
    overflow_the_event_queue(scene, "late");
    scene.write("new", "new");
    assert_eq!(guest.ask("ls; cat new"), "late new new");
});

seccomp_test!(a_working_directory_follows_the_hosts_rename, |scene| {
    scene.make_directory("before");
    let mut guest = scene.start_shell();
    assert_eq!(guest.ask("cd before"), "");
    fs::rename(scene.path("before"), scene.path("after")).unwrap();
    assert_eq!(guest.ask("echo text >made"), "");
    assert_eq!(scene.read("after/made"), "text\n");
});

test!(the_guests_changes_match_linuxs, |scene| {
    let script =
        "mkdir -p d/e; echo one >d/a; echo two >>d/a; ln d/a hard; ln -s d/a soft; mv d f; mv f/a f/e/b
        mkfifo fifo; echo three >c; mv c f/e/b; chmod 640 hard; truncate -s 2 hard; mkdir gone; rmdir gone
        touch -d 2001-01-01 hard; stat -c %Y hard; cat hard f/e/b
        find . -mindepth 1 -printf '%p:%y:%m:%n:%l\\n' | sort";
    let expected = scene.host_shell(&format!("mkdir ../linux; cd ../linux; {script}")).output();
    assert_eq!(scene.shell(script), expected);
    assert!(expected.ends_with(&scene.host_shell(script.lines().last().unwrap()).output()));
});

test!(a_file_without_a_name_still_works, |scene| {
    let script = "import os
fd = os.open('file', os.O_CREAT | os.O_RDWR); os.unlink('file')
os.write(fd, b'text'); os.fchmod(fd, 0o604); status = os.fstat(fd)
print(status.st_nlink, status.st_size, oct(status.st_mode), open(f'/proc/self/fd/{fd}').read())
fd = os.open('.', os.O_TMPFILE | os.O_RDWR); os.write(fd, b'kept')
os.link(f'/proc/self/fd/{fd}', 'named', src_dir_fd=fd)";
    assert_eq!(scene.python(script), "0 4 0o100604 text");
    assert_eq!(scene.read("named"), "kept");
});

test!(files_belong_to_the_caller_whoever_the_guest_is, |scene| {
    scene.write("old", "");
    let outcome =
        scene.run(&["do", "--user", "4321:99", "sh", "-ec", "touch new; stat -c %u:%g old new /usr"]);
    assert_eq!(outcome.output(), "4321:99\n4321:99\n0:0");
    let made = fs::metadata(scene.path("new")).unwrap();
    assert_eq!((made.uid(), made.gid()), (scene.uid, scene.gid));
});

test!(a_single_file_can_be_mounted, |scene| {
    scene.write("../file", "one\n");
    scene.run(&["do", "--rw", "../file:/etc/shared", "sh", "-ec", "echo two >>/etc/shared"]).output();
    assert_eq!(scene.read("../file"), "one\ntwo\n");
});

test!(only_user_xattrs_are_served, |scene| {
    let script = "import os
open('file', 'w'); os.setxattr('file', 'user.a', b'1'); print(os.listxattr('file'), os.getxattr('file', 'user.a'))
try: os.setxattr('file', 'trusted.a', b'1')
except OSError: print('refused')";
    assert_eq!(
        scene.run(&["do", "--user", "0", "python3", "-c", script]).output(),
        "['user.a'] b'1'\nrefused"
    );
});

test!(locks_hold_against_the_host, |scene| {
    scene.write("file", "");
    for call in ["flock", "lockf"] {
        let take = format!(
            "import fcntl; file = open('file', 'r+'); fcntl.{call}(file, fcntl.LOCK_EX | fcntl.LOCK_NB)"
        );
        let hold = format!("{take}; print('held', flush=True); open(0).read()");
        let python = |in_guest: bool, script: &str| {
            let mut command =
                if in_guest { scene.cloison(&["do", "python3"]) } else { scene.host("python3") };
            Running::start(command.args(["-c", script]))
        };
        for guest_holds in [true, false] {
            let mut holder = python(guest_holds, &hold);
            assert_eq!(holder.line(), "held");
            assert!(python(!guest_holds, &take).finish().stderr.contains("BlockingIOError"), "{call}");
            holder.finish().output();
            python(!guest_holds, &take).finish().output();
        }
    }
});

test!(the_host_can_run_a_program_as_soon_as_it_is_written, |scene| {
    let mut guest = scene.start_shell();
    assert_eq!(guest.ask("cp /bin/echo program"), "");
    assert_eq!(scene.host_shell("./program ran").output(), "ran");
});

test!(more_files_than_descriptors, |scene| {
    let script = "import os
for n in range(3000): os.close(os.open(f'f{n}', os.O_CREAT | os.O_WRONLY))
print(sum(open(name).read() == '' for name in os.listdir()))";
    scene.write("../script", script);
    assert_eq!(scene.host_shell("ulimit -n 2048; cloison do python3 - <../script").output(), "3000");
});

seccomp_test!(a_watch_follows_its_file_through_the_hosts_renames_and_an_overflow, |scene| {
    let watcher = "import ctypes, os, sys
libc = ctypes.CDLL(None); fd = libc.inotify_init(); libc.inotify_add_watch(fd, b'first', 8); os.stat('second')
print('ready', flush=True)
for _ in sys.stdin:
    os.stat('.'); print('caught up', flush=True)
    while os.read(fd, 16)[4] != 8: pass
    print('written', flush=True)";
    ["first", "second", "unrelated"].iter().for_each(|name| scene.write(name, ""));
    let mut guest = Running::start(&mut scene.cloison(&["do", "python3", "-c", watcher]));
    assert_eq!(guest.line(), "ready");
    let [sentry, _] = guest.sentry_and_gofer();
    let mut check = |name| {
        std::io::Write::write_all(guest.child.stdin.as_mut().unwrap(), b"\n").unwrap();
        assert_eq!(guest.line(), "caught up");
        scene.write(name, "more");
        assert_eq!(guest.line(), "written");
    };
    scene.host_shell("mv first second; mv second third").output();
    check("third");
    signal(sentry, rustix::process::Signal::STOP);
    overflow_the_event_queue(scene, "unrelated");
    signal(sentry, rustix::process::Signal::CONT);
    check("third");
    scene.host_shell("mv third fourth").output();
    check("fourth");
});

test!(a_read_sees_a_store_through_another_mount, |scene| {
    scene.make_directory("../twice");
    scene.write("../twice/file", "ab");
    let script = "import mmap, os
mapped = mmap.mmap(os.open('/a/file', os.O_RDWR), 2)
for value in [*range(256)] * 4:
    fd = os.open('/b/file', os.O_RDONLY); os.read(fd, 1); mapped[1] = value
    assert os.read(fd, 1)[0] == value; os.close(fd)";
    scene.run(&["do", "--rw", "../twice:/a", "--ro", "../twice:/b", "python3", "-c", script]).output();
});
