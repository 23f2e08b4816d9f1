//! Keeps the git directories that guests have removed.

use anyhow::{Context, Result};
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// How long removed git directories are kept. Git keeps unreachable reflog entries as long.
const DAYS: u64 = 30;

pub fn storage_directory() -> Result<PathBuf> {
    Ok(crate::host::state_home()?.join("removed"))
}

fn copy(from: &Path, to: &Path) -> std::io::Result<()> {
    let mut pending = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = pending.pop() {
        let kind = from.symlink_metadata()?.file_type();
        if kind.is_dir() {
            fs::create_dir(&to)?;
            for entry in from.read_dir()? {
                let name = entry?.file_name();
                pending.push((from.join(&name), to.join(name)));
            }
        } else if kind.is_symlink() {
            std::os::unix::fs::symlink(from.read_link()?, to)?;
        } else if kind.is_file() {
            fs::copy(from, &to)?;
            fs::File::open(to)?.sync_all()?;
        }
    }
    Ok(())
}

/// Moves a git directory out of the shared directory, and returns its new path. `name` is that of its worktree.
fn store(directory: &Path, name: &std::ffi::OsStr) -> Result<PathBuf> {
    let store = storage_directory()?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&store)?;
    let is_old =
        |time: SystemTime| time.elapsed().is_ok_and(|age| age > Duration::from_secs(DAYS * 24 * 3600));
    for entry in store
        .read_dir()?
        .flatten()
        .filter(|entry| entry.metadata().and_then(|it| it.modified()).is_ok_and(is_old))
    {
        let _ = fs::remove_dir_all(entry.path());
    }
    let holder = store.join(humantime::format_rfc3339_nanos(SystemTime::now()).to_string().replace(':', ""));
    fs::create_dir(&holder)?;
    let kept = holder.join(name);
    match fs::rename(directory, &kept) {
        Err(error) if error.kind() == std::io::ErrorKind::CrossesDevices => {
            copy(directory, &kept).inspect_err(|_| _ = fs::remove_dir_all(&holder))?;
            let _ = fs::remove_dir_all(directory);
        }
        outcome => outcome.context("cannot move it")?,
    }
    Ok(kept)
}

/// Stores a git directory that the gofer has moved from `from` to `to`, and tells the user where it is.
pub fn store_and_warn(from: &Path, to: &Path) {
    let has_history = to.join("objects").exists();
    let name = from.parent().filter(|_| from.ends_with(".git")).and_then(Path::file_name);
    let name = name.map(|name| Path::new(name).with_added_extension("git").into_os_string());
    let what = format!("the sandbox removed the repository {}", from.display());
    match store(to, name.as_deref().or(from.file_name()).unwrap_or_default()) {
        Ok(storage_directory) if has_history => {
            log::warn!("{what}; for {} days it is kept as {}", DAYS, storage_directory.display())
        }
        Ok(_) => {}
        Err(error) => log::warn!("{what}; it is kept as {}: {error:#}", to.display()),
    }
}
