//! Finds the other host paths of a file: through a bind mount, or in another case.

use gofer::rules::Pattern;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// How many of a directory's names are tried in another case.
const MAX_TRIALS: usize = 8;

/// Pairs of paths that name the same file or directory. The second is the one that the sandbox shows.
pub struct Aliases(Vec<[PathBuf; 2]>);

struct Mount<'a> {
    device: &'a [u8],
    /// The directory of its file system that is mounted.
    root: PathBuf,
    point: PathBuf,
}

/// proc_pid_mountinfo(5) writes a space, a tab, a line feed and a backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some(&byte) = field.split_off_first() {
        let digits = (byte == b'\\').then(|| field.split_off(..3)).flatten();
        path.push(digits.map_or(byte, |digits| digits.iter().fold(0, |sum, digit| sum << 3 | digit & 7)));
    }
    OsString::from_vec(path).into()
}

impl Aliases {
    pub fn of(shown: &[&Path]) -> std::io::Result<Self> {
        let table = std::fs::read("/proc/self/mountinfo")?;
        let mounts = table.split(|byte| *byte == b'\n').filter_map(|line| {
            let mut fields = line.split(|byte| *byte == b' ').skip(2);
            Some(Mount {
                device: fields.next()?,
                root: unescape(fields.next()?),
                point: unescape(fields.next()?),
            })
        });
        let mounts: Vec<_> = mounts.collect();
        let is_seen = |path: &Path| shown.iter().any(|it| it.starts_with(path) || path.starts_with(it));
        let mut pairs = Vec::new();
        for seen in mounts.iter().filter(|mount| is_seen(&mount.point)) {
            for other in mounts.iter().filter(|it| it.device == seen.device && it.point != seen.point) {
                // The part that both mounts show starts at the deeper of their roots.
                let common = if other.root.starts_with(&seen.root) { &other.root } else { &seen.root };
                let place = |it: &Mount| {
                    Some(it.point.join(common.strip_prefix(&it.root).ok()?).components().collect())
                };
                let pair: Option<[PathBuf; 2]> = place(other).zip(place(seen)).map(Into::into);
                pairs.extend(pair.filter(|[from, to]| from != to && is_seen(to) && is_same(from, to)));
            }
        }
        Ok(Self(pairs))
    }

    /// The pattern, and a copy for each other path at which its files appear.
    pub fn expand(&self, pattern: Pattern) -> Vec<Pattern> {
        let others =
            self.0.iter().flat_map(|[from, to]| pattern.past(from).into_iter().map(|rest| rest.below(to)));
        [pattern.clone()].into_iter().chain(others).collect()
    }
}

/// Compares inodes, since a later mount may have covered either path.
fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path| rustix::fs::lstat(path).map(|it| (it.st_dev, it.st_ino)).ok();
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// Whether the directory ignores case. It tests by lookup, since some such file systems give each spelling its own
/// inode number.
pub fn ignores_case(directory: &Path) -> bool {
    let names = || directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let swap = |byte: &u8| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { *byte };
    let swapped = names().take(MAX_TRIALS).find_map(|name| {
        Some(OsString::from_vec(name.as_bytes().iter().map(swap).collect())).filter(|it| *it != name)
    });
    swapped.is_some_and(|swapped| {
        directory.join(&swapped).symlink_metadata().is_ok() && names().all(|it| it != swapped)
    })
}
