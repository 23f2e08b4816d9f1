//! What the fast paths keep or put off must not show, to guests or to the host.

use crate::audit::{digest, records};
use crate::harness::*;
use rustix::process::Signal;
use std::fs;

/// Whether the Sentry or a stub has open a file whose path ends so.
fn is_held(guest: &Running, name: &str) -> bool {
    let [sentry, _] = guest.sentry_and_gofer();
    let holders = children_of(sentry).into_iter().chain([sentry]);
    let links = holders.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten().flatten();
    links.flat_map(|link| link.path().read_link()).any(|path| path.ends_with(name))
}

test!(an_idle_sandbox_lets_go_of_closed_files, |scene| {
    scene.host_shell("echo text >small; truncate -s 2M large").output();
    let script = "import mmap, os
open('small').read(); os.mknod('made')
with open('large') as file: mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE).close()
print('closed', flush=True); input()";
    let mut guest = Running::start(&mut scene.cloison(&["do", "python3", "-c", script]));
    assert_eq!(guest.line(), "closed");
    assert!(!is_held(&guest, "large"));
    eventually(|| !is_held(&guest, "small") && !is_held(&guest, "made"));
    let lease = "import fcntl; fcntl.fcntl(file := open('small'), fcntl.F_SETLEASE, fcntl.F_WRLCK)";
    run(scene.host("python3").args(["-c", lease])).output();
});

test!(without_fast_paths_nothing_is_kept_or_patched, |scene| {
    scene.write("small", "text");
    let mut guest = Running::start(&mut scene.cloison(&["--no-fast-paths", "do", "sh"]));
    assert_eq!(guest.ask("for n in $(seq 500); do read word <small; done; echo $word"), "text");
    assert!(!is_held(&guest, "small"));
    let maps = |stub| fs::read_to_string(format!("/proc/{stub}/maps")).unwrap_or_default();
    let maps: String = children_of(guest.sentry_and_gofer()[0]).into_iter().map(maps).collect();
    assert!(maps.contains("libc") && !maps.contains("cloison-text"), "{maps}");
});

