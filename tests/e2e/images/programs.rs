//! A layer of the host's own programs and their libraries, so that an image can run a shell.

use super::layout::{Entry, Layer};
use std::collections::BTreeSet;
use std::process::Command;

/// Each is put in /bin.
pub fn layer(names: &[&str]) -> Layer {
    let script = r#"for it; do it=$(PATH=/usr/bin:/bin which "$it"); echo "$it"; ldd "$it" | grep -o '[[:space:]]/[^ ]*'; done"#;
    let found = Command::new("sh").args(["-ec", script, "sh"]).args(names).output().unwrap();
    assert!(found.status.success(), "{found:?}");
    let lines = String::from_utf8(found.stdout).unwrap();
    let top = Layer::new().with(Entry::directory("tmp").mode(0o1777));
    BTreeSet::from_iter(lines.lines()).into_iter().fold(top, |layer, line| {
        let path = match line.starts_with('/') {
            true => format!("bin/{}", line.rsplit('/').next().unwrap()),
            false => line.trim()[1..].into(),
        };
        layer.program(&path, std::fs::read(line.trim()).unwrap())
    })
}
