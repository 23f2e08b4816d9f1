//! `cloison verify`
//!
//! Each check plants decoys, runs a probe in a sandbox, and then looks from the host at what happened to the decoys. It
//! does so twice: with a shell script as the probe, and with this binary.

mod checks;
mod costs;
mod decoys;
pub mod probe;
pub mod stage;

use super::output::print;
use crate::cli::Global;
use crate::policy::Policy;
use crate::text::escape;
use anyhow::Result;
use checks::{CHECKS, Verdict};
use stage::{ProbeKind, Stage};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cloison verify --policy agent.toml")]
pub struct Arguments {
    /// Test this policy, and not the defaults
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

/// Exits with 1 on a breach.
pub fn run(global: &Global, Arguments { policy }: Arguments) -> Result<u8> {
    let policy = policy.as_deref().map(Policy::read).transpose()?.unwrap_or_default();
    let (stage, mut is_breached) = (Stage::new(global, &policy)?, false);
    for (claim, check) in CHECKS {
        for (kind, name) in [(ProbeKind::Shell, "shell"), (ProbeKind::Program, "program")] {
            let (word, detail) = match check(&stage, kind)? {
                Verdict::Held => ("ok", String::new()),
                Verdict::Untested(why) => ("skipped", format!(": {why}")),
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
