//! Everything inside a sandbox comes back.

use super::script;
use crate::harness::*;
use crate::images::layout::{Entry, Layer, TestImage};
use crate::images::programs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

fn copy_checks(scene: &Scene) {
    for name in ["checks.py", "containers.py", "files.py", "memory.py", "streams.py", "tasks.py"] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/guests/saved").join(name);
        scene.write(name, std::fs::read(path).unwrap());
    }
}

fn finish(mut guest: Running) -> String {
    guest.child.stdin.as_mut().unwrap().write_all(b"go\n").unwrap();
    let outcome = guest.finish();
    assert_eq!(outcome.stderr, "");
    outcome.output()
}

/// The checks must pass in the sandbox that was saved, in its clone, and in a clone of that on the other back end.
fn check(scene: &Scene, program: &str) {
    check_with(scene, &[], program)
}

fn check_with(scene: &Scene, flags: &[&str], program: &str) {
    copy_checks(scene);
    let other = if scene.platform == "ptrace" { "seccomp" } else { "ptrace" };
    let start = |name, platform, arguments: &[&str]| {
        let mut command = scene.host(&scene.binary);
        command.args(["--platform", platform, "--root", "../state", "do", "--name", name]);
        Running::start(command.args(["--no-workspace", "--ro", ".:/in"]).args(arguments))
    };
    let mut base = start("base", scene.platform, &[flags, &["python3", &format!("/in/{program}")]].concat());
    assert_eq!(base.line(), "ready");
    scene.run(&["snapshot", "save", "base", "first"]).output();
    let clone = start("clone", scene.platform, &["--from", "first"]);
    eventually(|| scene.has_started("clone", &clone));
    let saved = scene.run(&["snapshot", "save", "clone", "second"]);
    assert_eq!([finish(base), finish(clone)], ["as it was"; 2]);
    saved.output();
    assert_eq!(finish(start("last", other, &["--from", "second"])), "as it was");
}

test!(memory, |scene| check(scene, "memory.py"));
test!(tasks, |scene| check(scene, "tasks.py"));
test!(files, |scene| check(scene, "files.py"));
seccomp_test!(overlays_and_cgroups, |scene| check_with(scene, &["--user", "0"], "containers.py"));
test!(streams, |scene| check(scene, "streams.py"));

#[test]
#[ignore = "needs root"]
fn the_checks_pass_on_linux() {
    Scene::as_root("none", |scene| {
        copy_checks(scene);
        std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").unwrap();
        for program in ["memory.py", "tasks.py", "files.py", "streams.py", "containers.py"] {
            let outcome = scene.host_shell(&format!("echo go | python3 {program} 2>&1 >result; cat result"));
            assert_eq!(outcome.output(), "ready\nas it was");
        }
    });
}

test!(a_busy_workload_survives_restores_at_random_moments, |scene| {
    scene.write("check.h", include_str!("../../guests/check.h"));
    scene.write("busy.c", include_str!("../../guests/busy.c"));
    scene.build("busy", "-static -pthread busy.c", &[&scene.workspace]);
    let script = "mkfifo answers; { exec 3<answers
        while echo; [ $(head -c 1 <&3) = n -o $((rounds += 1)) -lt 15 ]; do sleep 0.1; done
        exec >&-; cat <&3 >result; } | /in/busy >answers; cat result";
    let (outcome, restores) = scene.run_with_restores(&[], script, Duration::from_millis(400));
    assert_eq!(outcome.output(), "ok");
    assert!(restores > 0);
});

test!(time_stands_still_between_a_save_and_a_restore, |scene| {
    let uptimes = script(
        scene,
        "keep base --no-workspace; cloison snapshot save base ready; inside base 'cat /proc/uptime'; sleep 1
        keep clone --from ready; inside clone 'cat /proc/uptime'; inside base 'cat /proc/uptime'",
    );
    let uptimes = uptimes.output();
    let uptimes =
        Vec::from_iter(uptimes.lines().map(|it| it.split(' ').next().unwrap().parse::<f64>().unwrap()));
    assert!(uptimes[1] < uptimes[2] - 0.9, "{uptimes:?}");
});

