//! `cloison delete`

use crate::cli::Global;
use crate::container::Container;
use crate::supervisor::Status;
use anyhow::{Result, ensure};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cloison delete --force web")]
pub struct Arguments {
    /// Kill the container if it is running, and succeed if there is none
    #[arg(short, long)]
    force: bool,
    /// The container
    id: String,
}

pub fn run(global: &Global, Arguments { force, id }: Arguments) -> Result<u8> {
    if force {
        return Container::find(&global.state_root(), &id)?
            .iter()
            .try_for_each(Container::destroy)
            .map(|()| 0);
    }
    let container = Container::open(&global.state_root(), &id)?;
    let status = container.record()?.status;
    ensure!(
        matches!(status, Status::Created | Status::Stopped),
        "container {id} is {status}: use --force to kill it"
    );
    container.destroy().map(|()| 0)
}
