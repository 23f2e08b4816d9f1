//! The commit that a workspace is at. Git is not run, since it would obey the workspace's settings.

use crate::git::{HostFiles, refs::GitDir};
use gofer::git::programs::ProgramScanner;
use std::path::Path;

/// `None` outside a repository, before the first commit, and where references are in a reftable.
pub fn checked_out(workspace: &Path) -> Option<String> {
    let top = workspace.ancestors().find(|above| above.join(".git").exists())?;
    // The repository's settings give the hash algorithm. They may hold credentials, and the Sentry will be a fork of
    // this process, so a child reads them.
    let read = || {
        let scanner = ProgramScanner::new(&HostFiles, None);
        let own = scanner.git_directory(top)?;
        Some(GitDir::new(&own, &scanner.common_directory(&own)).head()?.to_string())
    };
    crate::jail::process::run_in_child(read).ok()?
}
