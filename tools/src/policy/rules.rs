//! From a policy's patterns, and from what the host's git is set up to run, to the rules that the gofer enforces.

use super::Policy;
use super::values::{Glob, expand};
use anyhow::{Context, Result};
use gofer::rules::{Effect, PathRule, PathRules, Pattern};
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// How many files of git's settings are read, through all their includes.
const MAX_SETTINGS_FILES: usize = 16;

/// The path with no link in the part of it that exists.
pub fn resolved(path: &Path) -> PathBuf {
    let known = path
        .ancestors()
        .find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)));
    known.map_or_else(|| path.into(), |known| known.components().collect())
}

/// A rule for one absolute path, and for where that leads.
pub fn exactly(effect: Effect, path: &Path, label: &str) -> [PathRule; 2] {
    [path, &resolved(path)].map(|path| PathRule {
        effect,
        pattern: Pattern::exactly(path),
        label: label.into(),
    })
}

/// What a pattern means on the host. One without a slash holds in the other shared directories too.
pub fn place(glob: &Glob, workspace: &Path, shares: &[&Path]) -> Result<Vec<Pattern>> {
    let pattern = &glob.pattern;
    if glob.is_from_home {
        return Ok(vec![
            pattern.below(&super::home().with_context(|| format!("{}: no home directory", glob.text))?),
        ]);
    }
    let (mut roots, spelled) = (vec![workspace], Path::new(glob.text.trim_start_matches('!')));
    if !pattern.is_anchored() {
        roots.extend(shares);
    } else if shares.iter().chain([&workspace]).any(|share| spelled.starts_with(share)) {
        // It spells out a shared directory, so it was meant as a host path.
        roots.push("/".as_ref());
    }
    Ok(roots.into_iter().map(|root| pattern.below(root)).collect())
}

impl Policy {
    /// `shares` are the host's directories that it names, without links.
    pub fn path_rules(&self, workspace: &Path, shares: &[&Path]) -> Result<PathRules> {
        let (mut rules, mut targets) = (Vec::new(), Vec::new());
        for (effect, flag, globs) in
            [(Effect::Hide, "hide", &self.hide), (Effect::Protect, "protect", &self.protect)]
        {
            for glob in globs {
                let rule = |pattern| PathRule { effect, pattern, label: format!("--{flag} {}", glob.text) };
                for pattern in place(glob, workspace, shares)? {
                    // If it names a link, it is about what the link leads to as well.
                    let target =
                        pattern.plain_path().and_then(|path| Some(resolved(&path)).filter(|it| *it != path));
                    targets.extend(target.map(|target| rule(Pattern::exactly(&target))));
                    rules.push(rule(pattern));
                }
            }
        }
        rules.append(&mut targets);
        rules.extend(
            self.file.iter().flat_map(|file| exactly(Effect::Protect, file, "it is the sandbox's policy")),
        );
        Ok(PathRules(rules))
    }
}

/// A guest may have left anything in its place, such as a FIFO.
fn read_settings(path: &Path) -> Option<Vec<gofer::git_settings::Setting>> {
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut contents = Vec::with_capacity(1024);
    file.take(1 << 20).read_to_end(&mut contents).ok()?;
    gofer::git_settings::parse(&contents)
}

/// Protects the files outside `.git` from which the workspace's repository takes hooks and settings.
pub fn for_repository(workspace: &Path, repository: &Path) -> Vec<PathRule> {
    let (mut files, mut hooks) = (vec![repository.join("config")], vec![repository.join("hooks")]);
    for read in 0..MAX_SETTINGS_FILES {
        let Some(file) = files.get(read).cloned() else { break };
        for setting in read_settings(&file).unwrap_or_default() {
            let path = || expand(OsStr::from_bytes(&setting.value).as_ref()).ok();
            match (&*setting.section, &*setting.name) {
                ("include" | "includeif", "path") => {
                    files.extend(file.parent().zip(path()).map(|(above, it)| above.join(it)))
                }
                ("core", "hookspath") => hooks.extend(path().map(|path| workspace.join(path))),
                _ => {}
            }
        }
    }
    let mut used = Vec::new();
    for entry in hooks.iter().filter_map(|directory| directory.read_dir().ok()).flatten().flatten() {
        let has_other_name =
            || entry.metadata().is_ok_and(|status| status.is_symlink() || status.nlink() > 1);
        if !entry.file_name().as_bytes().ends_with(b".sample") && has_other_name() {
            let target = entry.path().read_link().map(|target| entry.path().with_file_name(target));
            used.extend(target.into_iter().chain([entry.path()]));
        }
    }
    // The gofer guards the first of each by itself, unless it is a link.
    for paths in [files, hooks] {
        used.extend(
            paths.into_iter().enumerate().filter(|(at, path)| *at > 0 || path.is_symlink()).map(|it| it.1),
        );
    }
    let label = "the workspace's repository takes hooks or config from it";
    used.iter().flat_map(|path| exactly(Effect::Protect, path, label)).collect()
}
