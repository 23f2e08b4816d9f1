//! `cloison mcp`

use crate::cli::Global;
use crate::cli::flags::PolicyFlags;
use crate::policy::Policy;
use anyhow::{Result, ensure};
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  cloison mcp --workspace ~/project --review --name agent
  cloison mcp --image python:3.12 --no-workspace --allow-host pypi.org --allow-host files.pythonhosted.org";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Take settings from this TOML file. Flags add to its lists, and replace its other values
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    flags: PolicyFlags,
}

pub fn run(global: &Global, Arguments { policy, flags }: Arguments) -> Result<u8> {
    ensure!(!global.strace, "--strace cannot follow these commands: run one with `cloison do`");
    let policy = match policy {
        Some(file) => Policy::read(&file)?.overlaid_with(flags.into()),
        None => flags.into(),
    };
    crate::mcp::run(super::build::launcher(global)?, policy).map(|()| 0)
}
