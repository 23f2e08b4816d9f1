//! `cloison kill`

use crate::cli::Global;
use crate::container::Container;
use crate::supervisor::Status;
use anyhow::Result;

/// In the order of their numbers, from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
                       TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const LAST_SIGNAL: i32 = 64;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cloison kill web KILL")]
pub struct Arguments {
    /// Signal every process, not only the first
    #[arg(short, long)]
    all: bool,
    /// The container
    id: String,
    /// A name or a number
    #[arg(default_value = "TERM", value_parser = parse_signal)]
    signal: i32,
}

fn parse_signal(text: &str) -> Result<i32, &'static str> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let named = SIGNALS.split(' ').zip(1..).find(|(known, _)| *known == name).map(|(_, number)| number);
    named.or(text.parse().ok().filter(|number| (0..=LAST_SIGNAL).contains(number))).ok_or("unknown signal")
}

pub fn run(global: &Global, Arguments { all, id, signal }: Arguments) -> Result<u8> {
    let container = Container::open(&global.state_root(), &id)?;
    match container.signal(signal, all) {
        // Engines send `kill --all` to a container that has stopped, in case it left processes.
        Err(_) if all && container.record()?.status == Status::Stopped => Ok(0),
        outcome => outcome.map(|()| 0),
    }
}
