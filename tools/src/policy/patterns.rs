//! Maps a policy's patterns to host paths, and checks that each can take effect.

use super::values::Glob;
use abi::file::FileKind;
use anyhow::{Context, Result, bail, ensure};
use gofer::rules::{Effect, PathRule, PathRules, Pattern};
use std::path::{Path, PathBuf};

/// The host paths that a sandbox shows. None has a symbolic link in it.
pub struct SharedPaths<'a> {
    pub workspace: Option<&'a Path>,
    pub shares: &'a [&'a Path],
    /// The source and the target of each share that has a target.
    pub moved: Vec<(PathBuf, PathBuf)>,
    /// The paths that are shown under a throw-away layer.
    pub layered: Vec<PathBuf>,
    /// The `rootfs` that replaces the host's system directories.
    pub root: Option<PathBuf>,
    /// An image replaces them. No rule applies to its files, which the gofer does not serve.
    pub has_image: bool,
}

fn rules_of(patterns: impl IntoIterator<Item = Pattern>) -> PathRules {
    let rule = |pattern| PathRule { effect: Effect::Protect, pattern, label: String::new() };
    PathRules(patterns.into_iter().map(rule).collect())
}

/// How many of the pattern's leading components exist below `directory`.
fn depth(pattern: &Pattern, directory: &Path) -> usize {
    let exists = |path: &Path| path.symlink_metadata().is_ok();
    pattern.leading_path(directory, exists).components().count() - directory.components().count()
}

/// The pattern, and a copy in which the symbolic links among its leading directories are resolved.
fn with_links_followed(pattern: Pattern) -> impl Iterator<Item = Pattern> {
    let followed = pattern.through_links(|path| path.canonicalize().ok().filter(|it| it.is_dir()));
    [pattern].into_iter().chain(followed)
}

impl<'a> SharedPaths<'a> {
    pub fn of_workspace(workspace: &'a Path) -> Self {
        Self {
            workspace: Some(workspace),
            shares: &[],
            moved: Vec::new(),
            layered: Vec::new(),
            root: None,
            has_image: false,
        }
    }

    pub fn shown(&self) -> impl Iterator<Item = &Path> {
        self.shares.iter().copied().chain(self.workspace).chain(self.layered.iter().map(PathBuf::as_path))
    }

    fn reaches_shown(&self, pattern: &Pattern) -> bool {
        self.shown().any(|path| !pattern.past(path).is_empty())
    }

    /// A pattern that starts with a slash is relative to the workspace, but may also be an absolute path on the host or
    /// in the guest. Returns those other meanings, or `None` if it clearly names something that is not shared.
    fn absolute_readings(&self, pattern: &Pattern) -> Option<Vec<Pattern>> {
        let root = Path::new("/");
        let on_host: Vec<_> = with_links_followed(pattern.below(root)).collect();
        let starts_in = |pattern: &Pattern, directory: &Path| {
            pattern.leading_path(root, |path| directory.starts_with(path)) == directory
        };
        let mut readings = Vec::new();
        for (source, target) in self.moved.iter().filter(|(_, target)| starts_in(pattern, target)) {
            readings.extend(pattern.past(target).iter().map(|rest| rest.below(source)));
        }
        if on_host.iter().any(|pattern| self.shown().any(|shown| starts_in(pattern, shown))) {
            readings.extend(on_host);
            return Some(readings);
        }
        let outside =
            self.root.iter().map(PathBuf::as_path).chain([root]).map(|root| depth(pattern, root)).max();
        // The path may be in the image, so it must be in the workspace to be taken for that.
        let outside = outside.max(Some(self.has_image.into()));
        if !readings.is_empty() || outside <= self.workspace.map(|workspace| depth(pattern, workspace)) {
            return Some(readings);
        }
        // A single component, such as /home, more likely means the workspace's directory than the host's above it.
        (!pattern.is_one_name() && on_host.iter().any(|it| self.reaches_shown(it))).then_some(on_host)
    }

    /// The patterns on host paths that a glob stands for. A glob without a slash applies in every shared directory.
    pub fn place(&self, glob: &Glob) -> Result<Vec<Pattern>> {
        let pattern = &glob.pattern;
        let mut patterns = Vec::new();
        if glob.is_from_home {
            patterns.push(pattern.below(&super::home().context("there is no home directory")?));
        } else if pattern.is_anchored() {
            patterns.extend(self.workspace.map(|workspace| pattern.below(workspace)));
        } else {
            return Ok(self.shares.iter().chain(&self.workspace).map(|root| pattern.below(root)).collect());
        }
        if glob.is_absolute() {
            patterns.extend(self.absolute_readings(pattern).unwrap_or_default());
        }
        let mut placed = Vec::new();
        for pattern in patterns.into_iter().flat_map(with_links_followed) {
            placed.extend((!placed.contains(&pattern)).then_some(pattern));
        }
        Ok(placed)
    }

