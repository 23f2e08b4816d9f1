//! Hostile guests, exhaustion, faults and load. Each sandbox runs in a cgroup that the test makes, so these need root.
//!
//! `ENDURANCE=1` makes the runs long, and `SEED` changes their random choices.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod audit_log;
mod cage;
mod exhaustion;
mod faults;
mod footprint;
mod hostile;
mod kept;
mod limits;
mod load;
mod size;

use harness::Scene;
use std::path::Path;

fn is_long() -> bool {
    std::env::var_os("ENDURANCE").is_some()
}

fn seed() -> u64 {
    std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"))
}

/// Builds a program of `guests/` in the workspace. It is static, so that it runs in any root.
fn build_guest(scene: &Scene, name: &str) {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    let arguments = format!("-O1 -static -I ../../guests {name}.c");
    scene.build(name, &arguments, &[&tests.join("robustness/guests"), &tests.join("guests")]);
}

/// Makes the workspace a bundle with an empty root, in which it is itself /data.
fn write_bundle(scene: &Scene, arguments: &[&str], task_limit: Option<u64>) {
    if !scene.path("root").exists() {
        scene.make_directory("root");
    }
    let mut config = serde_json::json!({
        "ociVersion": "1.0.2",
        "root": {"path": "root", "readonly": true},
        "process": {"args": arguments, "cwd": "/data", "user": {"uid": 0, "gid": 0}},
        "mounts": [{"destination": "/data", "type": "bind", "source": "."}],
    });
    if let Some(limit) = task_limit {
        config["linux"] = serde_json::json!({"resources": {"pids": {"limit": limit}}});
    }
    scene.write("config.json", config.to_string());
}
