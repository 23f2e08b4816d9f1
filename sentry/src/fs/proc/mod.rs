//! /proc.

use super::synthetic::{Item, Synthetic};
use crate::prelude::*;
use crate::vfs::FileSystem;

pub fn new(_kernel: &'static Kernel) -> Arc<dyn FileSystem> {
    Synthetic::mount("proc", 0x9fa0, &Item::Directory(&[]), ())
}
