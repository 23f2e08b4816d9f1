//! Refs in a reftable. Gitoxide reads none, so the system's git does it, with no hook and none of the user's settings.

use super::refs::{Refs, STASH, Target};
use crate::host::SYSTEM_PATH;
use anyhow::{Context, Result, ensure};
use gix_hash::ObjectId;
use gix_object::bstr::{BStr, BString, ByteSlice};
use gofer::git::layout;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};

/// Those of `layout::STATES` that a reftable holds.
pub const STATES: [&str; 6] =
    ["ORIG_HEAD", "MERGE_AUTOSTASH", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "BISECT_HEAD"];

/// Prints an entry like a line of a reflog file. Git has no placeholder for the old value, which the entry before has.
const REFLOG_FORMAT: &[u8] = b"--format=%H 0 %gs";

fn git(directory: &Path, arguments: &[&[u8]]) -> Result<BString> {
    let mut git = Command::new("git");
    git.env_clear().env("PATH", SYSTEM_PATH).env("GIT_DIR", directory).current_dir("/").stdin(Stdio::null());
    git.envs([
        ("GIT_CONFIG_NOSYSTEM", "1"),
        ("GIT_NO_LAZY_FETCH", "1"),
        ("GIT_COMMITTER_NAME", "cloison"),
        ("GIT_COMMITTER_EMAIL", ""),
    ]);
    git.args(["-c", "core.hooksPath=/dev/null"]).args(arguments.iter().map(|it| OsStr::from_bytes(it)));
    let output = git.output().context("cannot run git, which a reftable needs")?;
    ensure!(output.status.success(), "git: {}", output.stderr.trim().as_bstr());
    Ok(output.stdout.into())
}

/// The id that one of `STATES` holds, or nothing.
pub fn value(directory: &Path, name: &str) -> Vec<u8> {
    git(directory, &[b"rev-parse", b"--verify", name.as_bytes()]).unwrap_or_default().into()
}

pub fn read(directory: &Path) -> Result<Refs> {
    let target = |id: &[u8], name: &[u8]| match name {
        b"" => ObjectId::from_hex(id).ok().map(Target::Id),
        name => Some(Target::Symbolic(name.into())),
    };
    let listed = git(directory, &[b"for-each-ref", b"--format=%(refname) %(objectname) %(symref)"])?;
    let entry = |line: &[u8]| match line.splitn_str(3, " ").collect::<Vec<_>>()[..] {
        [name, id, other] => Some((BString::from(name), target(id, other)?)),
        _ => None,
    };
    // The first command fails on a branch with no commit, and the second on a detached HEAD.
    let [id, branch] = [&[&b"rev-parse"[..], b"--verify", b"HEAD"][..], &[b"symbolic-ref", b"HEAD"]]
        .map(|arguments| git(directory, arguments).unwrap_or_default());
    let head = target(id.trim(), branch.trim()).map(|target| ("HEAD".into(), target));
    let log = git(
        directory,
        &[b"reflog", b"show", b"--no-show-signature", b"--format=%H %gs", STASH.as_bytes(), b"--"],
    )
    .unwrap_or_default();
    let stash = |line: &[u8]| {
        line.split_once_str(" ").and_then(|(id, text)| Some((ObjectId::from_hex(id).ok()?, text.into())))
    };
    let mut stashes: Vec<_> = log.lines().filter_map(stash).collect();
    stashes.reverse();
    Ok(Refs::new(listed.lines().filter_map(entry).chain(head).collect(), stashes))
}

/// As `GitDir::drop_reflog_entries`.
pub fn drop_reflog_entries(
    directory: &Path,
    name: &[u8],
    mut is_bad: impl FnMut(&[u8]) -> bool,
) -> Result<()> {
    // This fails for a ref that has no log.
    let log = git(
        directory,
        &[b"log", b"-g", b"--no-show-signature", REFLOG_FORMAT, b"--end-of-options", name, b"--"],
    )
    .unwrap_or_default();
    // An entry's number counts from the newest, so the oldest go first.
    for (number, _) in Vec::from_iter(log.lines()).into_iter().enumerate().rev().filter(|it| is_bad(it.1)) {
        let entry = [name, format!("@{{{number}}}").as_bytes()].concat();
        git(directory, &[b"reflog", b"delete", b"--rewrite", b"--", &entry])?;
    }
    Ok(())
}

/// The revisions that the entries of all reflogs name.
pub fn reflog_revisions(directory: &Path) -> Result<BTreeSet<Vec<u8>>> {
    let log = git(directory, &[b"log", b"-g", b"--all", b"--no-show-signature", REFLOG_FORMAT])?;
    Ok(log.lines().flat_map(layout::reflog_revisions).map(Into::into).collect())
}

/// The refs that `list` names, with each table from the first of `directories` that has it.
pub fn read_tables(list: &[u8], directories: &[&Path], hash: gix_hash::Kind) -> Result<Refs> {
    read(link_tables(list, directories, hash)?.path())
}

/// A temporary git directory with the tables of `list`, as for `read_tables`.
pub fn link_tables(list: &[u8], directories: &[&Path], hash: gix_hash::Kind) -> Result<tempfile::TempDir> {
    let copy = tempfile::tempdir()?;
    let top = copy.path();
    ["refs", "reftable", "objects/info"].iter().try_for_each(|it| std::fs::create_dir_all(top.join(it)))?;
    let settings = format!(
        "[core]\nrepositoryformatversion = 1\n[extensions]\nrefstorage = reftable\nobjectformat = {hash}\n"
    );
    let stores: Vec<_> = directories.iter().map(|it| it.join("objects").into_os_string()).collect();
    let alternates = stores.join(OsStr::new("\n"));
    let files = [
        ("HEAD", &b"ref: refs/heads/.invalid\n"[..]),
        ("config", settings.as_bytes()),
        ("reftable/tables.list", list),
        ("objects/info/alternates", alternates.as_bytes()),
    ];
    files.iter().try_for_each(|(name, contents)| std::fs::write(top.join(name), contents))?;
    for name in list.lines().map(OsStr::from_bytes) {
        ensure!(!name.as_bytes().contains(&b'/'), "the list of its tables is not sound");
        let table = directories.iter().map(|it| it.join("reftable").join(name)).find(|it| it.is_file());
        symlink(table.context("a table has gone")?, top.join("reftable").join(name))?;
    }
    Ok(copy)
}

/// Sets or deletes a ref. The caller must have validated `name`.
pub fn set(directory: &Path, name: &BStr, target: Option<Target>, message: Option<&BStr>) -> Result<()> {
    let message: &[u8] = message.filter(|it| !it.is_empty()).map_or(b"cloison", |it| it);
    let log = if name == STASH { b"--create-reflog" as &[u8] } else { b"--no-create-reflog" };
    match target {
        None => git(directory, &[b"update-ref", b"--no-deref", b"-d", b"--", name]),
        Some(Target::Id(id)) => git(
            directory,
            &[b"update-ref", b"--no-deref", log, b"-m", message, b"--", name, id.to_string().as_bytes()],
        ),
        Some(Target::Symbolic(other)) => git(directory, &[b"symbolic-ref", b"--", name, &other]),
    }
    .map(drop)
}
