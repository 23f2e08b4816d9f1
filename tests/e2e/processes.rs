//! Guests that trace, debug, filter and wait for one another.

use crate::harness::*;

const THREADED: &str = "#include <pthread.h>
#include <stdio.h>
double scale(int number, double factor) {
    double result = number * factor;
    return result;
}
void *work(void *unused) { printf(\"got %g\\n\", scale(6, 1.5)); return 0; }
int main(void) { pthread_t thread; pthread_create(&thread, 0, work, 0); pthread_join(thread, 0); }";

fn compile(scene: &Scene, source: &str, options: &str) {
    scene.write("check.h", include_str!("../guests/check.h"));
    scene.write("guest.c", source);
    scene.host_shell(&format!("gcc -g -pthread {options} -o guest guest.c")).output();
}

/// For a program that checks its own expectations.
fn passes(scene: &Scene, source: &str) {
    compile(scene, source, "");
    assert_eq!(scene.shell("./guest"), "ok");
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    parts
        .iter()
        .fold(text, |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in {text}")).1);
}

test!(seccomp_filters, |scene| passes(scene, include_str!("../guests/filters.c")));

test!(ptrace_requests, |scene| passes(scene, include_str!("../guests/tracing.c")));

test!(inheriting_locks_and_barriers, |scene| passes(scene, include_str!("../guests/locks.c")));

test!(strace_follows_children_and_threads, |scene| {
    compile(scene, THREADED, "");
    for options in ["", "--seccomp-bpf"] {
        let strace = format!("strace -f {options} -e trace=execve,write -o log");
        assert_eq!(scene.shell(&format!("{strace} sh -c './guest; kill -USR1 $$' || echo $?")), "got 9\n138");
        let parts = ["execve(\"./guest\"", "write(1, \"got 9\\n\", 6", "exited with 0", "killed by SIGUSR1"];
        assert_in_order(&scene.read("log"), &parts);
    }
});

test!(gdb_stops_at_a_breakpoint, |scene| {
    compile(scene, THREADED, "");
    scene.write(
        "commands",
        "break scale\nrun\nbacktrace\nnext\nprint result\ndelete\nprint scale(2, 0.25)\ninfo threads\n\
         set variable result = 7\nfinish\ncontinue\n",
    );
    assert_in_order(
        &scene.shell("gdb -batch -x commands ./guest"),
        &[
            "scale (number=6, factor=1.5)",
            " in work ",
            "$1 = 9",
            "$2 = 0.5",
            "* 2 ",
            "got 7",
            "exited normally",
        ],
    );
});

test!(gdb_attaches_and_leaves_a_call_to_restart, |scene| {
    let script = "mkfifo /tmp/in /tmp/up; sh -c 'echo >/tmp/up; read line; echo read $line' <>/tmp/in &
        read _ </tmp/up; gdb -batch -p $! -ex 'print (int) getpid() == '$! | grep '^\\$'; echo on >/tmp/in; wait";
    assert_eq!(scene.shell(script), "$1 = 1\nread on");
});

test!(address_sanitizer_finds_an_overflow_and_a_leak, |scene| {
    let source = "#include <stdlib.h>
        int main(int count, char **) { for (int i = 0; i < 9; i++) ((volatile char *)malloc(2))[count] = 0; }";
    compile(scene, source, "-fsanitize=address");
    assert_in_order(&scene.shell("! ./guest 2>&1"), &["detected memory leaks", "in main"]);
    assert_in_order(&scene.shell("! ./guest overflow 2>&1"), &["heap-buffer-overflow", "in main"]);
});
