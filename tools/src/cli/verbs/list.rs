//! `cloison list` and `cloison state`

use super::Target;
use super::output::{Format, print, print_table};
use crate::cli::Global;
use crate::container::Container;
use crate::failure::Failure;
use anyhow::Result;
use serde_json::Value;

#[derive(clap::Args)]
pub struct Arguments {
    /// How to print them
    #[arg(short, long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
}

pub fn state(global: &Global, Target { id }: Target) -> Result<u8> {
    print(format_args!("{:#}", Container::open(&global.state_root(), &id)?.record()?.describe(&id)))
}

pub fn run(global: &Global, Arguments { format, quiet }: Arguments) -> Result<u8> {
    let ids = Container::ids(&global.state_root())?;
    if quiet {
        return ids.iter().try_fold(0, |_, id| print(id));
    }
    let describe = |id: &String| {
        let record = Container::find(&global.state_root(), id)
            .and_then(|found| found.map(|it| it.record()).transpose());
        Some(record.map_err(|error| log::warn!("{}", Failure::from(error))).ok()??.describe(id))
    };
    let states = ids.iter().filter_map(describe);
    if format == Format::Json {
        return print(states.collect::<Value>());
    }
    let cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let row = |state: Value| ["id", "pid", "status", "bundle", "created"].map(|name| cell(&state[name]));
    print_table(["ID", "PID", "STATUS", "BUNDLE", "CREATED"], states.map(row))
}
