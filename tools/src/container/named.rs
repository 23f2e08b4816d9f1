//! A sandbox that is made from a policy and has a name. It is a container for as long as it runs.

use super::{Container, Launch, Mode, StateRoot};
use crate::plan::Plan;
use anyhow::{Result, ensure};

impl Launch {
    /// Fails if a running sandbox or an engine's container has the name.
    pub fn free_name(root: &StateRoot, name: &str) -> Result<()> {
        if let Some(earlier) = Container::find(root, name)? {
            // The state that a killed supervisor left can be removed, unless an engine will delete it.
            let is_free = !earlier.record()?.origin.is_bundle() && earlier.try_destroy()?;
            ensure!(
                is_free,
                "the name {name} is in use: choose another, or run `cloison delete --force {name}`"
            );
        }
        Ok(())
    }

    /// Fails as `free_name` does.
    pub fn named(root: &StateRoot, name: &str, plan: Plan) -> Result<(Self, Mode)> {
        Self::free_name(root, name)?;
        if plan.supervision.outlives_first_process && !plan.exports.list.is_empty() {
            crate::host::warn_if_out_of_inotify();
        }
        let mode = if plan.supervision.outlives_first_process {
            Mode::Background
        } else {
            Mode::Foreground { keep: false }
        };
        let launch = Launch {
            plan,
            origin: Default::default(),
            placement: None,
            resources: Default::default(),
            oom_score: None,
            console_size: Default::default(),
            creator: None,
        };
        Ok((launch, mode))
    }
}
