//! What a sandbox's own processes hold on the host.

use crate::harness::*;

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// Anonymous and shared memory of the supervisor, the Sentry and the gofers.
    pub kibibytes: u64,
    pub descriptors: usize,
    pub stubs: usize,
}

impl Footprint {
    pub fn of(sandbox: &Running) -> Self {
        Self::of_supervisor(sandbox.child.id())
    }

    pub fn of_supervisor(supervisor: u32) -> Self {
        let jailed = children_of(supervisor);
        let own = || jailed.iter().copied().chain([supervisor]);
        let field = |pid, name| status_field(pid, name).map_or(0, |size| size.parse::<u64>().unwrap());
        Self {
            kibibytes: own().map(|pid| field(pid, "RssAnon") + field(pid, "RssShmem")).sum(),
            descriptors: own().map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()).sum(),
            stubs: jailed.iter().map(|pid| children_of(*pid).len()).sum(),
        }
    }

    /// The slack is for what comes and goes: caches, the allocator's spare memory, workers and stubs made ahead.
    #[track_caller]
    pub fn assert_near(self, earlier: Self, spare_mebibytes: u64) {
        assert!(
            self.kibibytes <= earlier.kibibytes + (spare_mebibytes << 10)
                && self.descriptors <= earlier.descriptors + 64
                && self.stubs <= earlier.stubs + 4,
            "{earlier:?} grew to {self:?}"
        );
    }
}
