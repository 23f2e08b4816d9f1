//! Classifies each path of a git directory, following gitrepository-layout(5). A path that is not listed here stays
//! private.

use gix_ref::bstr::ByteSlice;

/// Below `refs`: the values that refs had before a guest changed them.
pub const KEPT_REFS: &str = "cloison";

/// How a guest's changes to an entry are treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// On the host, and free to change: the user's files, locks, temporary files and the state of a merge or rebase.
    Unrestricted,
    /// On the host, but its removal is private.
    Undeletable,
    /// On the host. It can be removed under its lock, as git does it, and its old value is kept.
    Ref,
    /// On the host, where it never changes once it has its name. Its removal is private.
    Object,
    /// A path below `.git/modules`: the git directory of a submodule, or a directory above one.
    Module,
    /// The git directory of a linked worktree.
    Worktree,
    /// A file on the host that holds the path of a git directory or a worktree. Its contents are checked.
    Pointer(Pointer),
    /// The guest has a copy, of which a part reaches the host.
    Filtered(Filter),
    /// The guest has a copy, of which nothing reaches the host.
    Hook,
    /// The host's file can be read. What the guest puts in its place is private.
    Private,
    /// Like `Private`, but removing it removes the host's file.
    PrivateRemovable,
    /// Like `Private`, but the host's file is hidden.
    Invisible,
    /// The host's file is read-only.
    Protected,
    /// A directory on the way to something that the host's git runs.
    HookAncestor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pointer {
    /// `.git`, which may also be the repository itself.
    DotGit,
    CommonDir,
    GitDir,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Config,
    Todo,
    Index,
    /// A file that says which files git ignores, or which filters it runs. No change to it reaches the host.
    Patterns,
}

const STATE: &str = "ORIG_HEAD FETCH_HEAD MERGE_HEAD MERGE_MSG MERGE_MODE MERGE_AUTOSTASH AUTO_MERGE \
    SQUASH_MSG CHERRY_PICK_HEAD REVERT_HEAD REBASE_HEAD COMMIT_EDITMSG TAG_EDITMSG NOTES_EDITMSG EDIT_DESCRIPTION BISECT_HEAD \
    BISECT_START BISECT_LOG BISECT_TERMS BISECT_NAMES BISECT_EXPECTED_REV BISECT_ANCESTORS_OK BISECT_FIRST_PARENT \
    packed-refs.new locked";
/// The state files of a rebase, an am or a cherry-pick. Those that are left out name a strategy, a key, options for git
/// apply or refs to remove.
const SEQUENCER_FILES: &str = "head-name onto orig-head squash-onto msgnum end done message message-squash \
    message-fixup current-fixups patch amend stopped-sha interactive author-script autostash verbose quiet signoff \
    rewritten rewritten-list rewritten-pending update-refs dropped drop_redundant_commits \
    keep_redundant_commits allow_rerere_autoupdate reschedule-failed-exec no-reschedule-failed-exec \
    cdate_is_adate ignore_date head abort-safety next last info msg final-commit threeway sign utf8 keep messageid \
    scissors quoted-cr rebasing applying original-commit rerere-autoupdate dirtyindex";
/// The files and directories that name commits which git may check out or build on.
pub const STATES: [&str; 12] = [
    "ORIG_HEAD",
    "FETCH_HEAD",
    "MERGE_HEAD",
    "MERGE_AUTOSTASH",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "BISECT_HEAD",
    "BISECT_START",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
];
/// The files of an unfinished command that name a commit on each line.
pub const COMMIT_FILES: [&str; 5] = ["onto", "orig-head", "autostash", "squash-onto", "head"];
/// Ends the name under which a refused file of one of `STATES` reaches the host, where git does not read it.
pub const REFUSED_SUFFIX: &str = ".refused";
/// The contents of the `index.lock` that keeps the host's git from checking out files in a new repository or worktree.
pub const INDEX_LOCK: &[u8] = b"cloison removes this lock when the sandbox's command has ended\n";
const PACK_FILES: &str = "pack idx mtimes promisor";

fn is_among(name: &[u8], names: &str) -> bool {
    names.split(' ').any(|known| known.as_bytes() == name)
}

