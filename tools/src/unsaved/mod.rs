//! Telling the user of files that a guest wrote outside the shared directories, and that end with the sandbox.

mod scratch;

pub use scratch::is_scratch;

use sentry::config::WrittenFile;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_NAMED: usize = 3;
/// The most of a path that is shown, since the Sentry is untrusted.
const MAX_SHOWN: usize = 1024;

/// The Sentry's last list of the files that guests have written to its in-memory file systems.
#[derive(Default)]
pub struct Unsaved {
    files: Vec<WrittenFile>,
    /// The paths that the last warning covered.
    reported: Vec<PathBuf>,
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The deepest path that `--rw` could name to keep the file.
fn path_to_share(file: &WrittenFile) -> &Path {
    let path = as_path(&file.path);
    let is_hidden =
        |directory: &&Path| directory.file_name().is_some_and(|it| it.as_bytes().starts_with(b"."));
    let is_too_broad_to_share = |directory: &&Path| {
        directory.components().count() <= 2
            || std::env::home_dir().is_some_and(|home| home.starts_with(directory))
    };
    let new_directory = file.new_directory.as_deref().map(as_path).filter(|it| !is_hidden(it));
    new_directory.or(path.parent().filter(|it| !is_too_broad_to_share(it))).unwrap_or(path)
}

/// A path as the warning shows it.
fn shown(path: &Path) -> String {
    let text = path.to_string_lossy();
    crate::text::shell_quote(text[..text.floor_char_boundary(MAX_SHOWN)].as_bytes())
}

impl Unsaved {
    pub fn update(&mut self, files: Vec<WrittenFile>) {
        self.files = files;
    }

    /// Logs a warning, unless the last one covered all of the same paths.
    pub fn warn(&mut self) {
        let (mut named, mut others) = (Vec::<&WrittenFile>::new(), Vec::new());
        for file in self
            .files
            .iter()
            .filter(|file| !self.reported.iter().any(|reported| reported == path_to_share(file)))
        {
            let is_example =
                named.len() < MAX_NAMED && named.iter().all(|it| path_to_share(it) != path_to_share(file));
            if is_example { named.push(file) } else { others.push(file) }
        }
        if named.is_empty() {
            return;
        }
        let shares: Vec<_> = named.iter().map(|file| path_to_share(file)).collect();
        let (total, room) = (named.len() + others.len(), MAX_NAMED - named.len());
        let names = named.into_iter().chain(others.into_iter().take(room)).map(|it| shown(as_path(&it.path)));
        let names = names.collect::<Vec<_>>().join(", ") + if total > MAX_NAMED { " and more" } else { "" };
        let flags: Vec<_> = shares.iter().map(|share| format!("--rw {}", shown(share))).collect();
        let them = if total == 1 { "it" } else { "them" };
        let first =
            if shares.iter().all(|share| share.exists()) { "" } else { "make the path on the host and " };
        log::warn!(
            "written outside the workspace, and lost with the sandbox: {names}; to keep {them}, {first}add {}",
            flags.join(" ")
        );
        self.reported = self.files.iter().map(|file| path_to_share(file).into()).collect();
    }
}
