//! What a copy into a sandbox needs to know of the sandbox's side.

use super::{shown, split};
use anyhow::{Context, Result, bail};
use client::protocol::FileKind;
use client::{Bytes, Files};

const MAX_LINKS: usize = 40;

/// The path that a guest's path leads to when a link in its last component is followed, and what is there, if anything.
pub fn follow_links(files: Files, start: &[u8]) -> Result<(Vec<u8>, Option<FileKind>)> {
    let mut path = start.to_vec();
    for _ in 0..MAX_LINKS {
        let info = match files.lstat(Bytes(path.clone())) {
            Err(error) if error.errno == Some(libc::ENOENT) => return Ok((path, None)),
            info => info.with_context(|| shown(start))?,
        };
        let Some(Bytes(target)) = info.link_target else { return Ok((path, Some(info.kind))) };
        path = if target.starts_with(b"/") { target } else { sentry::archive::join(split(&path).0, &target) };
    }
    bail!("{}: too many levels of symbolic links", shown(start))
}

/// Puts the source's name on an error of a copy, unless it is the sandbox's own, which names another file.
pub fn with_source_path(error: anyhow::Error, source: impl FnOnce() -> String) -> anyhow::Error {
    let inner = error
        .downcast_ref::<std::io::Error>()
        .and_then(|error| error.get_ref()?.downcast_ref::<client::Error>());
    match inner {
        Some(own) => own.clone().into(),
        None => error.context(source()),
    }
}
