//! Injected calls on the seccomp back end: the Sentry writes host calls into a slot, and the stub makes them.

use super::approver::Cookie;
use super::slots::SlotSet;
use super::{PendingClone, SeccompStub};
use crate::backend::process::{Exited, HostProcess};
use crate::host::{process, store_bytes};
use crate::layout::{self, DATA_SIZE, LOADER_PAGE, MAX_INJECTED_CALLS, Slot, command, event};
use crate::{InjectedCall, stub};
use abi::{errno::*, sysno};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

const CALL_SIZE: usize = 64;
const MAX_LOADER_CALLS: usize = MAX_INJECTED_CALLS + DATA_SIZE / CALL_SIZE;
const _: () = assert!(offset_of!(Slot, calls) + MAX_INJECTED_CALLS * CALL_SIZE == offset_of!(Slot, data));

impl SeccompStub {
    fn write_call(&self, index: usize, injected: &InjectedCall, is_from_loader_page: bool) {
        let [a, b, c, d, e, f] = injected.arguments;
        let words = [injected.number.into(), a, b, c, d, e, f, is_from_loader_page.into()];
        match self.slot().calls.get(index) {
            Some(call) => call.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed)),
            None => {
                store_bytes(&self.slot().data[(index - MAX_INJECTED_CALLS) * CALL_SIZE..], words.as_bytes())
            }
        }
    }

    async fn run_command(&self, process: &HostProcess, command: u8) -> SysResult<u64> {
        let lingers = {
            let mut stub_state = self.stub_state.lock();
            self.flush_buffer(process, &mut stub_state);
            stub_state.buffer.forget(0, usize::MAX);
            self.reply(&mut stub_state, command)
        };
        self.expect_event(process, event::DONE, lingers).await?;
        self.result()
    }

    pub(super) fn result(&self) -> SysResult<u64> {
        Errno::from_register(self.slot().result.load(Relaxed)).map_err(|error| Errno::from_raw(error.raw()))
    }

    fn post_calls(&self, calls: &[InjectedCall]) {
        let mut expected = self.expected.lock();
        expected.replace(calls);
        expected
            .calls()
            .iter()
            .enumerate()
            .for_each(|(index, injected)| self.write_call(index, injected, false));
        self.slot().call_count.store(calls.len() as u32, Relaxed);
    }

    /// Kills the process if the stub reports that it is done without having made every injected call.
    pub(super) async fn check_calls_made(&self, process: &HostProcess) -> Result<(), Exited> {
        let skipped = self.expected.lock().replace(&[]);
        if skipped > 0 { Err(process.kill_for("it skipped an injected call").await) } else { Ok(()) }
    }

    async fn run_calls(&self, process: &HostProcess) -> SysResult<u64> {
        let result = self
            .run_command(process, command::RUN_CALLS)
            .await
            .inspect_err(|_| _ = self.expected.lock().replace(&[]))?;
        self.check_calls_made(process).await?;
        Ok(result)
    }

    pub fn defer(&self, calls: &[InjectedCall]) -> bool {
        let mut stub_state = self.stub_state.lock();
        let fits = stub_state.deferred_calls == 0 && (1..=MAX_INJECTED_CALLS).contains(&calls.len());
        if fits {
            stub_state.deferred_calls = calls.len();
            self.post_calls(calls);
        }
        fits
    }

    /// Has the stub make the deferred calls, then `calls`. Returns the last one's result.
    pub async fn execute(&self, process: &HostProcess, calls: &[InjectedCall]) -> SysResult<u64> {
        let mut result = 0;
        if std::mem::take(&mut self.stub_state.lock().deferred_calls) > 0 {
            self.run_calls(process).await?;
        }
        for batch in calls.chunks(MAX_INJECTED_CALLS) {
            self.post_calls(batch);
            result = self.run_calls(process).await?;
        }
        Ok(result)
    }

    /// Has a stub that has never run guest code make `calls`, and then unmap its loader page. Nothing but the Sentry has
    /// written its slot, so a call needs the approver only if it needs to be given a file.
    pub async fn load(&self, process: &HostProcess, calls: &[InjectedCall]) -> SysResult<()> {
        let (mut calls, mut held_file) = ([calls, &[InjectedCall::unmap(LOADER_PAGE)]].concat(), None);
        for batch in calls.chunks_mut(MAX_LOADER_CALLS) {
            let (inherited_fds, mut to_approve) = (self.expected.lock().inherited_fds.clone(), Vec::new());
            for (index, injected) in batch.iter_mut().enumerate() {
                inherited_fds.apply_to(injected);
                let file = injected.file.as_ref().map(|file| Arc::as_ptr(file).addr());
                let is_from_loader_page =
                    stub::is_loader_call(injected.number) && file.is_none_or(|_| file == held_file);
                if !is_from_loader_page {
                    held_file = file;
                    to_approve.push(injected.clone());
                }
                self.write_call(index, injected, is_from_loader_page);
            }
            self.expected.lock().replace(&to_approve);
            self.slot().call_count.store(batch.len() as u32, Relaxed);
            self.run_calls(process).await?;
        }
        if process::read_memory(process.pid(), LOADER_PAGE.start, &mut [0]) > 0 {
            return Err(process.kill_for("its stub kept the loader page").await.into());
        }
        Ok(())
    }

    /// Gives the zygote the files that have become popular, so that new processes inherit them.
    pub async fn update_inherited_fds(&self, process: &HostProcess) {
        let Some((inherited_fds, calls)) =
            self.expected.lock().inherited_fds.updated(&process.stubs.popularity)
        else {
            return;
        };
        // If it stops half-way, it is unknown which descriptors the zygote holds.
        let inherited_fds = self.execute(process, &calls).await.map(|_| inherited_fds);
        self.expected.lock().inherited_fds = Arc::new(inherited_fds.unwrap_or_default());
    }

    pub async fn compare_exchange(
        &self,
        process: &HostProcess,
        address: u64,
        old: u32,
        new: u32,
    ) -> SysResult<u32> {
        self.execute(process, &[]).await?;
        self.write_call(0, &InjectedCall::new(0, [address, old.into(), new.into(), 0, 0, 0]), false);
        Ok(self.run_command(process, command::EXCHANGE).await? as u32)
    }

    pub async fn spawn(&self, process: &HostProcess, share_memory: bool) -> SysResult<Arc<HostProcess>> {
        // In its handler the stub has signals blocked, so none can restart the clone.
        self.ensure_frame(process).await?;
        let slot_set =
            if share_memory { self.slot_handle.slot_set.clone() } else { SlotSet::new(&process.stubs.slots) };
        let child = Self::new_process(process.stubs, slot_set.take_slot()?, self.globals);
        let (stub, cookie) = (Self::of(&child), Cookie::new(process.stubs)?);

        // A forked child's slot replaces the first that it inherits, and it unmaps the rest.
        let inherited = layout::SLOTS + layout::SLOT_SIZE as u64;
        let sweep = if !share_memory && self.slot_handle.slot_set.has_several() {
            layout::SLOTS_END - inherited
        } else {
            0
        };
        let (address, offset, fd) = (
            stub.slot_handle.address(),
            stub.slot_handle.file_offset(),
            cookie.hidden_in(layout::CHANNEL_FD),
        );
        let (protection, flags) = (stub::SLOT_PROTECTION as u64, stub::SLOT_FLAGS as u64);
        let first_calls = [
            InjectedCall::new(sysno::munmap, [inherited, sweep, 0, 0, fd, 0]),
            InjectedCall::new(
                sysno::mmap,
                [address, layout::SLOT_SIZE as u64, protection, flags, fd, offset],
            ),
        ];
        stub.expected.lock().replace(&first_calls[usize::from(sweep == 0)..]);
        stub.expected.lock().inherited_fds = self.expected.lock().inherited_fds.clone();
        let pending_clone = [address, offset, inherited, sweep, fd];
        self.slot()
            .pending_clone
            .iter()
            .zip(pending_clone)
            .for_each(|(place, word)| place.store(word, Relaxed));
        cookie.assign(&child, 0);

        let claimed_pid =
            self.execute(process, &[InjectedCall::clone_process(share_memory)]).await.inspect_err(|_| {
                // Only the guest says that the clone failed, so a child may exist.
                process.stubs.slots.note_untracked_process();
                child.kill();
            })? as i32;
        if child.pid() == 0 {
            cookie.assign(&child, claimed_pid);
            if !process::kill(claimed_pid, 0) {
                child.kill();
            }
        }
        *stub.pending_clone.lock() =
            Some(PendingClone { _cookie: cookie, parent_slots: self.slot_handle.slot_set.clone() });
        // The child may have been abandoned before its pid was known.
        if child.death().is_some() {
            stub.abandon_clone();
        }
        Ok(child)
    }
}