fn is_hexadecimal(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(u8::is_ascii_hexdigit)
}

/// The one of `STATES` that this path of a git directory is or lies in.
pub fn state_of(path: &[u8]) -> Option<&'static str> {
    let top = path.split_str("/").next()?;
    STATES.into_iter().find(|state| state.as_bytes() == top)
}

/// Whether this path of a git directory is a mail or a patch that `git am` may apply.
pub fn is_patch(path: &[u8]) -> bool {
    path.strip_prefix(b"rebase-apply/").is_some_and(|it| it == b"patch" || it.iter().all(u8::is_ascii_digit))
}

/// The revisions that a line of a reflog names: the old and new values, and where `git checkout -` would go.
pub fn reflog_revisions(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let checkouts = line.split_str("checkout: moving from ").skip(1);
    let previous = checkouts.filter_map(|rest| Some(rest.split_once_str(" to ")?.0));
    line.fields().take(2).chain(previous).filter(|word| word.iter().any(|digit| *digit != b'0'))
}

impl Class {
    /// Whether a file that a guest creates in this class stays in the sandbox's memory.
    pub fn is_private(self) -> bool {
        matches!(
            self,
            Self::Filtered(_) | Self::Hook | Self::Private | Self::PrivateRemovable | Self::Invisible
        )
    }

    /// The class of a directory at this path of a git directory.
    pub fn of_directory(path: &[u8]) -> Self {
        match &path.split_str("/").collect::<Vec<_>>()[..] {
            [.., name] if name.eq_ignore_ascii_case(b".git") => Self::Private,
            [b"refs", name, ..] if name.eq_ignore_ascii_case(KEPT_REFS.as_bytes()) => Self::Invisible,
            [top] if is_among(top, "objects refs logs reftable info hooks branches") => Self::Undeletable,
            [b"objects", name, _, ..] if name.eq_ignore_ascii_case(b"info") => Self::Private,
            [b"objects", b"info" | b"pack"] => Self::Undeletable,
            [b"objects" | b"refs" | b"lfs" | b"rr-cache", ..] | [b"logs", b"refs", ..] => Self::Unrestricted,
            [b"rebase-merge" | b"rebase-apply" | b"sequencer" | b"modules" | b"worktrees"] => {
                Self::Unrestricted
            }
            [b"modules", ..] => Self::Module,
            [b"worktrees", _] => Self::Worktree,
            [b"hooks", ..] => Self::Hook,
            _ => Self::Private,
        }
    }

    /// The class of a non-directory at this path of a git directory.
    pub fn of_file(path: &[u8]) -> Self {
        if let Some(locked) = path.strip_suffix(b".lock") {
            return match Self::of_unlocked(locked) {
                Self::Unrestricted
                | Self::Undeletable
                | Self::Ref
                | Self::Object
                | Self::Filtered(Filter::Index) => Self::Unrestricted,
                _ => Self::Invisible,
            };
        }
        Self::of_unlocked(path)
    }

