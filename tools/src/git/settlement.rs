//! After a command: telling the user what a guest made unreachable, and how to get it back.

use super::history::{self, Objects, Refs, STASH};
use super::removed;
use gix_hash::ObjectId;
use gix_object::bstr::{BStr, BString, ByteSlice};
use gofer::git::{config, layout::KEPT_REFS};
use gofer::guard_git::Notice;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// The rest stay kept, and are not told of.
const MAX_KEPT: usize = 100_000;
/// For one repository.
const MAX_LINES: usize = 10;

/// A ref's old value, and the name below `refs/cloison` that has it now.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Kept {
    pub name: BString,
    pub id: ObjectId,
    pub kept: String,
}

/// What the gofer has told since the last command ended.
#[derive(Default)]
pub struct Settlement {
    pub is_pending: bool,
    /// By the git directory and the common one.
    kept: BTreeMap<[PathBuf; 2], BTreeSet<Kept>>,
    count: usize,
    removed: Vec<[PathBuf; 2]>,
}

/// As one word of a shell's command.
pub fn word(text: &[u8]) -> String {
    let (text, is_plain) = (text.to_str_lossy(), |it: char| it.is_alphanumeric() || "/._-@+".contains(it));
    if text.chars().all(is_plain) { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// How a ref is called in a sentence.
pub fn describe(name: &BStr) -> String {
    let kinds =
        [("refs/heads/", "the branch"), ("refs/tags/", "the tag"), ("refs/remotes/", "the remote branch")];
    let known = kinds.iter().find_map(|(prefix, kind)| {
        Some(format!("{kind} {}", name.strip_prefix(prefix.as_bytes())?.as_bstr()))
    });
    known.unwrap_or_else(|| name.to_string())
}

/// What has become of it, and git's arguments to get it back. `None` if it is not lost.
fn loss(Kept { name, id, .. }: &Kept, refs: &Refs, objects: &Objects) -> Option<(String, String)> {
    let short = id.to_hex_with_len(12);
    let new_branch = format!("branch rescued-{} {short}", id.to_hex_with_len(7));
    if name == STASH {
        let is_there = refs.stashes.iter().any(|stash| stash.0 == *id);
        return (!is_there).then(|| ("dropped a stash".into(), format!("stash store -m rescued {short}")));
    }
    if name == "HEAD" {
        let own = refs.values.iter().filter(|(name, _)| !name.starts_with_str(format!("refs/{KEPT_REFS}/")));
        let is_there = objects.reaches(own.map(|it| *it.1), *id);
        return (!is_there).then(|| ("left commits that are on no branch".into(), new_branch));
    }
    let (what, restore) = (describe(name.as_ref()), format!("update-ref {} {short}", word(name)));
    match refs.values.get(name) {
        Some(now) if now == id || !name.starts_with(b"refs/tags/") && objects.reaches([*now], *id) => None,
        Some(_) if name.starts_with(b"refs/heads/") => Some((format!("rewrote {what}"), new_branch)),
        Some(_) => Some((format!("rewrote {what}"), restore)),
        None => Some((format!("removed {what}"), restore)),
    }
}

/// Tells of each value that is lost, and lets go of the others.
pub fn review_kept([own, common]: [&Path; 2], all: &BTreeSet<Kept>, culprit: &str) -> anyhow::Result<()> {
    let hash = config::object_format(&history::settings(common));
    let (refs, objects) = (Refs::read(own, common, hash)?, Objects::open(&common.join("objects"), hash)?);
    let directory = common.join("refs").join(KEPT_REFS);
    let top = common.parent().filter(|_| common.ends_with(".git")).unwrap_or(common);
    let is_here = std::env::current_dir()
        .ok()
        .and_then(|it| super::discover::Repository::of(&it))
        .is_some_and(|it| it.common == common);
    let git = if is_here { "git".into() } else { format!("git -C {}", word(top.as_os_str().as_bytes())) };
    let mut lost = 0;
    for kept in all {
        match loss(kept, &refs, &objects).filter(|_| objects.has(kept.id)) {
            None => _ = std::fs::remove_file(directory.join(&kept.kept)),
            Some(_) if lost >= MAX_LINES => lost += 1,
            Some((what, remedy)) => {
                log::warn!("{culprit} {what}; to get back what was there: {git} {remedy}");
                lost += 1;
            }
        }
    }
    if lost > MAX_LINES {
        log::warn!(
            "{} more refs have lost their values, which this lists: {git} for-each-ref refs/{KEPT_REFS}",
            lost - MAX_LINES
        );
    }
    let _ = std::fs::remove_dir(directory);
    Ok(())
}

impl Settlement {
    pub fn take(&mut self, notice: Notice) {
        let path = |bytes| PathBuf::from(OsString::from_vec(bytes));
        match notice {
            Notice::Unsettled => self.is_pending = true,
            Notice::Settled => self.is_pending = false,
            Notice::Removed { from, to } => self.removed.push([from, to].map(path)),
            Notice::Kept { own, common, name, id, kept } => {
                if let Some(id) = ObjectId::from_hex(id.as_bytes()).ok().filter(|_| self.count < MAX_KEPT) {
                    self.kept.entry([own, common].map(path)).or_default().insert(Kept {
                        name: name.into(),
                        id,
                        kept,
                    });
                    self.count += 1;
                }
            }
        }
    }

    pub fn finish(&mut self) {
        let Self { kept, removed, .. } = std::mem::take(self);
        // One that has gone is among the removed, or else a guest moved it, and it keeps all.
        for ([own, common], kept) in kept.iter().filter(|([_, common], _)| common.join("HEAD").exists()) {
            let own = if own.exists() { own } else { common };
            if let Err(error) = review_kept([own, common], kept, "the sandbox") {
                log::warn!(
                    "refs/{KEPT_REFS} of {} has the values that its refs had: {error:#}",
                    common.display()
                );
            }
        }
        for [from, to] in removed {
            let has_history = to.join("objects").exists();
            let name = from.parent().filter(|_| from.ends_with(".git")).and_then(Path::file_name);
            let name = name.map(|name| Path::new(name).with_added_extension("git").into_os_string());
            let what = format!("the sandbox removed the repository {}", from.display());
            match removed::store(&to, name.as_deref().or(from.file_name()).unwrap_or_default()) {
                Ok(place) if has_history => {
                    log::warn!("{what}; for {} days it is kept as {}", removed::DAYS, place.display())
                }
                Ok(_) => {}
                Err(error) => log::warn!("{what}; it is kept as {}: {error:#}", to.display()),
            }
        }
    }
}
