//! `cloison pause` and `cloison resume`

use super::Target;
use crate::cli::Global;
use crate::container::Container;
use anyhow::Result;

pub fn pause(global: &Global, Target { id }: Target) -> Result<u8> {
    Container::open(&global.state_root(), &id)?.connect()?.pause()?;
    Ok(0)
}

pub fn resume(global: &Global, Target { id }: Target) -> Result<u8> {
    Container::open(&global.state_root(), &id)?.connect()?.resume()?;
    Ok(0)
}
