//! `cloison pause` and `cloison resume`

use super::Target;
use crate::cli::Global;
use crate::container::Container;
use crate::supervisor::requests::Request;
use anyhow::Result;

pub fn pause(global: &Global, Target { id }: Target) -> Result<u8> {
    Container::open(&global.state_root(), &id)?.pause().map(|()| 0)
}

pub fn resume(global: &Global, Target { id }: Target) -> Result<u8> {
    Container::open(&global.state_root(), &id)?.ask(&Request::Resume).map(|()| 0)
}
