//! A policy in plain words, and what in it is dangerous.

use super::Policy;
use super::rules::resolved;
use super::secrets::looks_secret;
use super::user::{Id, UserSpec};
use crate::failure::Failure;
use abi::file::FileKind;
use anyhow::Result;
use gofer::net::Reach;
use gofer::rules::PathRules;
use std::path::{Path, PathBuf};

/// Where credentials are kept, relative to the home directory.
const CREDENTIALS: &str = ".ssh .gnupg .aws .azure .config/gcloud .config/gh .oci .kube .docker .netrc \
    .git-credentials .npmrc .pypirc .cargo/credentials.toml .terraform.d .vault-token .password-store \
    .local/share/keyrings";
/// The sockets of container engines, relative to /run or to the user's runtime directory.
const ENGINE_SOCKETS: [&str; 6] = ["docker.sock", "docker", "containerd", "podman", "crio", "buildkit"];
/// Files that the host runs or obeys. Relative paths are in the home directory.
const STARTUP_FILES: &str = ".bashrc .bash_profile .profile .zshrc .gitconfig .config/git .config/systemd \
    .local/bin .cargo/bin /etc /usr/bin /usr/local/bin";

/// What `cloison policy check` prints, a line for each entry.
#[derive(Default)]
pub struct Findings {
    pub grants: Vec<String>,
    pub dangers: Vec<String>,
}

impl Findings {
    pub fn of(policy: &Policy) -> Result<Self> {
        let mut findings = Self::default();
        findings.files(policy)?;
        findings.variables(policy);
        findings.network(policy);
        findings.limits(policy);
        Ok(findings)
    }

    fn files(&mut self, policy: &Policy) -> Result<()> {
        let workspace = policy.workspace.as_deref().map(resolved);
        let shares: Vec<_> = policy.shares().map(|(share, _)| resolved(&share.source)).collect();
        let here = (!policy.no_workspace).then(|| workspace.clone().map_or_else(std::env::current_dir, Ok));
        let here = here.transpose()?;
        let sources: Vec<_> = shares.iter().map(PathBuf::as_path).collect();
        match policy.check_patterns(here.as_deref(), &sources) {
            // The policy names no workspace, so its patterns may be meant for another directory.
            Err(error) if workspace.is_none() && here.is_some() => {
                log::warn!("in this directory, {}", Failure::from(error))
            }
            checked => checked?,
        }
        let rules = policy.path_rules(here.as_deref(), &sources)?;
        let shown = workspace
            .as_ref()
            .map_or("the directory that it is run in".into(), |it| it.display().to_string());
        let condition = if policy.review { ", subject to review" } else { "" };
        self.grants.extend(here.map(|_| format!("read and change {shown}{condition}")));
        workspace.inspect(|workspace| self.check_share(workspace, !policy.review, &rules));
        for ((share, writable), source) in policy.shares().zip(&shares) {
            let verb = if writable { "read and change" } else { "read" };
            let target =
                share.target.as_ref().map(|target| format!(", as {}", target.display())).unwrap_or_default();
            let note = if source.exists() { "" } else { " (it does not exist)" };
            self.grants.push(format!("{verb} {}{target}{note}", source.display()));
            self.check_share(source, writable, &rules);
        }
        match (&policy.image, policy.rootfs.as_deref().map(resolved)) {
            (Some(image), _) => {
                let most = policy.disk.unwrap_or(super::DEFAULT_DISK) >> 20;
                self.grants.push(format!("use the image {image}, and write up to {most} MiB over it"));
            }
            (None, Some(root)) => {
                self.grants.push(format!("read {}, as its root directory", root.display()));
                self.check_share(&root, false, &rules);
            }
            (None, None) => {
                self.grants.push("read what every user may read of the system's directories".into())
            }
        }
        let toolchains = policy.with.iter().map(|toolchain| toolchain.name());
        self.grants
            .extend(toolchains.map(|name| format!("use your {name} toolchain, and change nothing of it")));
        for (verb, globs) in [("see", &policy.hide), ("change", &policy.protect)] {
            self.grants.extend(globs.iter().map(|glob| match glob.text.strip_prefix('!') {
                Some(exception) => format!("{verb} {exception} all the same"),
                None => format!("not {verb} {}", glob.text),
            }));
        }
        if policy.writable_git {
            self.dangers.push("writable-git lets it plant hooks and config that your git will run".into());
        } else {
            self.grants.push("not change your git's hooks, nor config that could run a program".into());
        }
        Ok(())
    }

