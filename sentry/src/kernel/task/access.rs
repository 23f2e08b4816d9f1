//! Access to guest memory beyond the copies that `UserCopy` makes.

use crate::kernel::prelude::*;
use crate::mm::MemoryManager;
use zerocopy::{Immutable, IntoBytes};

impl Task {
    /// Like `write`, but every thread sees the value at once.
    pub fn publish<T: IntoBytes + Immutable>(&self, pointer: UserPtr<T>, value: &T) -> SysResult<()> {
        let written = self.with_space(|thread, _| thread.write(pointer.addr().0, value.as_bytes()));
        if written == Some(size_of::<T>()) { Ok(()) } else { err(EFAULT) }
    }

    /// Reads the memory of a task that need not be the caller, as much as is readable.
    pub fn read_remotely(&self, address: UserAddr, bytes: &mut [u8]) -> usize {
        self.with_space(|thread, _| thread.read(address.0, bytes)).unwrap_or(0)
    }

    /// Writes some of `bytes` to `memory`, in which `target` lives, and says how much. `EIO` if it can write none.
    pub async fn force_write(
        &self,
        target: &Arc<Task>,
        memory: Arc<MemoryManager>,
        address: u64,
        bytes: Vec<u8>,
    ) -> SysResult<usize> {
        let runner = target.clone();
        let work = async move {
            // It may have executed a program since.
            if !Arc::ptr_eq(&runner.memory()?, &memory) {
                return err(EIO);
            }
            match runner.thread()?.write(address, &bytes) {
                0 => memory.overwrite(&*runner, address, &bytes).await,
                count => Ok(count),
            }
        };
        self.add_task_work(target, work).wait(self).await.or_errno(EIO)
    }
}
