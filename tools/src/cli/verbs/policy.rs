//! `cloison policy`

use crate::policy::{Policy, check::Findings};
use crate::text::escape;
use anyhow::Result;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Say what a policy grants, and exit 1 if any of it is dangerous
    Check { file: PathBuf },
}

pub fn run(Arguments { action: Action::Check { file } }: Arguments) -> Result<u8> {
    let Findings { grants, dangers } = Findings::of(&Policy::read(&file)?)?;
    let mut output = std::io::stdout().lock();
    let verdict = if dangers.is_empty() { "Nothing in it is known to be dangerous." } else { "Dangerous:" };
    for (heading, lines) in [("A command under this policy can:", &grants), (verdict, &dangers)] {
        writeln!(output, "{heading}")?;
        lines.iter().try_for_each(|line| writeln!(output, "  {}", escape(line)))?;
    }
    Ok((!dangers.is_empty()).into())
}
