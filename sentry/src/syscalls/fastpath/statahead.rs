//! Replies for a program that calls stat(2) on the files of a directory in order, as `git status` and `du` do.

use super::readahead::revoke_others_close;
use crate::kernel::prelude::*;
use crate::syscalls::files::stat_of;
use crate::vfs::Walk;
use abi::file::{FileKind, ResolveFlags, Stat};
use abi::sysno::newfstatat;
use platform::Pattern::{Int, OneOf, Output};
use platform::{CachedReplies, CachedReply, PathOutputs, Thread};
use zerocopy::IntoBytes;

const MAX_PATH: usize = 255;

// A stat that the stub answers earns credit, and guessing spends it. A program whose calls cannot be guessed pays for an
// attempt only once in some thirty calls.
const FOR_A_MISS: isize = 1;
const FOR_A_HIT: isize = 16;
const ATTEMPT_PRICE: isize = 24;
const FILE_PRICE: isize = 4;
const MAX_CREDIT: isize = 256;
const MIN_FILES: usize = 4;

/// Each task has one.
#[derive(Default)]
pub struct Statahead {
    credit: isize,
    has_guessed: bool,
}

impl Statahead {
    /// For a stat(2), lstat(2) or fstatat(2) that has succeeded straight after another.
    pub fn after_stat(
        &mut self,
        task: &Task,
        thread: &Thread,
        number: u32,
        arguments: &[u64; 6],
    ) -> Option<()> {
        let hits = if std::mem::take(&mut self.has_guessed) { thread.take_matches() } else { 0 };
        self.credit = MAX_CREDIT.min(self.credit + FOR_A_MISS + isize::from(hits) * FOR_A_HIT);
        let limit = usize::try_from(self.credit.div_euclid(FILE_PRICE)).ok()?.max(MIN_FILES);
        self.credit -= ATTEMPT_PRICE;
        let (at, path, patterns) = if number == newfstatat {
            let [at, flags] = [arguments[0], arguments[3]].map(|argument| argument as i32);
            (Fd(at), arguments[1], &[Int(at), OneOf, Output, Int(flags)][..])
        } else {
            (Fd::CWD, arguments[0], &[OneOf, Output][..])
        };
        let generation = task.kernel.platform.generation();
        if at != Fd::CWD {
            revoke_others_close(task, at);
        }
        let (paths, count) =
            next_files(task, at, &task.read_c_string(UserAddr(path), MAX_PATH).ok()?, limit)?;
        (self.credit, self.has_guessed) = (self.credit - count as isize * FILE_PRICE, true);
        let replies = [CachedReply { number, arguments: patterns, result: 0 }];
        thread.cache_replies(&CachedReplies {
            output: Stat::default().as_bytes(),
            paths: &paths.finish(),
            ..CachedReplies::new(generation, &replies)
        });
        Some(())
    }
}

/// The regular files that follow `path` in its directory, and how many they are: from 1 to `limit`. The flags of a call
/// make no difference for those.
fn next_files(task: &Task, at: Fd, path: &[u8], limit: usize) -> Option<(PathOutputs, usize)> {
    let (directory, name) = path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |at| at + 1));
    // What a link in /proc leads to can change with no end of the generation.
    let walk = Walk::to_directory(task, at, directory, ResolveFlags::NO_MAGICLINKS)
        .ok()
        .filter(|_| !name.is_empty())?;
    let listing = walk.inode().as_directory()?.cached_listing()?;
    let following = &listing[listing.partition_point(|entry| *entry.name <= *name)..];
    let mut paths = PathOutputs::default();
    let mut add = |name: &[u8]| {
        let is_plain = |file: &Walk| file.inode().kind() == FileKind::Regular && !file.is_mount_root();
        let attributes = walk.entry(name).ok().filter(is_plain)?.inode().cached_attributes()?;
        paths.push(directory, name, stat_of(task, attributes).as_bytes()).then_some(())
    };
    let count = following.iter().take(limit).map_while(|entry| add(&entry.name)).count();
    (count > 0).then_some((paths, count))
}
