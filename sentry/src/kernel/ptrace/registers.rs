//! Reading and changing a stopped tracee's registers.

use crate::arch::user_regs::{RegisterSet, UserRegs};
use crate::kernel::prelude::*;
use platform::FpState;
use zerocopy::IntoBytes;

impl Task {
    pub fn user_regs(&self) -> UserRegs {
        let context = *self.context.lock();
        let tracing = self.tracing.lock();
        UserRegs::new(context, tracing.syscall, tracing.debug_registers)
    }

    pub fn set_user_regs(&self, new: UserRegs) {
        *self.context.lock() = new.context;
        let mut tracing = self.tracing.lock();
        (tracing.syscall, tracing.debug_registers) = (new.syscall, new.debug);
    }

    pub async fn registers_of(&self, tracee: &Arc<Task>, set: RegisterSet) -> SysResult<Vec<u8>> {
        if set == RegisterSet::General {
            return Ok(tracee.user_regs().general().as_bytes().into());
        }
        let runner = tracee.clone();
        let mut xsave = self
            .add_task_work(tracee, async move { runner.thread()?.fp_state().await })
            .wait(self)
            .await?
            .to_area();
        xsave.truncate(set.size());
        Ok(xsave)
    }

    /// `bytes` are the start of the set, in whole words.
    pub async fn set_registers_of(
        &self,
        tracee: &Arc<Task>,
        set: RegisterSet,
        bytes: Vec<u8>,
    ) -> SysResult<()> {
        if set == RegisterSet::General {
            let words = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
            return tracee.user_regs().with_general(0, words).map(|new| tracee.set_user_regs(new));
        }
        if bytes.len() < FpState::LEGACY_SIZE {
            return err(EINVAL);
        }
        let runner = tracee.clone();
        let work = async move {
            let thread = runner.thread()?;
            thread.set_fp_state(&thread.fp_state().await?.with_area(&bytes)?).await
        };
        self.add_task_work(tracee, work).wait(self).await
    }
}
