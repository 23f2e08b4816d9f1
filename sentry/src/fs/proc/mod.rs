//! /proc.

use crate::prelude::*;
use crate::vfs::FileSystem;

pub fn new(_kernel: &'static Kernel) -> Arc<dyn FileSystem> {
    todo!()
}
