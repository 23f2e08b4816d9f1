//! Starts the first stub, which becomes the zygote. This runs before there are workers.

use super::SeccompStub;
use super::slots::SlotSet;
use crate::backend::process::HostProcess;
use crate::host::SharedMemory;
use crate::host::notify::Listener;
use crate::host::process::{self, Change};
use crate::stub::{self, Image};
use crate::{Backend, layout};
use abi::errno::*;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};
use rustix::thread::futex;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// Sets up slot 0, which the zygote maps at startup.
pub fn prepare_first(stubs: &'static crate::backend::Stubs, image: &Image) -> SysResult<Arc<HostProcess>> {
    Ok(SeccompStub::new_process(stubs, SlotSet::new(&stubs.slots).take_slot()?, image.globals))
}

/// Waits for the stub to report, and takes the listener that it holds. An injected call must then close the stub's
/// copy.
pub fn adopt_first(first: &HostProcess, image: &Image, shared: &SharedMemory) -> Result<Listener, String> {
    let (slot, pid) = (SeccompStub::of(first).slot(), first.pid());
    let bitmap: &layout::RequestBitmap = shared.view(0);
    loop {
        bitmap.asleep.store(1, std::sync::atomic::Ordering::SeqCst);
        if slot.state.load(Acquire) != layout::state::REPLY {
            break;
        }
        let timeout = futex::Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
        let _ = futex::wait(&bitmap.asleep, futex::Flags::empty(), 1, Some(&timeout));
        if let Some((_, Change::Died(death))) = process::wait(pid, false) {
            return Err(stub::explain_death(death, Backend::Seccomp));
        }
    }
    image.use_host_clocks(slot.result.load(Relaxed))?;
    let take_listener = || -> SysResult<_> {
        let handle = rustix::process::pidfd_open(Pid::from_raw(pid).ok_or(ESRCH)?, PidfdFlags::empty())?;
        Ok(rustix::process::pidfd_getfd(handle, layout::FILE_FD, PidfdGetfdFlags::empty())?)
    };
    take_listener().map(Listener::new).map_err(crate::options::unreachable_guest)
}
