//! `cloison completions`

use crate::cli::Cli;
use anyhow::{Context, Result};
use clap::CommandFactory;
use std::io::Write;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(cloison completions bash)")]
pub struct Arguments {
    shell: clap_complete::Shell,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut Cli::command(), "cloison", &mut script);
    std::io::stdout().write_all(&script).context("cannot write the script")?;
    Ok(0)
}