    /// Fails if one of a flag's patterns cannot take effect.
    pub fn check(&self, flag: &str, globs: &[Glob]) -> Result<()> {
        let placed = globs.iter().map(|glob| self.place(glob)).collect::<Result<Vec<_>>>()?;
        let all = rules_of(placed.iter().flatten().cloned());
        for (at, (glob, patterns)) in globs.iter().zip(&placed).enumerate() {
            let checked = match glob.is_exception() {
                true if globs[..at].iter().all(Glob::is_exception) => {
                    Err(anyhow::anyhow!("no earlier pattern needs this exception"))
                }
                true => self.check_spelling(glob).and_then(|()| Self::check_exception(glob, patterns, &all)),
                false => self.check_spelling(glob),
            };
            checked
                .and_then(|()| self.check_reach(flag, glob, patterns))
                .with_context(|| format!("--{flag} {} cannot take effect", glob.text))?;
        }
        Ok(())
    }

    fn is_in_workspace(&self, path: &str) -> bool {
        self.workspace.is_some_and(|workspace| workspace.join(path).symlink_metadata().is_ok())
    }

    /// Refuses variables, `~user` and braces, which a shell would have expanded and a pattern takes literally.
    fn check_spelling(&self, glob: &Glob) -> Result<()> {
        let text = glob.text.strip_prefix('!').unwrap_or(&glob.text);
        let first = text.split('/').next().unwrap_or_default();
        let is_there = self.is_in_workspace(first);
        let is_variable = first.strip_prefix('$').is_some_and(|name| {
            name.starts_with(['{', '('])
                || name.len() > 1 && name.chars().all(|it| it.is_ascii_uppercase() || it == '_')
        });
        ensure!(is_there || !is_variable, "variables are not expanded; for your home directory, write ~/");
        let names_home = text == "~" || first.len() > 1 && first.starts_with('~') && text.contains('/');
        ensure!(is_there || !names_home, "only ~/ is expanded");
        let mut braces = text.match_indices('{').filter(|(at, _)| !text[..*at].ends_with('\\'));
        let has_list = braces.any(|(at, _)| {
            let list = text[at..].split_once('}').filter(|(inside, _)| inside.contains(','));
            let name_end = text[at..].find('/').map_or(text.len(), |length| at + length);
            list.is_some() && !self.is_in_workspace(&text[..name_end])
        });
        ensure!(!has_list, "braces are not expanded; give a pattern for each");
        ensure!(!text.contains('\n'), "it has a line break; give a pattern for each");
        Ok(())
    }

    fn check_exception(glob: &Glob, patterns: &[Pattern], all: &PathRules) -> Result<()> {
        let above = patterns.last().filter(|_| glob.pattern.is_anchored()).map(Pattern::directory);
        let is_covered =
            above.is_some_and(|above| all.locate(&above, FileKind::Directory).protected.is_some());
        ensure!(!is_covered, "a directory's rule covers all below it; for its entries, end that rule in /*");
        Ok(())
    }

    fn check_reach(&self, flag: &str, glob: &Glob, patterns: &[Pattern]) -> Result<()> {
        let outside = match flag {
            "scope" => "outside the workspace",
            _ if self.has_image => {
                "outside every shared directory, and rules do not apply to an image's files"
            }
            _ => "outside every shared directory",
        };
        if glob.is_absolute() && self.absolute_readings(&glob.pattern).is_none() {
            bail!(
                "it is {outside}; for a path from the workspace, write .{}",
                glob.text.trim_start_matches('!')
            );
        }
        if !patterns.iter().any(|pattern| self.reaches_shown(pattern)) {
            // A policy may hide files in the home directory in case a flag later shares them.
            ensure!(glob.is_from_home && flag != "scope", "it is {outside}");
            log::warn!("--{flag} {} is not needed: it is {outside}", glob.text);
        }
        let is_file = |path: PathBuf| path.symlink_metadata().is_ok_and(|it| it.is_file());
        if glob.text.ends_with('/') && patterns.iter().filter_map(Pattern::plain_path).any(is_file) {
            let cause = "it ends in a slash, and names a file";
            // A pattern that matches at any depth may still match a directory elsewhere.
            ensure!(!glob.pattern.is_anchored(), cause);
            log::warn!("--{flag} {} covers only directories: {cause}", glob.text);
        }
        Ok(())
    }
}
