//! A sandbox of `cloison do` that has a name, and so is a container for as long as it runs.

use super::{Container, Handover, Launch, Mode};
use crate::cli::Global;
use crate::plan::Plan;
use anyhow::{Result, ensure};

pub fn run_named(global: &Global, name: &str, plan: Plan) -> Result<u8> {
    if let Some(earlier) = Container::find(global, name)? {
        // What a killed supervisor left is nobody's, unless it is an engine's.
        let is_free = earlier.record()?.origin.bundle.is_empty() && earlier.try_destroy()?;
        ensure!(is_free, "the name {name} is in use: choose another, or run `cloison delete --force {name}`");
    }
    if plan.watch.stays {
        crate::host::warn_if_out_of_inotify();
    }
    let mode = if plan.watch.stays { Mode::Background } else { Mode::Foreground { keep: false } };
    let launch = Launch {
        plan,
        origin: Default::default(),
        placement: None,
        resources: Default::default(),
        oom_score: None,
        console_size: Default::default(),
    };
    launch.run(global, name, mode, &Handover::default())
}
