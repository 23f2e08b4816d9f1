//! What must hold of a Dockerfile, whatever it holds. The fuzzer and the seeded test both call this.

use super::ignore::Ignored;
use super::plan::step::Action;
use super::{dockerfile, plan};

/// Checks that each step has a line of the file, and that its paths are absolute and never go up. The same text is also read as
/// a .dockerignore. Returns whether the file was accepted.
pub fn dockerfile(file: &[u8]) -> bool {
    if let Ok(ignored) = Ignored::parse(&String::from_utf8_lossy(file)) {
        ignored.select(b"a/b");
    }
    let no_image = |_: &str| anyhow::bail!("there is no store");
    let Ok(plan) =
        dockerfile::parse(file).and_then(|it| plan::plan(&it, &Default::default(), None, &no_image))
    else {
        return false;
    };
    for step in plan.stages.iter().flat_map(|stage| &stage.steps) {
        assert!((1..=file.split(|byte| *byte == b'\n').count()).contains(&step.line));
        let paths = match &step.action {
            Some(Action::Run(run)) => {
                run.mounts.iter().map(|mount| &mount.target).chain([&run.directory]).collect()
            }
            Some(Action::Copy(copy)) => vec![&copy.destination],
            Some(Action::MakeDirectory { path, .. }) => vec![path],
            None => Vec::new(),
        };
        assert!(paths.iter().all(|path| path.starts_with('/') && path.split('/').all(|name| name != "..")));
    }
    true
}
