//! The audit log: JSON Lines, each with a hash of itself and of the one before. Only the supervisor has the file.

mod chain;
mod commit;
mod entries;
mod file;
mod keys;
mod redact;
pub mod summary;

pub use entries::{Ending, Log, Source};

use crate::plan::{AuditPlan, Exports, path_bytes};
use crate::policy::{Policy, check::Findings, rules::resolved};
use crate::text::sha256;
use anyhow::Result;
use serde_json::json;
use std::path::Path;

const VERSION: u64 = 1;
const DEFAULT_LIMIT: u64 = 64 << 20;

/// Plans the log that the policy asks for, and hides it from the guest. `name` is the sandbox's.
pub fn plan(
    policy: &Policy,
    name: Option<&str>,
    workspace: Option<&Path>,
    exports: &mut Exports,
) -> Result<Option<AuditPlan>> {
    let Some(given) = &policy.audit else { return Ok(None) };
    let (given, label) = (std::path::absolute(given)?, "the audit log is kept there");
    let path = match (given.parent(), given.file_name()) {
        (Some(directory), Some(file)) if !given.is_dir() && !path_bytes(&given).ends_with(b"/") => {
            resolved(directory).join(file)
        }
        _ => {
            let (directory, time) = (resolved(&given), crate::text::now().replace(':', ""));
            // Hide the whole directory, with the logs of other runs, unless a share lies in it.
            let _ = exports.hide_path(&directory, label);
            directory.join(format!("{time}-{:.64}.jsonl", name.unwrap_or("cloison")))
        }
    };
    exports.hide_path(&path, label)?;
    exports.report_changes = true;
    let grants = Findings::of(policy)?.grants;
    let start_record = json!({
        "cloison": env!("CARGO_PKG_VERSION"),
        "task_id": policy.task_id,
        "name": name,
        "workspace": workspace.map(Path::to_string_lossy),
        "commit": workspace.and_then(commit::checked_out),
        "policy_file": policy.file.as_deref().map(Path::to_string_lossy),
        "policy_sha256": policy.digest,
        "grants_sha256": sha256(&[grants.join("\n").as_bytes()]),
        "grants": grants,
        "filter": policy.filter.clone().map(|filter| filter.without_headers()),
    });
    let passed_in = policy.env.iter().filter(|it| it.value.is_none()).map(|it| it.name.clone());
    let confidential = policy.secret.iter().map(|it| (&it.name).into()).chain(passed_in).collect();
    Ok(Some(AuditPlan {
        path,
        limit: policy.audit_limit.unwrap_or(DEFAULT_LIMIT),
        start_record,
        confidential,
        workspace: workspace.map(Into::into),
    }))
}
