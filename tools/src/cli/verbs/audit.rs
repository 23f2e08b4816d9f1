//! `cloison audit`

use super::output::print;
use crate::audit::summary::Summary;
use crate::text::escape;
use anyhow::{Context, Result};
use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cloison do --audit ../run.jsonl -- ./agent\n  cloison audit ../run.jsonl"
)]
pub struct Arguments {
    /// Leave out no line of a long list, and no part of a long line
    #[arg(long)]
    all: bool,
    /// What `--audit` wrote
    file: PathBuf,
}

/// Exits with 1 if the log was altered or cut short.
pub fn run(Arguments { all, file }: Arguments) -> Result<u8> {
    let read = || Summary::read(BufReader::new(File::open(&file)?));
    let summary = read().with_context(|| format!("cannot read {}", file.display()))?;
    print(summary.lines(all).iter().map(|line| escape(line)).collect::<Vec<_>>().join("\n"))?;
    Ok((!summary.faults.is_empty()).into())
}
