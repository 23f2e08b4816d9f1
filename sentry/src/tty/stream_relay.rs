//! The master of a restored console that has no terminal outside. It relays to plain streams, or to nothing.

use super::console::RELAYED;
use super::ends::Master;
use crate::base::{Notify, with_scratch};
use crate::kernel::prelude::*;
use crate::vfs::File;
use abi::{file::IoFlags, poll::Events};

pub struct StreamRelay {
    task: Arc<Task>,
    master: Master,
    /// Without it no key comes, and a read goes on waiting.
    input: Option<Arc<File>>,
    /// Without it output is discarded.
    output: Option<Arc<File>>,
}

impl StreamRelay {
    /// It runs until the terminal has neither a session nor an open slave, so it hangs up nobody.
    pub fn start(task: Arc<Task>, master: Master, input: Option<Arc<File>>, output: Option<Arc<File>>) {
        platform::runtime::spawn(Self { task, master, input, output }.run());
    }

    async fn run(mut self) {
        let (notify, terminal) = (Arc::new(Notify::default()), self.master.0.clone());
        let mut _watch = terminal.master_queue.watch(Events::IN | Events::OUT | RELAYED, notify.clone());
        for (file, events) in [(&self.input, Events::IN), (&self.output, Events::OUT)] {
            _watch = _watch.and(
                file.as_ref().map(|it| it.watch(&*self.task, events, notify.clone())).unwrap_or_default(),
            );
        }
        loop {
            self.relay_input();
            let (is_drained, has_slaves) = (self.relay_output(), terminal.state.lock().open_slaves > 0);
            if is_drained && !has_slaves && terminal.session_id().is_none() {
                return;
            }
            notify.notified().await;
        }
    }

    fn relay_input(&mut self) {
        let terminal = &self.master.0;
        while let Some(input) = &self.input {
            let room @ 1.. = terminal.state.lock().line.receive_room() else { return };
            let read = with_scratch(room, |keys| {
                let count = input.try_read(&*self.task, None, &mut &mut *keys)?;
                terminal.update(|state| state.line.receive_input(&keys[..count]));
                Ok(count)
            });
            match read {
                Ok(1..) => {}
                Err(EAGAIN) => return,
                Ok(0) | Err(_) => {
                    terminal.end_input();
                    self.input = None;
                }
            }
        }
    }

    /// False if some has to wait.
    fn relay_output(&self) -> bool {
        let terminal = &self.master.0;
        loop {
            // A copy, since no file may be written under the terminal's lock.
            let bytes = terminal.state.lock().line.output.front().to_vec();
            if bytes.is_empty() {
                return true;
            }
            let write =
                |file: &Arc<File>| file.try_write(&*self.task, None, &mut &bytes[..], IoFlags::empty());
            let count = match self.output.as_ref().map(write) {
                Some(Ok(count @ 1..)) => count,
                Some(Err(EAGAIN)) => return false,
                _ => bytes.len(),
            };
            terminal.update(|state| state.line.output.consume(count.min(state.line.output.available())));
            terminal.master_queue.notify(RELAYED);
        }
    }
}
