//! Replies for realpath(3), which calls readlink(2) on each prefix of a path. Compilers and module loaders do that for
//! every place where a file might be, so the same few directories come again and again.
//!
//! Only the names are remembered. They are looked up afresh each time that a stub is given replies about them.

use crate::kernel::prelude::*;
use crate::vfs::Walk;
use abi::file::{OpenFlags, ResolveFlags};
use abi::sysno::{openat, readlink};
use platform::Pattern::{AncestorOf, Any, DescendantOf, Is, Without};
use platform::runtime::Instant;
use platform::{CachedReplies, CachedReply, Thread};
use std::collections::VecDeque;
use std::time::Duration;

const MAX_DIRECTORIES: usize = 6;
const MAX_PATH: usize = 256;
/// Lookups that take longer have gone to the gofer, and would cost more than they save.
const MAX_LOOKUP_TIME: Duration = Duration::from_micros(50);
const CHANGING: OpenFlags =
    OpenFlags::ACCESS_MODE.union(OpenFlags::CREAT).union(OpenFlags::TRUNC).union(OpenFlags::TMPFILE);

/// The directories in which a task has lately found no link, oldest first.
#[derive(Default)]
pub struct Realpaths(VecDeque<Directory>);

struct Directory {
    path: Vec<u8>,
    /// The last name that was missing from it.
    missing: Option<Vec<u8>>,
}

fn is_within(path: &[u8], directory: &[u8]) -> bool {
    path.strip_prefix(directory).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
}

impl Realpaths {
    /// For a readlink(2) that found no link: no file at all if `is_missing`.
    pub fn after_readlink(&mut self, task: &Task, thread: &Thread, arguments: &[u64; 6], is_missing: bool) {
        let Ok(path) = task.read_c_string(UserAddr(arguments[0]), MAX_PATH) else { return };
        let Some(size @ 1..) = i32::try_from(arguments[2]).ok().filter(|_| path.starts_with(b"/")) else {
            return;
        };
        let is_repeated = self.0.iter().any(|directory| is_within(&directory.path, &path));
        self.remember(&path, is_missing);
        if is_repeated || is_missing {
            self.cache_replies(task, thread, size as u32);
        }
    }

    fn remember(&mut self, path: &[u8], is_missing: bool) {
        let Some(slash @ 1..) = path.iter().rposition(|byte| *byte == b'/') else { return };
        let (parent, name) = (&path[..slash], &path[slash + 1..]);
        if !is_missing && self.0.iter().any(|directory| is_within(&directory.path, parent)) {
            return;
        }
        self.0.retain(|it| it.path != parent && (it.missing.is_some() || !is_within(parent, &it.path)));
        if self.0.len() == MAX_DIRECTORIES {
            self.0.pop_front();
        }
        self.0.push_back(Directory { path: parent.into(), missing: is_missing.then(|| name.into()) });
    }

    fn cache_replies(&mut self, task: &Task, thread: &Thread, size: u32) {
        let (generation, deadline) = (task.kernel.platform.generation(), Instant::after(MAX_LOOKUP_TIME));
        let (mut present, mut absent) = (Vec::new(), Vec::new());
        self.0.retain(|Directory { path, missing }| {
            let walk = || Walk::to_directory(task, Fd::CWD, path, ResolveFlags::NO_SYMLINKS).ok();
            let walk = (Instant::now() < deadline).then(walk).flatten();
            let Some(walk) = walk.filter(|walk| walk.mount().fs().is_stored()) else { return false };
            present.extend(path.iter().chain(b"\0"));
            if let Some(name) = missing.as_ref().filter(move |name| walk.lacks(name)) {
                absent.extend(path.iter().chain(b"/").chain(name).chain(b"\0"));
            }
            true
        });
        let (present_at, absent_at) = (0, present.len() as u32 + 1);
        let reply = |number, arguments, error: Errno| CachedReply { number, arguments, result: -error.raw() };
        let patterns: [&[_]; 3] = [
            &[AncestorOf(present_at)],
            &[DescendantOf(absent_at), Any, Is(size)],
            &[Any, DescendantOf(absent_at), Without(CHANGING.bits())],
        ];
        let replies = [
            reply(readlink, patterns[0], EINVAL),
            reply(readlink, patterns[1], ENOENT),
            reply(openat, patterns[2], ENOENT),
        ];
        // `EMFILE` comes before `ENOENT`.
        let count = if task.files().check_free_slot(task).is_ok() { 3 } else { 2 };
        let paths = &[&present[..], b"\0", &absent, b"\0"].concat();
        thread.cache_replies(&CachedReplies { paths, ..CachedReplies::new(generation, &replies[..count]) });
    }
}
