//! `cloison delete`

use crate::cli::Global;
use crate::oci::state::Container;
use anyhow::{Result, bail, ensure};
use rustix::process::{Signal, pidfd_send_signal};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cloison delete --force web")]
pub struct Arguments {
    /// Kill the container if it is running, and succeed if there is none
    #[arg(short, long)]
    force: bool,
    id: String,
}

pub fn run(global: &Global, Arguments { force, id }: Arguments) -> Result<u8> {
    let Some(container) = Container::open(global, &id)? else {
        return if force { Ok(0) } else { bail!("container {id} does not exist") };
    };
    let started = Instant::now();
    while !container.try_claim() {
        ensure!(force, "container {id} is running: use --force to kill it");
        ensure!(started.elapsed() < PATIENCE, "the supervisor of container {id} does not exit");
        if let Some(sentry) = container.sentry()? {
            // It may have exited since.
            let _ = pidfd_send_signal(sentry, Signal::KILL);
        }
        std::thread::sleep(PAUSE);
    }
    container.remove().map(|()| 0)
}
