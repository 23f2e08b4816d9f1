//! `cloison ps`

use super::output::{Format, print, print_table};
use crate::cli::Global;
use crate::container::Container;
use crate::supervisor::Status;
use anyhow::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// As JSON, it is an array of the host's ids alone
    #[arg(short, long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// The container
    id: String,
}

pub fn run(global: &Global, Arguments { format, id }: Arguments) -> Result<u8> {
    let container = Container::open(&global.state_root(), &id)?;
    let processes = match container.connect().and_then(|client| Ok(client.processes()?)) {
        Err(_) if container.record()?.status == Status::Stopped => Vec::new(),
        processes => processes?,
    };
    if format == Format::Json {
        return print(processes.iter().map(|process| process.host_pid).collect::<serde_json::Value>());
    }
    let rows = processes.into_iter().map(|it| {
        [it.uid.to_string(), it.pid.to_string(), it.parent.to_string(), it.host_pid.to_string(), it.command]
    });
    print_table(["UID", "PID", "PPID", "HOSTPID", "COMMAND"], rows)
}
