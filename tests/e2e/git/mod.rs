//! Git inside the sandbox, and what the host's git meets afterwards.

/// The gofer and the supervisor do all of this, so one back end is enough.
macro_rules! git_test {
    ($name:ident, $($rest:tt)*) => {
        seccomp_test!($name, $($rest)*);
    };
}

mod history;
mod holding;
mod planting;
mod review;
mod working;

use crate::harness::*;

/// For the host's shell. `inside` takes flags and then a script, and `repo` makes a repository with one commit.
const PRELUDE: &str = r#"
git config --global user.name Me; git config --global user.email me@example.test
git config --global init.defaultBranch main; git config --global protocol.file.allow always
top=$(dirname $PWD)
inside() {
    flags=; while [ $# -gt 1 ]; do flags="$flags $1"; shift; done
    cloison do $flags -- sh -ec "git -C / config --global protocol.file.allow always; $1" 2>&1
}
repo() { git init -q $1; (cd ./$1; echo old >file; git add -A; git commit -qm first); }
"#;

/// The output of a host's script, with the scene's own directory left out of paths.
#[track_caller]
pub fn on_host(scene: &Scene, script: &str) -> String {
    scene.host_shell(&format!("{PRELUDE}{script}")).output().replace(scene.outside.to_str().unwrap(), "")
}
