//! Images in files: an OCI layout, and the archives that `docker save` and others write.

pub mod archive;
pub mod layout;

use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opening a FIFO must not hang.
fn open_regular(path: &Path) -> Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    ensure!(file.metadata()?.is_file(), "{} is not a regular file", path.display());
    Ok(file)
}

/// Splits `PATH[:NAME]` at its first colon, as skopeo does, unless all of it is a path.
pub fn split_name(text: &str) -> (&Path, Option<&str>) {
    match text.split_once(':') {
        Some((path, name)) if !Path::new(text).exists() => (Path::new(path), Some(name)),
        _ => (Path::new(text), None),
    }
}