    fn check_share(&mut self, source: &Path, writable: bool, rules: &PathRules) {
        let (home, shown) = (super::home(), source.display());
        if home.as_ref().is_some_and(|home| home.starts_with(source)) {
            return self.dangers.push(format!("{shown} gives it your home directory"));
        }
        let in_home = |name: &str| Some(resolved(&home.as_ref()?.join(name)));
        let position = |path: &Path| rules.locate(path, FileKind::Directory);
        let is_shown = |path: &PathBuf| {
            (path.starts_with(source) || source.starts_with(path)) && position(path).hidden.is_none()
        };
        let is_changeable =
            |path: &PathBuf| writable && is_shown(path) && position(path).read_only_rule().is_none();
        let runtime = [Some("/run".into()), std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from)];
        let mut sockets =
            runtime.iter().flatten().flat_map(|top| ENGINE_SOCKETS.map(|name| resolved(&top.join(name))));
        let is_named_so = ENGINE_SOCKETS.iter().any(|name| source.ends_with(format!("{name}.sock")));
        if let Some(path) = CREDENTIALS.split(' ').filter_map(in_home).find(is_shown) {
            self.dangers.push(format!("{shown} gives it the credentials in {}", path.display()));
        } else if is_named_so || sockets.any(|socket| is_shown(&socket)) {
            self.dangers.push(format!("{shown} is or holds a container engine's socket"));
        } else if let Some(path) = STARTUP_FILES.split(' ').filter_map(in_home).find(is_changeable) {
            self.dangers
                .push(format!("{shown} lets it change {}, which the host runs or obeys", path.display()));
        }
    }

    /// No value is printed, since it may be a secret.
    fn variables(&mut self, policy: &Policy) {
        self.grants.extend(policy.user.as_ref().map(|UserSpec { user, group }| {
            let is_own_group = matches!(user, Id::Number(_)) && policy.image.is_none();
            let group = group.as_ref().or(is_own_group.then_some(user));
            let group = group.map(|group| format!(" and group {group}")).unwrap_or_default();
            format!("run as user {user}{group} of the sandbox")
        }));
        for variable in &policy.env {
            let name = variable.name.display();
            self.grants.push(format!(
                "read {} variable {name}",
                if variable.value.is_some() { "the" } else { "your" }
            ));
            if looks_secret(
                &name.to_string(),
                &variable.value.as_deref().unwrap_or_default().to_string_lossy(),
            ) {
                self.dangers.push(format!(
                    "{name} looks like a secret in a plain variable; use secret = [\"{name}@HOST\"]"
                ));
            }
        }
    }

    fn network(&mut self, policy: &Policy) {
        if policy.egress().is_some_and(|network| network.reach != Reach::Nothing) {
            self.grants.push("reach every public address".into());
            self.dangers.push("an open network lets it send whatever it can read to anyone".into());
        } else if policy.allow_host.is_empty() && policy.secret.is_empty() {
            self.grants.push("reach no network".into());
        }
        for rule in policy.allow_host.iter().chain(policy.secret.iter().map(|secret| &secret.rule)) {
            self.grants.push(format!("reach {rule}"));
            self.dangers.extend(rule.danger().map(|danger| format!("{rule} {danger}")));
        }
        for secret in &policy.secret {
            self.grants
                .push(format!("use your {} in requests to {}, without seeing it", secret.name, secret.rule));
        }
        for publication in &policy.publish {
            self.grants
                .push(format!("be reached at {} on its port {}", publication.address, publication.port));
        }
    }

    fn limits(&mut self, policy: &Policy) {
        let tasks = format!("up to {}", crate::host::default_tasks());
        let limits = [
            (
                policy.memory.map(|bytes| format!("{} MiB", bytes >> 20)),
                "memory",
                "up to three quarters of the host's, if it can have a cgroup",
            ),
            (policy.cpus.map(|cores| format!("{cores} cores")), "processor time", "without limit"),
            (policy.pids.map(|count| count.to_string()), "processes and threads", &*tasks),
        ];
        self.grants.extend(limits.map(|(limit, what, default)| match limit {
            Some(limit) => format!("use {what} up to {limit}"),
            None => format!("use {what} {default}"),
        }));
        match policy.lifetime() {
            Some(time) => self.grants.push(format!("run for {}", humantime::format_duration(time))),
            None => {
                self.dangers.push("there is no deadline, so it can run for ever; add timeout = \"1h\"".into())
            }
        }
    }
}
