//! From a policy's patterns to the rules that the gofer enforces.

use super::Policy;
use super::values::Glob;
use anyhow::{Context, Result};
use gofer::rules::{Effect, PathRule, PathRules, Pattern};
use std::path::{Path, PathBuf};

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
