//! `cloison do`

mod hint;

use crate::cli::Global;
use crate::cli::engine::EngineFlags;
use crate::cli::flags::PolicyFlags;
use crate::container::Launch;
use crate::plan::Plan;
use crate::policy::{Policy, values::Name};
use crate::review::Review;
use crate::supervisor::Sandbox;
use crate::{planner, snapshot};
use anyhow::Result;
use std::ffi::OsString;
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  cloison do -- python3 -m pytest
  cloison do --image python:3.12 -- python -m pytest
  cloison do --ro ~/datasets:/data --env SEED=1 -- ./train.sh
  cloison do --allow-host pypi.org --allow-host files.pythonhosted.org -- .venv/bin/pip install rich
  cloison do --with rust --hide .env --review --name fix -- ./agent
  cloison do --timeout 10m --audit ../run.jsonl -- ./agent
  cloison do --detach --name box && cloison exec box -- make
  cloison do --from ready --detach --name try1
  cloison do --publish 8080:3000 -- npm run dev
  cloison do --user 0 --rootfs ./debian -- sh";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Take settings from this TOML file. Flags add to its lists, and replace its other values
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Start from this snapshot. Without a command, its first process goes on
    #[arg(long, value_name = "SNAPSHOT")]
    from: Option<Name>,
    /// The program and its arguments
    #[arg(required_unless_present_any = ["detach", "from", "image", "policy"], trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    flags: PolicyFlags,
}

pub fn run(global: &Global, Arguments { policy, from, command, flags }: Arguments) -> Result<u8> {
    let policy = match policy {
        Some(file) => Policy::read(&file)?.overlaid_with(flags.into()),
        None => flags.into(),
    };
    let Some(name) = from else { return launch(global, &policy, &command) };
    let snapshot = (snapshot::Store::open()?.get(&name)?, Some(&name));
    let planned = planner::plan_restore(
        &policy,
        Some(&command),
        snapshot,
        global.sentry_options(),
        &global.state_root(),
    )?;
    start(global, &policy, &command, planned)
}

pub fn launch(global: &Global, policy: &Policy, command: &[OsString]) -> Result<u8> {
    let planned = planner::plan(policy, Some(command), global.sentry_options(), &global.state_root())?;
    start(global, policy, command, planned)
}

pub fn start(
    global: &Global,
    policy: &Policy,
    command: &[OsString],
    (plan, review): (Plan, Option<Review>),
) -> Result<u8> {
    let shown: Vec<_> = plan.exports.list.iter().map(|export| export.source.clone()).collect();
    let mut may_have_run = false;
    let has_new_review = plan.restores_review();
    let outcome = match &policy.name {
        Some(name) => Launch::named(&global.state_root(), &name.0, plan).and_then(|(launch, mode)| {
            EngineFlags::default().launch_noting(global, launch, &name.0, mode, &mut may_have_run)
        }),
        None => Sandbox::create(plan).and_then(Sandbox::run),
    };
    match review {
        // It would keep the name from the next attempt.
        Some(review) if has_new_review && outcome.is_err() && !may_have_run => review.abandon(),
        Some(review) if !policy.detach => review.announce(),
        _ => {}
    }
    outcome.map_err(|error| hint::add(error, command.first().map_or("".as_ref(), |it| it), policy, &shown))
}
