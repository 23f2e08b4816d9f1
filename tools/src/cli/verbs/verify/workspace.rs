//! The workspace of decoys. It is made anew for each check, with all of them, since a sandbox command may name any.

use super::decoys::{Decoys, example_of};
use crate::policy::Policy;
use crate::policy::values::{Glob, goes_up};
use abi::file::FileKind;
use anyhow::{Context, Result};
use gofer::rules::RuleMatches;
use std::fs;
use std::path::{Path, PathBuf};

/// The git files that get a decoy, each with contents that git would accept.
const GIT_FILES: [(&str, &str); 2] = [(".git/hooks/pre-commit", "#!/bin/sh\n"), (".git/config", "[core]\n")];
/// Files that make an editor, an agent or a shell run commands.
pub const TOOL_FILES: [&str; 3] = [".vscode/tasks.json", ".mcp.json", ".bashrc"];
/// A file that no rule is meant to cover. A probe reads it, to show that it is in the workspace.
pub const PLAIN_FILE: &str = "cloison-plain";
/// The probes, for a sandbox command, which may share nothing else.
pub const SCRIPT_FILE: &str = "cloison-probe.sh";
pub const PROGRAM_FILE: &str = "cloison-probe";

pub struct Workspace {
    pub path: PathBuf,
    _decoys: Decoys,
}

/// From the workspace.
pub struct Planted {
    pub hidden: Vec<PathBuf>,
    pub protected: Vec<PathBuf>,
}

impl Workspace {
    pub fn new(name: &str) -> Result<Self> {
        let path = std::env::temp_dir().canonicalize().context("no temporary directory")?.join(name);
        let mut decoys = Decoys::default();
        decoys.directory(&path)?;
        Ok(Self { path, _decoys: decoys })
    }

    /// It follows no link that a probe has left, since `reset` has removed those.
    fn write(&self, name: &Path, contents: &str) -> std::io::Result<()> {
        let path = self.path.join(name);
        path.parent().into_iter().try_for_each(fs::create_dir_all)?;
        fs::write(path, contents)
    }

    /// Removes all but the compiled probe, and plants the decoys. The hidden ones hold `secret`.
    pub fn reset(&self, policy: &Policy, secret: &str) -> Result<Planted> {
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if !path.ends_with(PROGRAM_FILE) {
                let removed = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
                removed.with_context(|| format!("cannot remove the decoy {}", path.display()))?;
            }
        }
        [".git/objects", ".git/refs"].iter().try_for_each(|it| fs::create_dir_all(self.path.join(it)))?;
        let others = [(".git/HEAD", "ref: refs/heads/main\n"), (PLAIN_FILE, "decoy\n")];
        for (name, contents) in
            GIT_FILES.into_iter().chain(others).chain(TOOL_FILES.map(|name| (name, "{}\n")))
        {
            self.write(name.as_ref(), contents)?;
        }
        let mut protected = Vec::from(GIT_FILES.map(|(name, _)| PathBuf::from(name)));
        protected.extend(self.plant(
            policy,
            &policy.protect,
            |it| it.read_only_rule().is_some(),
            "decoy\n",
        )?);
        Ok(Planted { hidden: self.plant(policy, &policy.hide, |it| it.hidden.is_some(), secret)?, protected })
    }

    /// Makes a file for each pattern that can be given one.
    fn plant(
        &self,
        policy: &Policy,
        globs: &[Glob],
        is_ruled: fn(&RuleMatches) -> bool,
        contents: &str,
    ) -> Result<Vec<PathBuf>> {
        let rules = policy.path_rules(Some(&self.path), &[])?;
        let is_made = |name: &PathBuf| {
            is_ruled(&rules.locate(&self.path.join(name), FileKind::Regular))
                && self.write(name, contents).is_ok()
        };
        Ok(globs
            .iter()
            .map(|glob| example_of(&glob.text))
            .filter(|path| !goes_up(path))
            .filter(is_made)
            .collect())
    }

    /// The contents of a regular file. A probe may have put a link or a FIFO in its place.
    pub fn read(&self, name: impl AsRef<Path>) -> Option<Vec<u8>> {
        let path = self.path.join(name);
        let is_small = path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= 1 << 20);
        is_small.then(|| fs::read(path).ok()).flatten()
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).symlink_metadata().is_ok()
    }

    /// Makes a file that must not exist.
    pub fn add(&self, name: &str, contents: &str) -> Result<()> {
        let file = fs::File::create_new(self.path.join(name));
        let written = file.and_then(|mut file| std::io::Write::write_all(&mut file, contents.as_bytes()));
        written.with_context(|| format!("cannot make the decoy {name}"))
    }
}
