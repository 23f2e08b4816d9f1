//! The modification times that applied files get, so that make and similar tools build what is stale and nothing else.
//!
//! A file keeps the guest's time, which is right unless the host has since built something from the old version: that
//! output would be newer than its edited source. So a source gets the present time if that may have happened. An output
//! never does, since it would then be newer than a source that the host has edited. Only the build's rules say which a
//! file is, so where the host has written files and has such rules, a line says that this was a guess.

use super::changes::{Change, Changes};
use super::tree::{Entry, Tree, ancestors, split};
use abi::file::FileKind;
use gofer::rules::{Effect, PathRule, PathRules, Pattern};
use rustix::fs::StatVfsMountFlags;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// How many of the workspace's entries are looked at for a later write.
const MAX_ENTRIES: usize = 2000;
const MAX_IGNORE_FILE: u64 = 1 << 20;
/// How many bytes git searches for a NUL to tell a binary file from text.
const TEXT_SAMPLE: u64 = 8000;

/// What make and Ninja read. Other tools keep their output where a `.gitignore` covers it, or go by contents.
const BUILD_RULES: [&str; 5] = ["GNUmakefile", "makefile", "Makefile", "build.ninja", "CMakeLists.txt"];

pub type Time = (i64, u32);

fn rooted(path: &[u8]) -> PathBuf {
    Path::new("/").join(OsStr::from_bytes(path))
}

fn read_start(tree: &Tree, path: &[u8], entry: &Entry, limit: u64) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    tree.reader(path, entry)?.take(limit).read_to_end(&mut start).and(Ok(start))
}

/// What the host's .gitignore files in these directories say.
fn ignore_rules(host: &Tree, directories: &BTreeSet<&[u8]>) -> PathRules {
    let mut rules = PathRules::default();
    for directory in directories {
        let path =
            [*directory, if directory.is_empty() { &b".gitignore"[..] } else { b"/.gitignore" }].concat();
        let Ok(Some(entry)) = host.entry(&path) else { continue };
        let text =
            (entry.kind() == FileKind::Regular).then(|| read_start(host, &path, &entry, MAX_IGNORE_FILE));
        let text = text.and_then(Result::ok).unwrap_or_default();
        for line in String::from_utf8_lossy(&text).lines().filter(|line| !line.starts_with('#')) {
            let pattern = line.parse::<Pattern>().map(|pattern| pattern.below(&rooted(directory)));
            rules.0.extend(pattern.map(|pattern| PathRule {
                effect: Effect::Protect,
                pattern,
                label: String::new(),
            }));
        }
    }
    rules
}

/// The latest time up to `now` of a file in or below these directories, nearest first, and whether all were seen.
fn latest_write(
    Changes { host, layer, .. }: &Changes,
    directories: BTreeSet<&[u8]>,
    now: Time,
) -> (Time, bool) {
    let mut pending: VecDeque<_> = directories.iter().rev().map(|it| it.to_vec()).collect();
    let (mut latest, mut budget) = ((i64::MIN, 0), MAX_ENTRIES);
    while let Some(directory) = pending.pop_front() {
        for (path, entry) in host.list_some(&directory, budget).unwrap_or_default() {
            budget -= 1;
            if entry.kind() != FileKind::Directory {
                // An earlier attempt may have written it.
                let time = entry.stamp.modified;
                let is_applied =
                    || layer.entry(&path).is_ok_and(|it| it.is_some_and(|it| it.stamp.modified == time));
                let is_temporary = split(&path).1.starts_with(super::TEMPORARY_PREFIX.as_bytes());
                if latest < time && time <= now && !is_temporary && !is_applied() {
                    latest = time;
                }
            } else if split(&path).1 != b".git" && !directories.contains(&path[..]) {
                pending.push_back(path);
            }
        }
        if budget == 0 {
            return (latest, false);
        }
    }
    (latest, true)
}

impl Changes {
    /// The new times for those files of `written` that must not keep the guest's.
    pub(super) fn new_times<'a>(&self, written: &[(&'a Change, Entry)]) -> BTreeMap<&'a [u8], Time> {
        let mount = self.host.directory(b"").and_then(rustix::fs::fstatvfs);
        let hides_reads = !mount.is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOATIME));
        // Nothing was built from a file that is new, or that nobody has read.
        let was_read =
            |change: &Change| change.old.is_some_and(|old| hides_reads || old.accessed > old.stamp.modified);
        let mut files: Vec<_> = written.iter().filter(|(_, new)| new.kind() == FileKind::Regular).collect();
        files.retain(|(change, _)| super::git::dot_git_of(&change.path).is_none());
        files.sort_by_key(|(_, new)| new.stamp.modified);
        if !files.iter().any(|(change, _)| was_read(change)) {
            return BTreeMap::new();
        }
        let above = |change: &&'a Change| ancestors(&change.path).chain([&b""[..]]);
        let ignored = ignore_rules(&self.host, &files.iter().flat_map(|(change, _)| above(change)).collect());
        let is_output = |(Change { path, .. }, new): &&(&Change, Entry)| {
            ignored.locate(&rooted(path), FileKind::Regular).protected.is_some()
                || read_start(&self.layer, path, new, TEXT_SAMPLE).is_ok_and(|start| start.contains(&0))
        };
        let sources: Vec<_> = files.iter().filter(|it| was_read(it.0) && !is_output(it)).collect();
        let clock = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
        let mut now = (clock.tv_sec, clock.tv_nsec as u32);
        let replaced = || files.iter().filter(|it| was_read(it.0));
        let directories: BTreeSet<_> = replaced().flat_map(|it| above(&it.0)).collect();
        let has_rules = |directory: &&[u8]| {
            let path = |name: &str| {
                [*directory, if directory.is_empty() { b"" } else { b"/" }, name.as_bytes()].concat()
            };
            BUILD_RULES.iter().any(|name| matches!(self.host.entry(&path(name)), Ok(Some(_))))
        };
        let (latest, is_sure) = latest_write(self, directories.clone(), now);
        if let Some((change, _)) = replaced().find(|(_, new)| latest > new.stamp.changed)
            && directories.iter().any(has_rules)
        {
            log::warn!(
                "files were written on the host after the sandbox wrote {}, so times cannot tell make what is stale: run `make -B` once",
                super::patch::quote("", &change.path)
            );
        }
        // If host and guest had both built after an edit, their outputs would be in conflict.
        let built = || files.iter().rev().find(|it| is_output(it)).map(|(_, new)| new.stamp.modified);
        let guest_built = if is_sure { None } else { built() };
        let may_be_used =
            |new: &Entry| latest > new.stamp.changed || !is_sure && guest_built < Some(new.stamp.modified);

        // Every source after the first that gets a new time gets one too, so that they keep their order.
        let (mut times, mut last) = (BTreeMap::new(), None);
        for (change, new) in sources.into_iter().skip_while(|(_, new)| !may_be_used(new)) {
            if last.replace(new.stamp.modified).is_some_and(|last| last != new.stamp.modified) {
                now = if now.1 == 999_999_999 { (now.0 + 1, 0) } else { (now.0, now.1 + 1) };
            }
            times.insert(&change.path[..], now);
        }
        times
    }
}
