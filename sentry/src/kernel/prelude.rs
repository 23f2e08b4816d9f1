//! The imports that nearly every module from `kernel` up needs.

pub use super::{Kernel, Task};
pub use crate::prelude::*;
pub use crate::{arch::ArchContext, ipc::IpcCaller, mm::MmCaller, net::NetCaller, vfs::VfsCaller};
