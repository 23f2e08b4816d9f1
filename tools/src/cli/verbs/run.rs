//! `cloison run`

use super::{Target, create, start};
use crate::cli::Global;
use crate::container::Mode;
use anyhow::Result;

#[derive(clap::Args)]
#[group(id = "run")]
#[command(after_help = "Example:\n  cloison run --bundle ./bundle web")]
pub struct Arguments {
    /// Return once the container runs. It stays until it is deleted
    #[arg(short, long)]
    detach: bool,
    /// Do not delete the container when it ends
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    creation: create::Arguments,
}

pub fn run(global: &Global, Arguments { detach, keep, creation }: Arguments) -> Result<u8> {
    if !detach {
        return creation.launch(global, Mode::Foreground { keep });
    }
    creation.launch(global, Mode::Detached)?;
    start::run(global, Target { id: creation.id })
}
