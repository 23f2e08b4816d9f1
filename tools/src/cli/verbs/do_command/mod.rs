//! `cloison do`

mod hint;

use crate::cli::Global;
use crate::cli::engine::EngineFlags;
use crate::cli::flags::PolicyFlags;
use crate::container::Launch;
use crate::planner;
use crate::policy::Policy;
use crate::supervisor::Sandbox;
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
  cloison do --publish 8080:3000 -- npm run dev
  cloison do --user 0 --rootfs ./debian -- sh";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Take settings from this TOML file. Flags add to its lists, and replace its other values
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required_unless_present_any = ["detach", "image", "policy"], trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    flags: PolicyFlags,
}

pub fn run(global: &Global, Arguments { policy, command, flags }: Arguments) -> Result<u8> {
    let policy = match policy {
        Some(file) => Policy::read(&file)?.overlaid_with(flags.into()),
        None => flags.into(),
    };
    launch(global, &policy, &command)
}

pub fn launch(global: &Global, policy: &Policy, command: &[OsString]) -> Result<u8> {
    let (plan, review) = planner::plan(policy, Some(command), global.sentry_options(), &global.state_root())?;
    let shown: Vec<_> = plan.exports.list.iter().map(|export| export.source.clone()).collect();
    let outcome = match &policy.name {
        Some(name) => Launch::named(&global.state_root(), &name.0, plan)
            .and_then(|(launch, mode)| EngineFlags::default().launch(global, launch, &name.0, mode)),
        None => Sandbox::create(plan).and_then(Sandbox::run),
    };
    review.filter(|_| !policy.detach).inspect(|review| review.announce());
    outcome.map_err(|error| hint::add(error, command.first().map_or("".as_ref(), |it| it), policy, &shown))
}