    fn of_unlocked(path: &[u8]) -> Self {
        let extension = |name: &[u8]| name.rsplit_str(".").next().unwrap_or_default().to_ascii_lowercase();
        match &path.split_str("/").collect::<Vec<_>>()[..] {
            [.., name] if name.eq_ignore_ascii_case(b".git") => Self::Private,
            [b"config" | b"config.worktree"] => Self::Filtered(Filter::Config),
            [b"index"] => Self::Filtered(Filter::Index),
            // `MERGE_RR` names files for git to read and write, anywhere.
            [b"MERGE_RR"] => Self::PrivateRemovable,
            [b"commondir"] => Self::Pointer(Pointer::CommonDir),
            [b"gitdir"] => Self::Pointer(Pointer::GitDir),
            [b"HEAD" | b"packed-refs" | b"shallow"] | [b"reftable", b"tables.list"] => Self::Ref,
            [b"info", b"exclude" | b"attributes"] => Self::Filtered(Filter::Patterns),
            [b"description"] | [b"info", b"sparse-checkout" | b"refs"] => Self::Undeletable,
            [name] if is_among(name, STATE) => Self::Unrestricted,
            [name] if name.strip_prefix(b"sharedindex.").is_some_and(is_hexadecimal) => Self::Private,
            [b"refs", name, ..] if name.eq_ignore_ascii_case(KEPT_REFS.as_bytes()) => Self::Invisible,
            // Replace refs would make git show and check out other objects than those that it names.
            [b"refs", name, ..] if name.eq_ignore_ascii_case(b"replace") => Self::Private,
            [b"refs", _, ..] | [b"logs", b"HEAD"] | [b"logs", b"refs", _, ..] => Self::Ref,
            [b"reftable", name] if is_among(&extension(name), "ref log") => Self::Object,
            [b"objects", b"info", b"packs"] => Self::Unrestricted,
            // The files in `objects/info` say where else to find objects, and what those hold.
            [b"objects", name, ..] if name.eq_ignore_ascii_case(b"info") => Self::Private,
            [b"objects", _, name] if name.to_ascii_lowercase().starts_with(b"multi-pack-index") => {
                Self::Private
            }
            [b"objects", first, rest] if first.len() == 2 && is_hexadecimal(rest) => Self::Object,
            [b"objects", pack, name] if pack.eq_ignore_ascii_case(b"pack") => match &extension(name)[..] {
                _ if name.starts_with(b".tmp-") || name.starts_with(b"tmp_") => Self::Unrestricted,
                // Git would trust a guest's bitmap or reverse index for the user's packs.
                b"bitmap" | b"rev" => Self::Private,
                extension if is_among(extension, PACK_FILES) => Self::Object,
                _ => Self::Unrestricted,
            },
            [b"lfs", objects, .., name]
                if objects.eq_ignore_ascii_case(b"objects") && is_hexadecimal(name) =>
            {
                Self::Object
            }
            [b"objects" | b"reftable" | b"lfs" | b"rr-cache" | b"modules", _, ..] => Self::Unrestricted,
            [b"rebase-merge", b"git-rebase-todo" | b"git-rebase-todo.backup"] | [b"sequencer", b"todo"] => {
                Self::Filtered(Filter::Todo)
            }
            [b"rebase-merge" | b"rebase-apply" | b"sequencer", name] => {
                let is_patch = name.iter().all(u8::is_ascii_digit);
                if is_patch || is_among(name, SEQUENCER_FILES) {
                    Self::Unrestricted
                } else {
                    Self::PrivateRemovable
                }
            }
            [b"hooks", name] if name.ends_with(b".sample") => Self::Undeletable,
            [b"hooks", _, ..] => Self::Hook,
            // People keep copies of their settings here, and credentials.
            [_] => Self::Invisible,
            _ => Self::Private,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_git_obeys_is_private() {
        for path in "config CONFIG config.lock config.worktree hooks/pre-commit hooks/a.sample/b info/grafts \
            MERGE_RR refs/replace/a rebase-merge/refs-to-delete remotes/origin branches/origin objects/info/alternates objects/INFO/alternates refs/cloison/a \
            objects/pack/multi-pack-index rebase-merge/git-rebase-todo rebase-merge/git-rebase-todo.lock \
            rebase-merge/strategy rebase-apply/apply-opt sequencer/opts logs/config modules/a/.git worktrees/a"
            .split(' ')
        {
            assert!(Class::of_file(path.as_bytes()).is_private(), "{path}");
        }
    }

    #[test]
    fn history_is_known_from_the_files_beside_it() {
        for (class, paths) in [
            (
                Class::Object,
                "objects/ab/cdef objects/pack/pack-a.pack objects/pack/a.idx lfs/objects/ab/cd/ef",
            ),
            (Class::Ref, "HEAD packed-refs refs/heads/config refs/stash logs/refs/stash"),
            (
                Class::Unrestricted,
                "objects/ab/tmp_obj_a objects/pack/.tmp-1-pack-a.pack index.lock refs/heads/a.lock",
            ),
        ] {
            paths.split(' ').for_each(|path| assert_eq!(Class::of_file(path.as_bytes()), class, "{path}"));
        }
    }
}
