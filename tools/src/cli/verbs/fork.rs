//! `cloison fork`

use super::do_command;
use crate::cli::Global;
use crate::container::Container;
use crate::failure::Failure;
use crate::planner::fork::{Clones, Fork};
use crate::policy::network::Publication;
use crate::policy::values::{self, Name};
use anyhow::{Context, Result, anyhow};
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cloison fork base a b c && cloison exec a -- make test")]
pub struct Arguments {
    /// The named sandbox to copy. It runs on
    name: String,
    /// A name for each copy
    #[arg(required = true)]
    clones: Vec<Name>,
    /// Let the clones write this host path, as the sandbox does. Otherwise it is read-only for them
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Let the host reach a server of a single clone
    #[arg(long, value_name = "[ADDR:]HOSTPORT:PORT")]
    publish: Vec<Publication>,
    /// Give each clone an audit log in this directory [default: beside the sandbox's, if it has one]
    #[arg(long, value_name = "DIR")]
    audit: Option<PathBuf>,
    /// End each clone after this long [default: the sandbox's --timeout, or an hour]
    #[arg(long, value_name = "TIME", value_parser = values::parse_duration)]
    timeout: Option<Duration>,
}

pub fn run(
    global: &Global,
    Arguments { name, clones, rw, publish, audit, timeout }: Arguments,
) -> Result<u8> {
    let (root, clones) =
        (global.state_root(), Clones { names: clones, writable: rw, publish, audit, timeout });
    let fork = Fork::new(&Container::open(&root, &name)?.connect()?, clones, &root);
    let fork = fork.with_context(|| format!("cannot fork {name}"))?;
    for (index, clone) in fork.clones.names.iter().enumerate() {
        let start = |(policy, plan, review)| do_command::start(global, &policy, &[], (plan, review));
        fork.plan(clone, global.sentry_options(), &root).and_then(start).map_err(|error| {
            let earlier = if index > 0 { " (the clones before it are running)" } else { "" };
            anyhow!("cannot start {}{earlier}: {}", clone.0, Failure::from(error))
        })?;
    }
    Ok(0)
}
