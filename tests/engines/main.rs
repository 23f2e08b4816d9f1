//! Real container engines, each in namespaces of its own. The same scripts run with runc and with cloison, and must
//! print what the `.cases` files say. They need root, the shim, and the packages that `.ci/engines` installs.

mod machine;

use machine::Machine;

/// Each case is a line `=== NAME`, a script for `bash -e`, a line `---`, and what it prints.
fn cases(text: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    text.split("\n=== ").skip(1).map(|case| {
        let (name, rest) = case.split_once('\n').unwrap();
        let (script, expected) = rest.split_once("\n---\n").unwrap();
        (name, script, expected.trim_end())
    })
}

fn check(engine: &str, runtime: &str, text: &str) {
    let machine = Machine::start(engine, runtime);
    let mut failures = Vec::new();
    for (name, script, expected) in cases(text) {
        let printed = machine.shell(script);
        if printed != expected {
            println!("=== {name}\n--- expected\n{expected}\n--- printed\n{printed}\n");
            failures.push(name);
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
    assert_eq!(machine.shell("leftovers"), "");
}

macro_rules! engine_test {
    ($name:ident, $engine:literal, $runtime:literal, $($cases:literal),+) => {
        #[test]
        fn $name() {
            check($engine, $runtime, concat!($(include_str!($cases)),+));
        }
    };
}

engine_test!(docker_with_runc, "docker", "runc", "docker.cases");
engine_test!(docker_with_cloison, "docker", "cloison", "docker.cases", "docker-cloison.cases");
engine_test!(containerd_with_runc, "containerd", "runc", "containerd.cases");
engine_test!(
    containerd_with_our_shim,
    "containerd",
    "shim",
    "containerd.cases",
    "containerd-cloison.cases",
    "shim.cases"
);
engine_test!(
    containerd_with_the_runc_shim,
    "containerd",
    "cloison",
    "containerd.cases",
    "containerd-cloison.cases"
);
engine_test!(podman_with_runc, "podman", "runc", "podman.cases");
engine_test!(podman_with_cloison, "podman", "cloison", "podman.cases");
engine_test!(many_containers_leave_nothing, "containerd", "shim", "many.cases");
