//! A process's resource limits.

use crate::config::LimitConfig;
use crate::kernel::prelude::*;
use abi::resource::{Resource, Rlimit, UNLIMITED};

/// `fs.nr_open`
const MAX_OPEN_FILES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Limits([Rlimit; Resource::ALL.len()]);

impl Default for Limits {
    fn default() -> Self {
        Self(Resource::ALL.map(|resource| {
            let (soft, hard) = match resource {
                Resource::Stack => (8 << 20, UNLIMITED),
                Resource::Core => (0, UNLIMITED),
                Resource::OpenFiles => (MAX_OPEN_FILES / 16, MAX_OPEN_FILES),
                Resource::LockedMemory => (8 << 20, 8 << 20),
                Resource::PendingSignals => (32_000, 32_000),
                Resource::MessageQueues => (819_200, 819_200),
                Resource::Nice | Resource::RealtimePriority => (0, 0),
                _ => (UNLIMITED, UNLIMITED),
            };
            Rlimit { soft, hard }
        }))
    }
}

impl Limits {
    /// The limits that cloison was started with, except a descriptor limit above the Sentry's default: some programs
    /// close every number below that limit.
    pub fn inherited(callers: &[LimitConfig]) -> Self {
        let mut limits = Self::default();
        for &LimitConfig { resource, soft, hard } in callers {
            let Some(own) = limits.0.get_mut(resource as usize) else { continue };
            *own = match resource == Resource::OpenFiles as u32 {
                true => Rlimit { soft: soft.min(own.soft), hard: hard.min(own.hard) },
                false => Rlimit { soft, hard },
            };
        }
        limits
    }

    pub fn get(&self, resource: Resource) -> Rlimit {
        self.0[resource as usize]
    }

    pub fn set(&mut self, resource: Resource, limit: Rlimit, may_raise: bool) -> SysResult<()> {
        if limit.soft > limit.hard {
            return err(EINVAL);
        }
        if limit.hard > self.get(resource).hard && !may_raise
            || resource == Resource::OpenFiles && limit.hard > MAX_OPEN_FILES
        {
            return err(EPERM);
        }
        self.0[resource as usize] = limit;
        Ok(())
    }
}
