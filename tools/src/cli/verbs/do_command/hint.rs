//! Suggests the flag that would share a command which the host has and the sandbox lacks.

use crate::failure::{Failure, NOT_FOUND};
use crate::policy::{Policy, toolchain::Toolchain};
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

fn find_on_host(command: &Path) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&search_path)
        .map(|directory| directory.join(command))
        .filter(|it| it.is_absolute())
        .find(is_program)
}

/// `shown` are the host's paths that the sandbox has.
fn advice(command: &OsStr, policy: &Policy, shown: &[PathBuf]) -> Option<String> {
    // The host's programs need the host's libraries.
    let program = find_on_host(command.as_ref()).filter(|_| policy.image.is_none())?;
    let mut missing = vec![program.clone(), program.canonicalize().ok()?];
    missing.retain(|path| !shown.iter().any(|top| path.starts_with(top)) && !crate::host::is_reserved(path));
    let has_it = |toolchain: &&Toolchain| {
        let tops = toolchain.find().paths;
        !policy.with.contains(toolchain)
            && missing.iter().all(|path| tops.iter().any(|top| path.starts_with(top)))
    };
    missing.first()?;
    let flags = match Toolchain::ALL.iter().find(has_it) {
        Some(toolchain) => vec![format!("--with {}", toolchain.name())],
        None => {
            missing.dedup();
            missing.iter().map(|path| format!("--ro {}", path.display())).collect()
        }
    };
    Some(format!("; the host has {}: to show it, add {}", program.display(), flags.join(" ")))
}

/// Adds the hint to the error of a command that was not found.
pub fn add(mut error: anyhow::Error, command: &OsStr, policy: &Policy, shown: &[PathBuf]) -> anyhow::Error {
    if let Some(failure) = error.downcast_mut::<Failure>().filter(|failure| failure.status == NOT_FOUND) {
        failure.message.extend(advice(command, policy, shown));
    }
    error
}
