//! The policy that a container's annotation names.
//!
//! Whoever starts a container chooses the annotation, so it is only a name: the files are the operator's.

use super::Options;
use crate::plan::{Limits, Plan, target_of};
use crate::policy::values::Name;
use crate::policy::{Policy, rules};
use abi::file::FileKind;
use anyhow::{Context, Result, anyhow, bail, ensure};
use gofer::rules::{Effect, PathRule, PathRules, Pattern};
use sentry::config::MountSource;
use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

const PREFIX: &str = "dev.cloison.";
const ANNOTATION: &str = "dev.cloison.policy";
/// The keys that a container's policy may have. The others set what the engine decides, or concern a caller that a
/// container does not have.
const KEYS: [&str; 13] = [
    "version",
    "hide",
    "protect",
    "writable-git",
    "allow-host",
    "network",
    "memory",
    "cpus",
    "pids",
    "timeout",
    "audit",
    "audit-limit",
    "task-id",
];

fn directory(options: &Options) -> Result<PathBuf> {
    match &options.policy_directory {
        Some(given) => Ok(std::path::absolute(given)?),
        None if crate::host::is_hosts_root() => Ok("/etc/cloison/policies".into()),
        None => {
            let chosen = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
            let own = chosen.or_else(|| Some(std::env::home_dir()?.join(".config")));
            Ok(own.context("there is no home directory: give --policy-dir")?.join("cloison/policies"))
        }
    }
}

pub fn read(options: &Options, annotations: &BTreeMap<String, String>) -> Result<Option<Policy>> {
    if let Some(unknown) = annotations.keys().find(|key| key.starts_with(PREFIX) && *key != ANNOTATION) {
        bail!("unknown annotation {unknown}; did you mean {ANNOTATION}?");
    }
    let Some(name) = annotations.get(ANNOTATION) else { return Ok(None) };
    let directory = directory(options)?;
    let Name(name) = name.parse().map_err(|_| {
        anyhow!("{ANNOTATION}: {name:?} is not the name of a policy in {}", directory.display())
    })?;
    let file = directory.join(format!("{}.toml", name.strip_suffix(".toml").unwrap_or(&name)));
    let refusal = |key: &str| {
        (!KEYS.contains(&key))
            .then(|| format!("it does not apply to a container, which takes {}", KEYS.join(", ")))
    };
    Policy::read_unless(&file, &refusal).map(Some)
}

/// Applies a policy to a container's plan. The plan has the policy's network rules already.
pub fn apply(policy: &Policy, id: &str, plan: &mut Plan) -> Result<()> {
    plan.limits = Limits { memory: policy.memory, cpus: policy.cpus, pids: policy.pids };
    plan.supervision.timeout = policy.timeout;
    let exports = &mut plan.exports;
    let root = exports.list.first().map(|export| export.source.clone()).unwrap_or_default();
    for (index, mount) in plan.kernel.mounts.iter().enumerate() {
        let MountSource::Host(host) = &mount.source else { continue };
        let (export, target) = (&mut exports.list[host.export.0 as usize], target_of(mount));
        export.source = rules::resolved(&export.source);
        exports.rules.0.extend(rules_for(policy, &root, &export.source, target)?);
        export.guards_git = index > 0 && export.source.is_dir() && !policy.writable_git;
    }
    let findings = crate::git::discover::findings(&exports.guarded(), None)?;
    exports.enable_git_guard(findings.host_config, &findings.linked_hooks);
    if let Some(file) = &policy.file {
        for path in file.ancestors().take(2) {
            exports.rules.0.extend(rules::exactly(Effect::Protect, path, "the policies are kept there"));
        }
    }
    exports.report_changes = true;
    plan.audit = crate::audit::plan(policy, Some(id), None, exports)?;
    Ok(())
}

/// The path rules for one mount. A pattern is matched from the container's root, and also from the mount's.
fn rules_for(policy: &Policy, root: &Path, source: &Path, target: &Path) -> Result<Vec<PathRule>> {
    let (mut on_host, mut in_guest) = (Vec::new(), PathRules::default());
    for (effect, key, globs) in
        [(Effect::Hide, "hide", &policy.hide), (Effect::Protect, "protect", &policy.protect)]
    {
        for glob in globs {
            ensure!(!glob.is_from_home, "{key}: {} does not apply to a container, which has no ~", glob.text);
            ensure!(
                !glob.text.split(['/', '!']).any(|name| name == ".."),
                "{key}: {} leads out of the container",
                glob.text
            );
            let rule = |pattern| PathRule { effect, pattern, label: format!("--{key} {}", glob.text) };
            let spelled = glob.pattern.below("/".as_ref());
            let mut whole = Vec::from_iter(spelled.through_links(|path| resolved_in(root, path)));
            let target_of_link =
                spelled.plain_path().and_then(|path| resolved_in(root, &path).filter(|it| *it != path));
            whole.extend(target_of_link.map(|path| Pattern::exactly(&path)).into_iter().chain([spelled]));
            in_guest.0.extend(whole.iter().cloned().map(rule));
            let mut patterns: Vec<_> = whole.iter().flat_map(|pattern| pattern.past(target)).collect();
            patterns.extend((!patterns.contains(&glob.pattern)).then(|| glob.pattern.clone()));
            on_host.extend(patterns.iter().map(|pattern| rule(pattern.below(source))));
        }
    }
    let position =
        in_guest.locate(target, if source.is_dir() { FileKind::Directory } else { FileKind::Regular });
    if let Some(rule) = position.hidden {
        bail!("cannot mount {}, which is hidden: {}", target.display(), in_guest.0[rule].label);
    }
    let whole = |rule: usize| PathRule { pattern: Pattern::exactly(source), ..in_guest.0[rule].clone() };
    on_host.extend(position.protected.map(whole));
    Ok(on_host)
}

/// Where an absolute path of the container's leads in its root directory.
fn resolved_in(root: &Path, path: &Path) -> Option<std::path::PathBuf> {
    use rustix::fs::{Mode, OFlags, ResolveFlags};
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let top = rustix::fs::open(root, flags, Mode::empty()).ok()?;
    let file = rustix::fs::openat2(&top, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
    let [top, file] =
        [top, file].map(|fd| std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())).ok());
    Some(Path::new("/").join(file?.strip_prefix(top?).ok()?).components().collect())
}
