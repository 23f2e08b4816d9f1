//! Exports that receive the mounts which the host makes later, as `rslave` asks.

use super::files::tmpfs;
use rustix::fs::{CWD, Mode};
use rustix::mount::{MoveMountFlags, move_mount};
use std::os::fd::BorrowedFd;

/// Nothing propagates to a detached mount. So each is attached in a tmpfs over `/`, and this process's root directory
/// stays the one beneath.
pub fn attach(exports: &[BorrowedFd<'_>]) -> std::io::Result<()> {
    if exports.is_empty() {
        return Ok(());
    }
    let holder = tmpfs(&[("mode", "700")])?;
    move_mount(&holder, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    for (index, export) in exports.iter().enumerate() {
        rustix::fs::mkdirat(&holder, index.to_string(), Mode::RWXU)?;
        move_mount(export, "", &holder, index.to_string(), MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    Ok(())
}
