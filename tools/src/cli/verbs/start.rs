//! `cloison start`

use super::Target;
use crate::cli::Global;
use crate::container::Container;
use crate::failure::Failure;
use anyhow::Result;

pub fn run(global: &Global, Target { id }: Target) -> Result<u8> {
    let container = Container::open(&global.state_root(), &id)?;
    let abort = || container.destroy().unwrap_or_else(|error| log::warn!("{}", Failure::from(error)));
    container.start(None, abort).map(|()| 0)
}
