//! /sys.

use super::synthetic::{Item, Subject, Synthetic};
use crate::prelude::*;
use crate::vfs::FileSystem;

impl Subject for () {}

pub fn new(_kernel: &'static Kernel) -> Arc<dyn FileSystem> {
    Synthetic::mount("sysfs", 0x6265_6572, &Item::Directory(&[]), ())
}
