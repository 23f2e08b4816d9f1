//! Mapping a file again, once its `backing` has become another.

use super::{Area, Backing, Memory, Traits};
use crate::prelude::*;
use crate::vfs::InodeId;
use abi::memory::Protection;
use platform::{Mapping, Order};

/// Whether the area shows the file as it is, and has no page of its own.
fn shows(area: &Area, id: InodeId) -> bool {
    let is_plain = area.traits.contains(Traits::UNWRITTEN)
        && !area.traits.contains(Traits::PATCHABLE)
        && !area.protection.contains(Protection::EXEC);
    (area.is_shared() || is_plain)
        && area
            .file
            .as_ref()
            .is_some_and(|it| !it.file.flags().writable() && it.file.location.inode().id() == id)
}

impl Memory {
    /// It is work for `task`, which lives here.
    async fn renew(&self, task: &Task, id: InodeId) -> SysResult<()> {
        let _changing = self.changing.lock().await;
        let mut orders = Vec::new();
        for (range, area) in self.state.read().map.all().filter(|(_, area)| shows(area, id)) {
            let Some(mapped) = &area.file else { continue };
            let Backing::Host { fd, .. } = mapped.file.ops().backing(false)? else { continue };
            let file = Some((fd, mapped.offset_of(range.start)));
            orders.push(Order::map(
                range,
                Mapping { shared: area.is_shared(), file, ..Mapping::anonymous(area.protection) },
            ));
        }
        orders.push(Order::release_file());
        task.execute(&orders).await
    }
}

impl Task {
    /// Has every thread that maps this file do so again, before it runs any more of its code.
    pub fn renew_mappings(&self, id: InodeId) {
        let tasks: Vec<_> = self.kernel.tasks.lock().tasks().cloned().collect();
        for runner in tasks {
            if runner
                .memory()
                .is_ok_and(|memory| memory.state.read().map.all().any(|(_, area)| shows(area, id)))
            {
                let own = runner.clone();
                self.ask(&runner, async move { own.memory()?.renew(&own, id).await });
            }
        }
    }
}
