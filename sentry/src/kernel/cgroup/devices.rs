//! The programs that decide which devices a group's tasks may open and make.

use super::{Cgroup, Program};
use crate::kernel::prelude::*;
use abi::bpf::*;
use abi::file::{DeviceId, FileKind};

/// As in Linux.
pub(super) const MAX_FILTERS: usize = 64;

#[derive(Clone, Default)]
pub(super) struct Filters {
    pub programs: Vec<Arc<Program>>,
    /// `F_ALLOW_OVERRIDE`, `F_ALLOW_MULTI` or neither. They say what the groups below may attach.
    pub flags: u32,
}

impl Filters {
    fn position(&self, program: &Program) -> Option<usize> {
        self.programs.iter().position(|it| it.id == program.id)
    }
}

impl Cgroup {
    /// Its own programs, and the flags that they were attached with.
    pub fn own_filters(&self) -> (Vec<Arc<Program>>, u32) {
        let Filters { programs, flags } = self.state.lock().devices.clone();
        (programs, flags)
    }

    /// Those of the nearest group that has any, and those that groups above it have attached with `F_ALLOW_MULTI`.
    pub fn effective_filters(self: &Arc<Self>) -> Vec<Arc<Program>> {
        let mut all = Vec::new();
        for (programs, flags) in self.ancestry().map(|group| group.own_filters()) {
            if all.is_empty() || flags == F_ALLOW_MULTI {
                all.extend(programs);
            }
        }
        all
    }

    pub fn attach_filter(
        self: &Arc<Self>,
        program: Arc<Program>,
        flags: u32,
        replaced: Option<Arc<Program>>,
    ) -> SysResult<()> {
        let nearest = self.ancestry().skip(1).map(|it| it.own_filters()).find(|(all, _)| !all.is_empty());
        let filters = &mut self.state.lock().devices;
        if nearest.is_some_and(|(_, above)| above == 0)
            || !filters.programs.is_empty() && filters.flags != flags
        {
            return err(EPERM);
        }
        let replaced = replaced.map(|old| filters.position(&old).or_errno(ENOENT)).transpose()?;
        match (flags, replaced) {
            (F_ALLOW_MULTI, _) if filters.position(&program).is_some_and(|at| Some(at) != replaced) => {
                return err(EINVAL);
            }
            (F_ALLOW_MULTI, Some(index)) => filters.programs[index] = program,
            (F_ALLOW_MULTI, None) if filters.programs.len() >= MAX_FILTERS => return err(E2BIG),
            (F_ALLOW_MULTI, None) => filters.programs.push(program),
            _ => filters.programs = vec![program],
        }
        filters.flags = flags;
        Ok(())
    }

    /// A group's only possible program need not be named.
    pub fn detach_filter(&self, program: Option<&Program>) -> SysResult<()> {
        let filters = &mut self.state.lock().devices;
        let index = match filters.flags {
            F_ALLOW_MULTI => filters.position(program.or_errno(EINVAL)?),
            _ => filters.programs.first().and(Some(0)),
        };
        filters.programs.remove(index.or_errno(ENOENT)?);
        if filters.programs.is_empty() {
            filters.flags = 0;
        }
        Ok(())
    }

    /// `EPERM` unless every program allows this, which is a set of `DEVCG_ACC_*`.
    pub fn check_device(self: &Arc<Self>, kind: FileKind, device: DeviceId, access: u32) -> SysResult<()> {
        let kind = if kind == FileKind::BlockDevice { DEVCG_DEV_BLOCK } else { DEVCG_DEV_CHAR };
        let context =
            DeviceContext { access_type: access << 16 | kind, major: device.major, minor: device.minor };
        if self.effective_filters().iter().all(|program| program.allows(&context)) {
            Ok(())
        } else {
            err(EPERM)
        }
    }
}
