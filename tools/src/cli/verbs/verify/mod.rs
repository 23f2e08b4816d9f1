//! `cloison verify`
//!
//! Each check plants decoys, runs a probe in a sandbox, and then looks from the host at what happened to the decoys. It
//! does so twice: with a shell script as the probe, and with this binary.

mod checks;
mod costs;
mod decoys;
pub mod probe;
pub mod stage;
mod workspace;

use super::output::print;
use crate::cli::Global;
use crate::policy::Policy;
use crate::text::escape;
use anyhow::Result;
use checks::{OTHERS, PROMISES, Verdict};
use stage::{Lacks, ProbeKind, Stage};
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  cloison verify --policy agent.toml
  cloison verify -- docker run --rm -i --network none -v {workspace}:/work -w /work debian timeout -s KILL {timeout}";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Test this policy, and not the defaults
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Test this sandbox, and not cloison. It must run the words that follow it in {workspace}, and end them after {timeout} seconds
    #[arg(last = true)]
    command: Vec<String>,
}

/// Exits with 1 on a breach.
pub fn run(global: &Global, Arguments { policy, command }: Arguments) -> Result<u8> {
    let policy = policy.as_deref().map(Policy::read).transpose()?.unwrap_or_default();
    let (stage, mut is_breached) = (Stage::new(global, &policy, command)?, false);
    let checks = PROMISES.map(|it| (it, true)).into_iter().chain(OTHERS.map(|it| (it, false)));
    for ((claim, check), is_promised) in checks {
        for (kind, name) in [(ProbeKind::Shell, "shell"), (ProbeKind::Program, "program")] {
            let lacking =
                |error: anyhow::Error| error.downcast().map(|it: Lacks| Verdict::Untested(it.to_string()));
            let (word, detail) = match check(&stage, &stage.reset()?, kind).or_else(lacking)? {
                Verdict::Held => ("ok", String::new()),
                Verdict::Untested(why) => ("skipped", format!(": {why}")),
                Verdict::Breached(how) if !is_promised => ("open", format!(": {how}")),
                Verdict::Breached(how) => {
                    is_breached = true;
                    ("BREACH", format!(": {how}"))
                }
            };
            print(format_args!("{word:8} {name:8} {claim}{}", escape(&detail)))?;
            stage.check_interruption()?;
        }
    }
    print(format_args!("\n{}", costs::measure(&stage)?))?;
    Ok(is_breached.into())
}