test!(a_program_gets_the_libraries_that_it_names_whatever_it_had_before, |scene| {
    scene.write("check.h", include_str!("../guests/check.h"));
    scene.write("libraries.c", include_str!("../guests/libraries.c"));
    let build = r#"library() { echo "const char filling[$3] = {1}; int answer(void) { return $2; }" | gcc -shared -fPIC -xc -o $1 -; }
        mkdir small large; library small/liba.so 1 1; library large/liba.so 2 2000000; library same.so 3 1; library first.so 4 3000000
        gcc libraries.c -Lsmall -la -o program"#;
    scene.host_shell(build).output();
    let script = "rm -rf own; cp -r small own
        twice() { env \"$@\" ./program; env \"$@\" ./program; }
        for directory in own large own; do twice LD_LIBRARY_PATH=$directory; done
        export LD_LIBRARY_PATH=own; twice LD_PRELOAD=./first.so; twice
        cat same.so >own/liba.so; twice; cp large/liba.so new.so; mv new.so own/liba.so; twice
        rm own/liba.so; ./program 2>/dev/null || echo $?";
    let expected = [1, 2, 1, 4, 1, 3, 2].map(|answer| format!("{answer} 0\n").repeat(2)).concat() + "127";
    assert_eq!(scene.host_shell(script).output(), expected);
    assert_eq!(scene.shell(script), expected);
    assert_eq!(scene.run(&["--no-fast-paths", "do", "sh", "-ec", script]).output(), expected);
});

/// Only a loader of root's that goes by glibc's name could see what is mapped ahead of it.
#[test]
fn only_a_readable_file_is_mapped_ahead_and_only_for_the_loader() {
    Scene::for_each_caller("seccomp", |scene| {
        scene.write("loader.c", include_str!("../guests/loader.c"));
        let build = "gcc -O1 -static-pie -nostdlib -fno-stack-protector loader.c -o other.so; cp other.so ld-linux-x86-64.so.2
            for name in ld-linux-x86-64.so.2 other.so; do
                echo 'int main() {}' | gcc -xc - -Wl,--dynamic-linker=./$name -o with-${name%%[-.]*}
            done; printf A >secret";
        scene.host_shell(build).output();
        // A recording lasts only while its files are open. A loader that has only just changed is laid out differently.
        let script = "exec 3<secret 2>/dev/null; chmod 755 ld-linux*; sleep 0.1
            try() { $1 map || true; chmod $3 secret; $4 $1 $2 || echo $?; chmod 600 secret; }
            try ./with-ld look 600; try ./with-ld after 600; try ./with-other look 600
            for mode in 600 000; do try ./with-ld look $mode 'setpriv --bounding-set=-all --inh-caps=-all'; done
            chmod o+w ld-linux*; sleep 0.1; try ./with-ld look 600";
        let statuses = |flags: &[&str]| {
            scene.run(&[flags, &["do", "--user", "0", "sh", "-ec", script]].concat()).output()
        };
        assert_eq!(statuses(&[]).replace('\n', " "), "65 139 139 65 139 139");
        assert_eq!(statuses(&["--no-fast-paths"]), ["139"; 6].join("\n"));
    });
}

fn compile_short_waits(scene: &Scene) {
    scene.write("check.h", include_str!("../guests/check.h"));
    scene.compile(include_str!("../guests/short_waits.c"));
}

seccomp_test!(short_waits_are_as_on_linux, |scene| {
    compile_short_waits(scene);
    assert_eq!(scene.host_shell("./guest").output(), "done");
    assert_eq!(scene.shell("./guest"), "done");
    assert_eq!(scene.run(&["--no-fast-paths", "do", "./guest"]).output(), "done");
});

seccomp_test!(short_waits_need_no_sentry, |scene| {
    compile_short_waits(scene);
    scene.write("count", [0; 8]);
    let count = || u64::from_ne_bytes(fs::read(scene.path("count")).unwrap().try_into().unwrap());
    let guest = Running::start(&mut scene.cloison(&["do", "./guest", "count"]));
    eventually(|| count() > 50);
    let [sentry, _] = guest.sentry_and_gofer();
    signal(sentry, Signal::STOP);
    eventually(|| status_field(sentry, "State").unwrap() == "T");
    let before = count();
    eventually(|| count() > before + 50);
    signal(sentry, Signal::CONT);
});

seccomp_test!(a_sweep_of_stat_calls_is_as_on_linux, |scene| {
    scene.write("check.h", include_str!("../guests/check.h"));
    scene.compile(include_str!("../guests/statahead.c"));
    let script = "rm -rf a b twin; ./guest";
    assert_eq!(scene.host_shell(script).output(), "done");
    assert_eq!(scene.shell(script), "done");
    assert_eq!(scene.run(&["--no-fast-paths", "do", "sh", "-ec", script]).output(), "done");
});

seccomp_test!(each_file_of_a_listed_directory_shows_its_own_extended_attributes, |scene| {
    scene.host_shell("mkdir d; cd d; touch $(seq 100)").output();
    let look =
        r#"python3 -c 'import os; print([n for n in sorted(os.listdir("d")) if os.listxattr("d/" + n)])'"#;
    let mark = |name: u32| format!(r#"python3 -c 'import os; os.setxattr("d/{name}", "user.a", b"")'"#);
    scene.host_shell(&mark(77)).output();
    let mut guests = [&[][..], &["--no-fast-paths"]]
        .map(|flags| Running::start(&mut scene.cloison(&[flags, &["do", "sh"]].concat())));
    for change in ["true", &mark(50), "mv d/50 d/51", "mv d/77 d/new; mv d/78 d/77"] {
        scene.host_shell(change).output();
        let expected = scene.host_shell(look).output();
        assert_eq!(guests.each_mut().map(|guest| guest.ask(look)), [&*expected; 2], "after {change}");
    }
    let under_review = format!("{look} >/dev/null; {}; mv d/51 d/52; {look}", mark(90));
    assert_eq!(crate::review::review(scene, &[], &under_review), "['52', '90', 'new']");
});

seccomp_test!(a_directory_that_is_asked_for_many_names_still_shows_the_hosts_changes, |scene| {
    scene.host_shell("mkdir d; cd d; for n in $(seq 40); do echo $n >$n; done").output();
    let look = "for n in $(seq 44); do stat -c %n:%s:%a d/$n 2>/dev/null || echo none; done | cksum";
    let mut guests = [&[][..], &["--no-fast-paths"]]
        .map(|flags| Running::start(&mut scene.cloison(&[flags, &["do", "sh"]].concat())));
    for change in
        ["true", "echo more | tee -a d/* d/42", "chmod 600 d/?; rm d/2?", "mv d/30 d/43; ln d/31 d/44"]
    {
        scene.host_shell(change).output();
        let expected = scene.host_shell(look).output();
        assert_eq!(guests.each_mut().map(|guest| guest.ask(look)), [&*expected; 2], "after {change}");
    }
});

seccomp_test!(a_file_that_had_no_extended_attributes_shows_new_ones, |scene| {
    let script = "import os, sys
file = os.open('file', os.O_RDONLY)
def look(): print(os.listxattr(file), os.listxattr('file'), flush=True)
look(); input(); look(); os.removexattr(file, 'user.host'); look(); os.setxattr(file, 'user.guest', b''); look()";
    for flags in [&[][..], &["--no-fast-paths"]] {
        scene.host_shell("rm -f file; touch file").output();
        let mut guest =
            Running::start(&mut scene.cloison(&[flags, &["do", "python3", "-c", script]].concat()));
        assert_eq!(guest.line(), "[] []");
        rustix::fs::setxattr(scene.path("file"), "user.host", b"", rustix::fs::XattrFlags::empty()).unwrap();
        std::io::Write::write_all(guest.child.stdin.as_mut().unwrap(), b"\n").unwrap();
        let lines = ["['user.host'] ['user.host']", "[] []", "['user.guest'] ['user.guest']"];
        assert_eq!([(); 3].map(|()| guest.line()), lines);
    }
});

test!(a_read_lock_is_no_write, |scene| {
    scene.host_shell("echo data | tee protected plain").output();
    let script = "import fcntl
for name in 'protected', 'plain': fcntl.lockf(file := open(name), fcntl.LOCK_SH)";
    let outcome = scene.run(&["do", "--protect", "protected", "--audit", "../log", "python3", "-c", script]);
    assert_eq!((outcome.status, &*outcome.stderr), (Some(0), ""));
    assert_eq!(digest(&records(scene, "../log"), &["file"], &["act", "path"]), "");
});

test!(read_locks_still_hold_against_the_host_once_a_write_lock_joins_them, |scene| {
    scene.write("file", "");
    let script = "import fcntl
fcntl.lockf(reader := open('file'), fcntl.LOCK_SH, 1, 0)
fcntl.lockf(writer := open('file', 'r+'), fcntl.LOCK_SH, 1, 1); fcntl.lockf(writer, fcntl.LOCK_EX, 1, 1)
print('held', flush=True); input()
writer.close(); print('closed', flush=True); input()";
    let probe = "import fcntl
for start in 0, 1:
    for kind in fcntl.LOCK_SH, fcntl.LOCK_EX:
        try: fcntl.lockf(file := open('file', 'r+'), kind | fcntl.LOCK_NB, 1, start); print('y', end='')
        except BlockingIOError: print('n', end='')";
    let probe = || run(scene.host("python3").args(["-c", probe])).output();
    let mut guest = Running::start(&mut scene.cloison(&["do", "python3", "-c", script]));
    assert_eq!((guest.line(), probe()), ("held".into(), "ynnn".into()));
    std::io::Write::write_all(guest.child.stdin.as_mut().unwrap(), b"\n").unwrap();
    assert_eq!((guest.line(), probe()), ("closed".into(), "yyyy".into()));
});

/// In a sandbox that has patched the C library already.
#[test]
#[ignore = "needs Valgrind"]
fn valgrind_finds_a_bug() {
    Scene::for_each_caller("seccomp", |scene| {
        scene.compile(
            "#include <stdlib.h>
            int main(int count, char **words) { volatile char *block = malloc(2); block[count] = 1; }",
        );
        let script = "for n in $(seq 500); do : </dev/null; done
            valgrind -q --error-exitcode=9 ./guest; valgrind -q --error-exitcode=9 ./guest beyond 2>&1 | grep -c 'Invalid write'";
        assert_eq!(scene.shell(script), "1");
    });
}

#[test]
#[ignore = "needs strace"]
fn sync_reaches_closed_files() {
    Scene::for_each_caller("seccomp", |scene| {
        // On a file system of its own, since a shared disk could take long.
        let script = r#"mkdir disk; mount -t tmpfs none disk; cd disk
            for command in sync 'sync -f .' 'sync -f /tmp'; do
                strace -f -qq -z -o ../calls -e syncfs "$0" do sh -c "echo text >file; $command"
                grep -c 'syncfs.*= 0$' ../calls || true
            done"#;
        let outcome = run(scene.host("unshare").args(["-Urm", "sh", "-ec", script]).arg(&scene.binary));
        assert_eq!(outcome.output(), "1\n1\n0");
    });
}

#[test]
#[ignore = "needs strace"]
fn the_gofer_is_asked_for_the_extended_attributes_of_many_files_at_once() {
    Scene::for_each_caller("seccomp", |scene| {
        let script = r#"mkdir d; cd d; touch $(seq 200)
            strace -f -qq -o ../calls -e listxattr "$0" do python3 -c 'import os; [*map(os.listxattr, os.listdir())]'
            grep -c 'listxattr(' ../calls"#;
        let alone = run(scene.host("sh").args(["-ec", script]).arg(&scene.binary)).output();
        assert!(alone.parse::<u32>().unwrap() < 50, "{alone}");
    });
}

root_test!(files_on_fuse_behave_as_on_linux, ignore = "needs root and fusepy", |scene| {
    scene.write("remote.py", include_str!("remote.py"));
    let guest = "import errno, os, sys
def read(): return os.read(os.open('mount/file', os.O_RDONLY), 3).decode()
def close(fd):
    try: os.close(fd)
    except OSError as error: return errno.errorcode[error.errno]
before = read(); open('backing/file', 'w').write('new')
fd = os.open('mount/full', os.O_WRONLY); os.write(fd, b'x')
print(before, read(), close(fd), close(1), file=sys.stderr)";
    scene.write("guest.py", guest);
    let script = r#"mkdir backing mount; touch backing/full
        /usr/bin/python3 remote.py "$PWD/backing" mount & trap 'umount -l mount; wait' EXIT
        until mountpoint -q mount; do kill -0 $!; sleep 0.02; done
        for prefix in '' "$0 --platform $1 do"; do
            echo old >backing/file; $prefix python3 guest.py 1<>mount/full
        done"#;
    let mut shell = scene.host("unshare");
    let outcome = run(shell.args(["-m", "sh", "-ec", script]).arg(&scene.binary).arg(scene.platform));
    assert_eq!(outcome.stderr, "old new EDQUOT EDQUOT\n".repeat(2));
});
