//! The hot paths, one at a time, timed by a guest of the real binary.

use criterion::{Criterion, criterion_group, criterion_main};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

fn paths(criterion: &mut Criterion) {
    let workspace = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/paths.c");
    assert!(Command::new("gcc").args(["-O2", source]).current_dir(&workspace).status().unwrap().success());
    for platform in ["seccomp", "ptrace"] {
        let mut sandbox = Command::new(env!("CARGO_BIN_EXE_cloison"))
            .args(["--platform", platform, "do", "./a.out"])
            .current_dir(&workspace)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut requests = sandbox.stdin.take().unwrap();
        let mut replies = BufReader::new(sandbox.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut group = criterion.benchmark_group(platform);
        for (index, name) in replies.next().unwrap().split(' ').enumerate() {
            group.bench_function(name, |bencher| {
                bencher.iter_custom(|count| {
                    writeln!(requests, "{index} {count}").unwrap();
                    Duration::from_nanos(replies.next().unwrap().parse().unwrap())
                });
            });
        }
        group.finish();
        drop(requests);
        assert!(sandbox.wait().unwrap().success());
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(2));
    targets = paths
}
criterion_main!(benches);
