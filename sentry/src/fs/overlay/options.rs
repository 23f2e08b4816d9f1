//! The options of a mount.

use crate::checkpoint::{Deserialize, Serialize};
use crate::prelude::*;
use std::fmt;

/// It is its own record. Paths are as they were given, with their escapes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Options {
    lowerdir: Option<String>,
    /// Those of `lowerdir+`, which have no escapes.
    added_lowerdirs: Vec<String>,
    upperdir: Option<String>,
    workdir: Option<String>,
    pub(super) userxattr: bool,
    /// Nothing is synced.
    pub(super) volatile: bool,
}

/// Splits at each `separator` that does not follow a backslash.
fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_escaped = false;
    text.split(move |letter| {
        let was_escaped = is_escaped;
        is_escaped = letter == '\\' && !was_escaped;
        letter == separator && !was_escaped
    })
}

fn unescape(path: &str) -> String {
    let mut letters = path.chars();
    std::iter::from_fn(|| letters.next().and_then(|it| if it == '\\' { letters.next() } else { Some(it) }))
        .collect()
}

impl Options {
    pub fn parse(text: &str) -> SysResult<Self> {
        let mut options = Self::default();
        for option in split(text, ',').filter(|option| !option.is_empty()) {
            match option.split_once('=').unwrap_or((option, "")) {
                ("lowerdir", paths) if split(paths, ':').all(|path| !path.is_empty()) => {
                    (options.lowerdir, options.added_lowerdirs) = (Some(paths.into()), Vec::new())
                }
                ("lowerdir+", path) if !path.is_empty() && options.lowerdir.is_none() => {
                    options.added_lowerdirs.push(path.into())
                }
                ("upperdir", path) if !path.is_empty() => options.upperdir = Some(path.into()),
                ("workdir", path) if !path.is_empty() => options.workdir = Some(path.into()),
                ("userxattr", "") => options.userxattr = true,
                ("volatile", "") => options.volatile = true,
                // These ask for what is done anyway, or concern file handles.
                ("index" | "metacopy" | "nfs_export" | "verity", "off")
                | ("redirect_dir", "off" | "nofollow")
                | ("xino", "on" | "auto" | "off")
                | ("uuid", "on" | "auto" | "off" | "null")
                | ("default_permissions", "") => {}
                _ => return Err(unsupported("this option of overlayfs", EINVAL)),
            }
        }
        Ok(options)
    }

    /// The top one first.
    pub(super) fn lower_paths(&self) -> Vec<String> {
        let listed = self.lowerdir.iter().flat_map(|paths| split(paths, ':')).map(unescape);
        listed.chain(self.added_lowerdirs.iter().cloned()).collect()
    }

    /// The upper directory and the work directory. Without the first, the second is ignored.
    pub(super) fn upper_paths(&self) -> SysResult<Option<[String; 2]>> {
        let with_work = |upper| Ok([upper, self.workdir.as_deref().or_errno(EINVAL)?].map(unescape));
        self.upperdir.as_deref().map(with_work).transpose()
    }

    /// Roughly the bytes that it holds.
    pub(super) fn size(&self) -> usize {
        self.paths().map(|(_, path)| size_of::<String>() + path.len()).sum()
    }

    fn paths(&self) -> impl Iterator<Item = (&str, &String)> {
        let added = self.added_lowerdirs.iter().map(|path| ("lowerdir+", Some(path)));
        let work = self.upperdir.as_ref().and(self.workdir.as_ref());
        let rest = [("upperdir", self.upperdir.as_ref()), ("workdir", work)];
        let all = [("lowerdir", self.lowerdir.as_ref())].into_iter().chain(added).chain(rest);
        all.filter_map(|(name, path)| Some((name, path?)))
    }
}

/// As in /proc/mounts.
impl fmt::Display for Options {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (name, path) in self.paths() {
            write!(out, ",{name}=")?;
            path.chars().try_for_each(|letter| match letter {
                ',' | ' ' | '\t' | '\n' | '\\' => write!(out, "\\{:03o}", letter as u8),
                _ => write!(out, "{letter}"),
            })?;
        }
        let flags = [(self.volatile, ",volatile"), (self.userxattr, ",userxattr")];
        flags.into_iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, name)| out.write_str(name))
    }
}
