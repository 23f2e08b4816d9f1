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

// Guessing goes on only while a third of the guesses are right.
const PRICE: usize = 4;
const FOR_A_MISS: usize = 1;
const FOR_A_HIT: usize = 3 * PRICE;
const MIN_CREDIT: usize = 2 * PRICE;
const MAX_CREDIT: usize = 64 * PRICE;

/// Each task has one.
#[derive(Default)]
pub struct Statahead {
    credit: usize,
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
        self.credit =
            MAX_CREDIT.min(self.credit + FOR_A_MISS + usize::from(thread.take_matches()) * FOR_A_HIT);
        if self.credit < MIN_CREDIT {
            return None;
        }
        let (at, path, patterns) = if number == newfstatat {
            let [at, flags] = [arguments[0], arguments[3]].map(|argument| argument as i32);
            (Fd(at), arguments[1], &[Int(at), OneOf, Output, Int(flags)][..])
        } else {
            (Fd::CWD, arguments[0], &[OneOf, Output][..])
        };
        let (generation, limit) = (task.kernel.platform.generation(), self.credit / PRICE);
        self.credit -= PRICE;
        if at != Fd::CWD {
            revoke_others_close(task, at);
        }
        let (paths, count) =
            next_files(task, at, &task.read_c_string(UserAddr(path), MAX_PATH).ok()?, limit)?;
        self.credit -= (count - 1) * PRICE;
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