test!(the_writable_layer_comes_back_over_its_image, |scene| {
    let files =
        Layer::new().file("data/edited", "old\n").file("data/deleted", "").file("data/kept", "kept\n");
    let files = files.with(Entry::file("data/moved/file", "moved\n").owner(12, 34));
    let tools = programs::layer(&["sh", "cat", "rm", "mv", "chown", "find", "sort", "head", "sleep"]);
    let source = TestImage::new([tools, files]).write_layout(scene, "../image");
    let outcome = script(
        scene,
        &format!(
            r#"cloison image tag {source} task; keep base --image task --no-workspace --disk 1m -- sleep 1000
            inside base 'cd /data; echo new >>edited; rm deleted; mv moved renamed; head -c 700000 /dev/zero >large; chown 5:6 kept'
            cloison snapshot save base ready; inside base 'echo later >/data/edited'; cloison delete --force base
            keep one --from ready; keep two --from ready; inside one 'echo one >>/data/edited; rm /data/large'
            inside two 'cd /data; find * -type f -printf "%p %U:%G %s\n" | sort; cat edited renamed/file
                head -c 700000 /dev/zero 2>/dev/null >more || echo full'
            inside one 'head -c 700000 /dev/zero >/data/more; cat /data/edited'
            cloison delete --force one; cloison delete --force two; cloison image prune --all >/dev/null
            cloison do --from ready cat /data/kept; cloison snapshot export ready ../ready"#
        ),
    );
    let listing = "edited 0:0 8\nkept 5:6 5\nlarge 0:0 700000\nrenamed/file 12:34 6";
    assert_eq!(outcome.output(), format!("{listing}\nold\nnew\nmoved\nfull\nold\nnew\none\nkept"));

    let elsewhere = "export XDG_DATA_HOME=$HOME/elsewhere; cloison snapshot import --force ../ready ready";
    script(scene, &format!("{elsewhere}; cloison do --from ready true"))
        .assert_refused(125, "it needs the image task");
    let with_image =
        format!("{elsewhere}; cloison image tag {source} other; cloison do --from ready cat /data/edited");
    assert_eq!(script(scene, &with_image).output(), "old\nnew");
});

seccomp_test!(a_mapping_from_before_a_copy_up_keeps_the_old_bytes, |scene| {
    scene.write(
        "guest.c",
        r#"#include <fcntl.h>
        #include <stdio.h>
        #include <sys/mman.h>
        #include <unistd.h>
        int main(void) {
            char *mapped = mmap(0, 3, PROT_READ, MAP_PRIVATE, open("/file", O_RDONLY), 0);
            write(open("/file", O_WRONLY), "new", 3), write(1, "ready\n", 6), getchar();
            printf("%.3s %c", mapped, getc(fopen("/file", "r")));
        }"#,
    );
    scene.build("guest", "-static -w guest.c", &[&scene.workspace]);
    let layer =
        Layer::new().file("file", "old").program("guest", std::fs::read(scene.path("guest")).unwrap());
    let source = TestImage::new([layer]).write_layout(scene, "../image");
    let mut base = Running::start(
        scene.cloison(&["do", "--name", "base", "--no-workspace", "--image"]).args([&source, "/guest"]),
    );
    assert_eq!(base.line(), "ready");
    scene.run(&["snapshot", "save", "base", "ready"]).output();
    assert_eq!([base.finish(), scene.run(&["do", "--from", "ready"])].map(Outcome::output), ["old n"; 2]);
});

#[test]
#[ignore = "needs root"]
fn shared_memory_is_charged_once() {
    Scene::as_root("seccomp", |scene| {
        let guest = "import mmap, sys; shared = mmap.mmap(-1, 40 << 20); shared[::4096] = b'x' * 10240
print('ready', flush=True); sys.stdin.readline(); print(shared[-4096])";
        let flags = ["do", "--name", "base", "--no-workspace", "--memory", "128m", "python3", "-c", guest];
        let mut base = Running::start(&mut scene.cloison(&flags));
        assert_eq!(base.line(), "ready");
        scene.run(&["snapshot", "save", "base", "ready"]).output();
        assert_eq!(scene.run(&["do", "--from", "ready"]).output(), "120");
    });
}

test!(an_exec_that_waits_for_a_traced_thread_goes_on, |scene| {
    let script = "import ctypes, os, sys, threading, time
(told, tell), (traced, trace) = os.pipe(), os.pipe()
if os.fork() == 0:
    thread = threading.Thread(target=time.sleep, args=[999])
    thread.start(), os.write(tell, b'%d' % thread.native_id), os.read(traced, 1), os.execlp('echo', 'echo', 'went on')
tid = int(os.read(told, 9))
assert ctypes.CDLL(None).ptrace(0x4206, tid, None, 0x40) == 0
os.write(trace, b'x'), os.waitpid(tid, 0x40000000)
print('held', flush=True), sys.stdin.read(), ctypes.CDLL(None).ptrace(7, tid, None, None), os.waitpid(tid, 0x40000000), os.wait()";
    let mut guest = Running::start(&mut scene.cloison(&[
        "do",
        "--name",
        "base",
        "--no-workspace",
        "python3",
        "-c",
        script,
    ]));
    assert_eq!(guest.line(), "held");
    scene.run(&["snapshot", "save", "base", "ready"]).output();
    assert_eq!([guest.finish(), scene.run(&["do", "--from", "ready"])].map(Outcome::output), ["went on"; 2]);
});
