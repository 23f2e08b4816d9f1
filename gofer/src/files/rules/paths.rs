//! Matches a pattern against path prefixes: the directory where it starts, and what remains of it below a given one.

use super::pattern::{Part, Pattern};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

fn names_of(path: &Path) -> impl Iterator<Item = &[u8]> {
    path.components()
        .filter(|part| matches!(part, Component::Normal(_)))
        .map(|name| name.as_os_str().as_bytes())
}

fn parts_of(path: &Path) -> Vec<Part> {
    names_of(path).map(|name| Part::Name(name.into())).collect()
}

impl Pattern {
    /// Matches this absolute path, whatever characters it has.
    pub fn exactly(path: &Path) -> Self {
        Self { parts: parts_of(path), anchored: true, ..Self::default() }
    }

    /// The pattern as it would apply in a .gitignore in this directory.
    pub fn below(&self, directory: &Path) -> Self {
        let mut parts = parts_of(directory);
        parts.truncate(parts.len().saturating_sub(self.parent_steps));
        parts.extend_from_slice(&self.parts);
        Self { parts, anchored: true, parent_steps: 0, ..*self }
    }

    pub fn is_one_name(&self) -> bool {
        self.parts.len() == 1
    }

    /// The one path that the pattern matches, or the topmost if only its depth is free.
    pub fn plain_path(&self) -> Option<PathBuf> {
        let names = self.parts.iter().filter(|part| **part != Part::AnyDepth);
        let names =
            names.map(|part| part.plain().filter(|_| !self.negated).map(|it| OsStr::from_bytes(&it).into()));
        [Some(PathBuf::from("/"))].into_iter().chain(names).collect()
    }

    /// The deepest directory that holds every match.
    pub fn directory(&self) -> PathBuf {
        let above = self.parts.split_last().map_or(&[][..], |(_, above)| above);
        let names = above.iter().map_while(Part::plain).map(|name| PathBuf::from(OsStr::from_bytes(&name)));
        [PathBuf::from("/")].into_iter().chain(names).collect()
    }

    /// `start`, with as many of its first names as make a path that `fits`. Wildcards stand for themselves.
    pub fn leading_path(&self, start: &Path, fits: impl Fn(&Path) -> bool) -> PathBuf {
        let mut path = start.to_owned();
        for part in &self.parts {
            let Some(longer) =
                part.spellings().map(|name| path.join(OsStr::from_bytes(&name))).find(|it| fits(it))
            else {
                break;
            };
            path = longer;
        }
        path
    }

    /// The pattern with the symbolic links in its leading directories resolved, if that differs.
    pub fn through_links(&self, resolve: impl Fn(&Path) -> Option<PathBuf>) -> Option<Self> {
        let above = Self { parts: self.parts.split_last()?.1.into(), ..*self };
        let spelled = above.leading_path("/".as_ref(), |path| resolve(path).is_some());
        let rest = Self { parts: self.parts[names_of(&spelled).count()..].into(), ..*self };
        Some(rest.below(&resolve(&spelled).filter(|real| *real != spelled)?))
    }

    /// What is left to match below an absolute path, in each way that it can lead there. One with no part left covers
    /// that path itself.
    pub fn past(&self, path: &Path) -> Vec<Self> {
        let (mut positions, end) = (vec![0], self.parts.len());
        for name in names_of(path) {
            let mut next = Vec::new();
            for mut at in positions {
                if at == end || self.parts[at] == Part::AnyDepth {
                    next.push(at);
                    at += 1;
                }
                next.extend(
                    self.parts.get(at).filter(|part| part.matches(name, self.ignores_case)).map(|_| at + 1),
                );
            }
            next.sort_unstable();
            next.dedup();
            positions = next;
        }
        let rest = |at: usize| Self {
            parts: self.parts[at..].into(),
            directories_only: self.directories_only && at < end,
            ..*self
        };
        positions.into_iter().map(rest).collect()
    }
}
