//! Having a stub make host calls.

use super::approver::Cookie;
use super::slots::Bench;
use super::{Birth, Link, slots};
use crate::host::process;
use crate::process::{Gone, HostProcess};
use crate::stub::layout::{self, MAX_ORDERS, command, event};
use crate::{Order, stub};
use abi::{errno::*, sysno};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

impl Link {
    fn write_order(&self, index: usize, order: &Order) {
        let words = std::iter::once(order.number.into()).chain(order.arguments);
        self.slot().orders[index].iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    }

    async fn obey(&self, process: &HostProcess, command: u8) -> SysResult<u64> {
        let lingers = {
            let mut known = self.known.lock();
            self.flush_cargo(process, &mut known);
            known.cargo.forget(0, usize::MAX);
            self.reply(&mut known, command)
        };
        self.expect_event(process, event::DONE, lingers).await?;
        self.result()
    }

    pub(super) fn result(&self) -> SysResult<u64> {
        Errno::from_register(self.slot().result.load(Relaxed)).map_err(|error| Errno::from_raw(error.raw()))
    }

    fn post_orders(&self, orders: &[Order]) {
        let mut expected = self.expected.lock();
        expected.replace(orders);
        expected.orders().iter().enumerate().for_each(|(index, order)| self.write_order(index, order));
        self.slot().order_count.store(orders.len() as u32, Relaxed);
    }

    /// For when the stub claims to have carried out every order.
    pub(super) async fn close_orders(&self, process: &HostProcess) -> Result<(), Gone> {
        let skipped = self.expected.lock().replace(&[]);
        if skipped > 0 { Err(process.condemn("it skipped an order").await) } else { Ok(()) }
    }

    async fn run_orders(&self, process: &HostProcess) -> SysResult<u64> {
        let result = self
            .obey(process, command::RUN_ORDERS)
            .await
            .inspect_err(|_| _ = self.expected.lock().replace(&[]))?;
        self.close_orders(process).await?;
        Ok(result)
    }

    pub fn defer(&self, orders: &[Order]) -> bool {
        let mut known = self.known.lock();
        let fits = known.deferred_orders == 0 && (1..=MAX_ORDERS).contains(&orders.len());
        if fits {
            known.deferred_orders = orders.len();
            self.post_orders(orders);
        }
        fits
    }

    /// Carries out the deferred orders, then these. Returns the last one's result.
    pub async fn execute(&self, process: &HostProcess, orders: &[Order]) -> SysResult<u64> {
        let mut result = 0;
        if std::mem::take(&mut self.known.lock().deferred_orders) > 0 {
            self.run_orders(process).await?;
        }
        for batch in orders.chunks(MAX_ORDERS) {
            self.post_orders(batch);
            result = self.run_orders(process).await?;
        }
        Ok(result)
    }

    /// For the process that all programs start from.
    pub async fn restock(&self, process: &HostProcess) {
        let Some((shelf, orders)) = self.expected.lock().shelf.restocked() else { return };
        // If it stops half-way, nobody knows what is on the shelf.
        let shelf = self.execute(process, &orders).await.map(|_| shelf);
        self.expected.lock().shelf = Arc::new(shelf.unwrap_or_default());
    }

    pub async fn compare_exchange(
        &self,
        process: &HostProcess,
        address: u64,
        old: u32,
        new: u32,
    ) -> SysResult<u32> {
        self.execute(process, &[]).await?;
        self.write_order(0, &Order::new(0, [address, old.into(), new.into(), 0, 0, 0]));
        Ok(self.obey(process, command::EXCHANGE).await? as u32)
    }

    pub async fn spawn(&self, process: &HostProcess, share_memory: bool) -> SysResult<Arc<HostProcess>> {
        // In its handler the stub has signals blocked, so none can restart the clone.
        self.ensure_frame(process).await?;
        let bench = if share_memory { self.seat.bench.clone() } else { Bench::new(self.seat.bench.memory) };
        let child = Self::new_process(bench.take_seat()?, self.globals);
        let (link, cookie) = (Self::of(&child), Cookie::new()?);

        // A forked child's slot replaces the first that it inherits, and it unmaps the rest.
        let inherited = layout::SLOTS + layout::SLOT_SIZE as u64;
        let sweep =
            if !share_memory && self.seat.bench.has_several() { layout::SLOTS_END - inherited } else { 0 };
        let (address, offset, fd) =
            (link.seat.address(), link.seat.file_offset(), cookie.hidden_in(layout::LINK_FD));
        let (protection, flags) = (stub::SLOT_PROTECTION as u64, stub::SLOT_FLAGS as u64);
        let first_calls = [
            Order::new(sysno::munmap, [inherited, sweep, 0, 0, fd, 0]),
            Order::new(sysno::mmap, [address, layout::SLOT_SIZE as u64, protection, flags, fd, offset]),
        ];
        link.expected.lock().replace(&first_calls[usize::from(sweep == 0)..]);
        link.expected.lock().shelf = self.expected.lock().shelf.clone();
        let birth = [address, offset, inherited, sweep, fd];
        self.slot().birth.iter().zip(birth).for_each(|(place, word)| place.store(word, Relaxed));
        cookie.assign(&child, 0);

        let claimed_pid =
            self.execute(process, &[Order::clone_process(share_memory)]).await.inspect_err(|_| {
                // That the clone failed is only the guest's word.
                slots::suspect_stranger();
                child.kill();
            })? as i32;
        if child.pid() == 0 {
            cookie.assign(&child, claimed_pid);
            if !process::kill(claimed_pid, 0) {
                child.kill();
            }
        }
        *link.birth.lock() = Some(Birth { _cookie: cookie, _parent_bench: self.seat.bench.clone() });
        // It may have been given up before there was a birth to find.
        if child.death().is_some() {
            link.give_up_unknown();
        }
        Ok(child)
    }
}
