//! The caller's resource limits bind the guest, and do not keep cloison from working.

use crate::harness::*;

fn under(scene: &Scene, limit: &str, command: &str) -> Outcome {
    let script = format!(r#"ulimit {limit}; exec {command}"#);
    run(scene.host("bash").args(["-ec", &script]).arg(&scene.binary).arg(scene.platform))
}

const DO: &str = r#""$0" --platform $1 do"#;

test!(the_guest_has_the_callers_limits, |scene| {
    let show = "bash -c 'ulimit -S -f -v -d -s -t -n -u | cat; ulimit -H -f -v -d -s -t -n -u'";
    for limit in [
        "-n 900 -f 2048 -v 2000000 -d 500000 -s 192 -t 600 -u 9000",
        "-n 900; ulimit -S -n 32 -f 1 -v 200000 -d 50000 -s 4096 -t 600",
    ] {
        assert_eq!(under(scene, limit, &format!("{DO} {show}")).output(), under(scene, limit, show).output());
    }
});

test!(a_limit_on_the_size_of_files_holds_as_on_linux, |scene| {
    let write =
        "sh -c 'for file in big /tmp/big; do head -c 3M /dev/zero >$file; echo $? $(wc -c <$file); done'";
    for (limit, size) in [("-f 1024", 1 << 20), ("-f 128", 128 << 10), ("-S -f 4", 4096)] {
        let expected = format!("153 {size}\n153 {size}");
        assert_eq!(under(scene, limit, &format!("{DO} {write}")).output(), expected);
    }
});

test!(a_limit_that_stops_the_start_is_named, |scene| {
    for limit in ["-f 8", "-n 12", "-u 3", "-v 100000", "-d 5000"] {
        let outcome = under(scene, limit, &format!("{DO} true"));
        // Root may be able to raise it for cloison's own processes.
        let is_named =
            matches!(outcome.status, Some(125 | 126)) && outcome.stderr.contains(&format!("ulimit {limit}"));
        assert!(outcome.status == Some(0) || is_named, "{limit}: {outcome:#?}");
    }
});

seccomp_test!(memory_is_locked_only_where_the_host_cannot_swap, |scene| {
    scene
        .write("lock.py", "import ctypes\nprint(ctypes.CDLL(None).mlock(ctypes.create_string_buffer(1), 1))");
    let script = r#"echo Filename >swaps; mount --bind swaps /proc/swaps
        for _ in 1 2; do $0 do python3 lock.py; echo /swapfile >>swaps; done"#;
    let mut shell = scene.host("unshare");
    assert_eq!(run(shell.args(["-Urm", "sh", "-ec", script]).arg(&scene.binary)).output(), "0\n-1");
});
