//! Makes a container start from a checkpoint. Its bundle alone says what it may reach.

use crate::container::Launch;
use crate::container::hooks::Stage;
use crate::plan::RestorePlan;
use crate::snapshot::Directory;
use crate::snapshot::manifest::Root;
use anyhow::{Context, Result, ensure};
use std::path::Path;

pub fn use_checkpoint(launch: &mut Launch, path: &Path) -> Result<()> {
    let open = || {
        let mut snapshot = Directory::open(path)?.read()?;
        ensure!(snapshot.manifest.settings.root == Root::Bundle, "it is not of an OCI container");
        ensure!(snapshot.manifest.has_first_process, "it has no first process");
        snapshot.make_executable().map(|()| snapshot)
    };
    let snapshot = open().with_context(|| format!("cannot restore the checkpoint {}", path.display()))?;
    if let Some(audit) = &mut launch.plan.audit {
        audit.start_record["restored_from"] = snapshot.manifest.describe(Some(&path.to_string_lossy()));
    }
    // These prepare for the execution of the first process, which has been executed already.
    launch.origin.hooks.clear(Stage::StartContainer);
    launch.plan.restore =
        Some(RestorePlan { snapshot, resumes_first_process: true, has_null_streams: false });
    Ok(())
}
