//! `cloison snapshot`, `do --from`, `fork`, `checkpoint` and `restore`.

mod containers;
mod fork;
mod grants;
mod outside;
mod records;
mod state;
mod store;

use crate::harness::*;
use std::path::PathBuf;

const STORE: &str = "../home/.local/share/cloison/snapshots";

/// Runs a host script, in which `keep NAME FLAGS` starts a sandbox that stays, and `inside NAME SCRIPT` runs a guest's script.
fn script(scene: &Scene, script: &str) -> Outcome {
    scene.host_shell(&format!(
        r#"keep() {{ cloison do --detach --name "$@"; }}
        inside() {{ cloison exec "$1" -- sh -ec "$2" </dev/null; }}
        {script}"#
    ))
}

/// Starts the sandbox `base`, whose /tmp/note says `saved`, and saves it as `ready`.
fn save_ready(scene: &Scene) -> PathBuf {
    let start = "keep base --no-workspace -- sleep 1000; inside base 'echo saved >/tmp/note'";
    script(scene, &format!("{start}; cloison snapshot save base ready")).output();
    scene.path(STORE).join("named/ready")
}

fn read_note(scene: &Scene, snapshot: &str) -> Outcome {
    scene.run(&["do", "--from", snapshot, "cat", "/tmp/note"])
}
