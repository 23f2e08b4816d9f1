//! From a policy's patterns to the rules that the gofer enforces.

use super::Policy;
use super::aliases::{self, Aliases};
use super::patterns::SharedPaths;
use anyhow::{Context, Result};
use gofer::rules::{Effect, PathRule, PathRules, Pattern};
use std::path::{Path, PathBuf};

/// Canonicalises the part of the path that exists, and keeps the rest.
pub fn resolved(path: &Path) -> PathBuf {
    let known = path
        .ancestors()
        .find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)));
    known.map_or_else(|| path.into(), |known| known.components().collect())
}

/// Rules for an absolute path, and for its canonical form.
pub fn exactly(effect: Effect, path: &Path, label: &str) -> [PathRule; 2] {
    [path, &resolved(path)].map(|path| PathRule {
        effect,
        pattern: Pattern::exactly(path),
        label: label.into(),
    })
}

impl Policy {
    fn shared_paths<'a>(&self, workspace: Option<&'a Path>, shares: &'a [&'a Path]) -> SharedPaths<'a> {
        let moved =
            self.shares().filter_map(|(share, _)| Some((resolved(&share.source), share.target.clone()?)));
        let layered =
            self.with.iter().flat_map(|toolchain| toolchain.find().paths).chain(self.rootfs.clone());
        SharedPaths {
            workspace,
            shares,
            moved: moved.collect(),
            layered: layered.map(|path| resolved(&path)).collect(),
            root: self.rootfs.as_deref().map(resolved),
            has_image: self.image.is_some(),
        }
    }

    /// Fails if a pattern cannot take effect. `shares` are as for `path_rules`.
    pub fn check_patterns(&self, workspace: Option<&Path>, shares: &[&Path]) -> Result<()> {
        if !self.hide.is_empty() || !self.protect.is_empty() {
            let shared_paths = self.shared_paths(workspace, shares);
            shared_paths.check("hide", &self.hide)?;
            shared_paths.check("protect", &self.protect)?;
        }
        workspace.map_or(Ok(()), |workspace| SharedPaths::of_workspace(workspace).check("scope", &self.scope))
    }

    /// The rules for `hide` and `protect`, and one that protects the policy's file. `shares` are the canonical sources
    /// of the shares.
    pub fn path_rules(&self, workspace: Option<&Path>, shares: &[&Path]) -> Result<PathRules> {
        let own =
            self.file.iter().flat_map(|file| exactly(Effect::Protect, file, "it is the sandbox's policy"));
        if self.hide.is_empty() && self.protect.is_empty() {
            return Ok(PathRules(own.collect()));
        }
        let shared_paths = self.shared_paths(workspace, shares);
        let aliases = Aliases::of(&shared_paths.shown().collect::<Vec<_>>())
            .context("cannot read the host's mounts")?;
        let ignores_case = shared_paths.shown().any(aliases::ignores_case);
        let (mut rules, mut targets) = (Vec::new(), Vec::new());
        for (effect, flag, globs) in
            [(Effect::Hide, "hide", &self.hide), (Effect::Protect, "protect", &self.protect)]
        {
            for glob in globs {
                let label = format!("--{flag} {}", glob.text);
                let rule = |pattern: Pattern| PathRule {
                    effect,
                    pattern: pattern.ignoring_case(ignores_case),
                    label: label.clone(),
                };
                for pattern in shared_paths.place(glob).with_context(|| label.clone())? {
                    // A pattern that names a symbolic link also applies to the link's target.
                    let target =
                        pattern.plain_path().and_then(|path| Some(resolved(&path)).filter(|it| *it != path));
                    targets
                        .extend(target.iter().flat_map(|it| aliases.expand(Pattern::exactly(it))).map(rule));
                    rules.extend(aliases.expand(pattern).into_iter().map(rule));
                }
            }
        }
        Ok(PathRules(rules.into_iter().chain(targets).chain(own).collect()))
    }
}
