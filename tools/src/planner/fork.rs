//! Plans the clones of a running sandbox. Each has its policy, but for what two sandboxes must not share.

use crate::container::{Launch, StateRoot};
use crate::plan::{Plan, SentryOptions, target_of};
use crate::policy::network::Publication;
use crate::policy::values::Name;
use crate::policy::{Policy, rules};
use crate::review::{self, Review};
use crate::snapshot::{Snapshot, Store};
use crate::text::shell_quote;
use anyhow::{Context, Result, ensure};
use client::Client;
use sentry::config::MountSource;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// What the caller says of the clones.
pub struct Clones {
    pub names: Vec<Name>,
    /// Those of the parent's writable host paths that the clones may write too.
    pub writable: Vec<PathBuf>,
    pub publish: Vec<Publication>,
    /// A directory for the clones' audit logs.
    pub audit: Option<PathBuf>,
    pub timeout: Option<Duration>,
}

pub struct Fork {
    snapshot: Snapshot,
    parent: Policy,
    pub clones: Clones,
}

fn canonical(path: &Path) -> Result<PathBuf> {
    path.canonicalize().with_context(|| format!("--rw {}", path.display()))
}

impl Fork {
    /// Saves the parent, and says how the clones will differ from it.
    pub fn new(parent: &Client, mut clones: Clones, root: &StateRoot) -> Result<Self> {
        for (index, Name(name)) in clones.names.iter().enumerate() {
            ensure!(clones.names[..index].iter().all(|it| it.0 != *name), "the name {name} is given twice");
            Launch::free_name(root, name)?;
        }
        ensure!(clones.publish.is_empty() || clones.names.len() == 1, "--publish is for a single clone");
        clones.writable = clones.writable.iter().map(|path| canonical(path)).collect::<Result<_>>()?;
        let (snapshot, policy) = Store::open()?.fork(parent)?;
        let fork = Self { snapshot, parent: serde_json::from_value(policy)?, clones };
        fork.check().map(|()| fork.announce()).map(|()| fork)
    }

    /// The host paths that the parent writes directly.
    fn written(&self) -> impl Iterator<Item = &PathBuf> {
        let workspace = self.parent.workspace.iter().filter(|_| !self.parent.review);
        workspace.chain(self.parent.rw.iter().map(|share| &share.source))
    }

    /// The parent's audit log, if the clones' logs go beside it.
    fn parents_log(&self) -> Option<&Path> {
        self.parent.audit.as_deref().filter(|path| !path.is_dir())
    }

    fn check(&self) -> Result<()> {
        for path in &self.clones.writable {
            ensure!(
                self.written().any(|it| it == path),
                "--rw {}: the sandbox does not write it directly",
                path.display()
            );
        }
        self.clones.names.iter().filter(|_| self.parent.review).try_for_each(review::ensure_unused)?;
        if let Some(directory) = &self.clones.audit {
            ensure!(directory.is_dir(), "--audit {} is not a directory", directory.display());
        }
        // The running parent cannot be told to keep away from the new logs. It is kept from a directory of logs already.
        let logs = self.clones.audit.as_deref().or(self.parents_log().and_then(Path::parent));
        let logs = logs.filter(|it| Some(*it) != self.parent.audit.as_deref()).map(rules::resolved);
        let mut shared = self.parent.workspace.iter().chain(self.parent.shares().map(|(it, _)| &it.source));
        ensure!(
            logs.is_none_or(|logs| !shared.any(|path| logs.starts_with(path))),
            "the sandbox could reach the clones' audit logs: name a directory outside its shares with --audit"
        );
        Ok(())
    }

    fn announce(&self) {
        let read_only = self.written().filter(|path| !self.clones.writable.contains(path));
        let mut changes = Vec::from_iter(read_only.map(|path| {
            let quoted = shell_quote(path.as_os_str().as_encoded_bytes());
            format!("{} is read-only (--rw {quoted} lets all write it)", path.display())
        }));
        let ports = self.parent.publish.iter().filter(|_| self.clones.publish.is_empty());
        changes.extend(ports.map(|it| format!("port {} is not published", it.port)));
        if let Some(log) = self.audit_of(&Name("NAME".into())).filter(|_| self.clones.audit.is_none()) {
            changes.push(format!("each has its own audit log at {}", log.display()));
        }
        if !changes.is_empty() {
            log::warn!("in the clones, {}", changes.join("; "));
        }
    }

    fn audit_of(&self, Name(name): &Name) -> Option<PathBuf> {
        let beside = self.parents_log().map(|log| {
            let mut file = log.file_stem().unwrap_or_default().to_owned();
            file.push(format!(".{name}.jsonl"));
            log.with_file_name(file)
        });
        self.clones.audit.clone().or(beside).or(self.parent.audit.clone())
    }

    pub fn plan(
        &self,
        name: &Name,
        options: SentryOptions,
        root: &StateRoot,
    ) -> Result<(Policy, Plan, Option<Review>)> {
        let policy = Policy {
            name: Some(name.clone()),
            detach: true,
            timeout: self.clones.timeout.or(self.parent.timeout),
            publish: self.clones.publish.clone(),
            audit: self.audit_of(name),
            // The snapshot has what became of these.
            env: Vec::new(),
            user: None,
            workdir: None,
            image: None,
            entrypoint: None,
            ..self.parent.clone()
        };
        let (mut plan, review) =
            super::plan_restore(&policy, None, (self.snapshot.reopen()?, None), options, root)?;
        self.make_read_only(&mut plan);
        if let Some(log) = self.parent.audit.as_deref() {
            // As for a sandbox's own log, a directory in which a share lies is left as it is.
            let _ = plan.exports.hide_path(&rules::resolved(log), "the audit log is kept there");
        }
        // The logs of this clone, and of its own clones, must not have the values that were passed in.
        plan.save.policy.iter_mut().for_each(|policy| policy.env = self.parent.env.clone());
        if let Some(audit) = &mut plan.audit {
            let passed_in = self.parent.env.iter().filter(|it| it.value.is_none());
            audit.confidential.extend(passed_in.map(|it| it.name.clone()));
        }
        Ok((policy, plan, review))
    }

    /// Path rules are relative to the workspace, so the policy keeps it as such, and the plan is changed instead.
    fn make_read_only(&self, plan: &mut Plan) {
        let writes_workspace =
            self.parent.workspace.as_ref().is_some_and(|it| self.clones.writable.contains(it));
        let mut changed = Vec::new();
        for mount in &mut plan.kernel.mounts {
            let target = target_of(mount).to_string_lossy().into_owned();
            let MountSource::Host(host) = &mut mount.source else { continue };
            let export = &mut plan.exports.list[host.export.0 as usize];
            let is_named = self.clones.writable.contains(&export.source)
                || writes_workspace && plan.exports.git_directory.as_ref() == Some(&export.source);
            if export.writable && export.layer.is_none() && !is_named {
                (export.writable, export.breaks_hard_links) = (false, false);
                (host.is_writable, mount.read_only) = (false, true);
                changed.push(target);
            }
        }
        if let Some(audit) = &mut plan.audit {
            audit.start_record["restored_from"]["read_only"] = changed.into();
        }
    }
}
