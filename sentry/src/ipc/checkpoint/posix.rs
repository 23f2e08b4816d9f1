//! The records of POSIX message queues.

use super::charge;
use crate::checkpoint::*;
use crate::ipc::queue::{Notice, Queue, State, Subscriber};
use crate::ipc::queue_fs::{MAX_MESSAGES, MAX_SIZE, MESSAGE_COST, QueueFs, check_name};
use crate::prelude::*;
use crate::vfs::{AttributesRecord, RestoreSignalTarget};
use abi::signal::Signal;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Serialize, Deserialize)]
pub struct FsRecord {
    attributes: AttributesRecord,
    next_ino: u64,
    queues: Vec<(ByteBuf, Ref)>,
}

impl Save for QueueFs {
    const KIND: &'static str = "mqueue_fs";
    type Record = FsRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let queues =
            self.queues.lock().iter().map(|(name, it)| (name.clone().into(), saver.object(it))).collect();
        Ok(FsRecord { attributes: self.attributes.into(), next_ino: self.next_number.load(Relaxed), queues })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let queue = |(name, queue): (ByteBuf, Ref)| {
            check(check_name(&name).is_ok(), "a message queue's name is not valid")?;
            Ok((name.into_vec(), loader.object(queue)?))
        };
        let queues = Mutex::new(record.queues.into_iter().map(queue).collect::<Result<_>>()?);
        let (attributes, budget) = (record.attributes.restore()?, loader.context.get());
        let next_number = record.next_ino.into();
        Ok(Arc::new_cyclic(|own| Self { own: own.clone(), attributes, budget, next_number, queues }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct QueueRecord {
    attributes: AttributesRecord,
    maxmsg: u64,
    msgsize: u64,
    creator: Uid,
    /// Each with its priority, oldest first.
    messages: Vec<(u32, ByteBuf)>,
    notification: Option<NotificationRecord>,
}

#[derive(Serialize, Deserialize)]
struct NotificationRecord {
    process: Ref,
    file: Ref,
    sigev: SigevRecord,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SigevRecord {
    None,
    Signal { signo: i32, value: u64 },
    Thread { socket: Ref, cookie: Wire<[u8; 32]> },
}

impl NotificationRecord {
    fn new(subscriber: &Subscriber, saver: &mut Saver) -> Option<Self> {
        let sigev = match &subscriber.notice {
            Notice::Nothing => SigevRecord::None,
            Notice::Signal(signal, value) => SigevRecord::Signal { signo: signal.number(), value: *value },
            Notice::Cookie(socket, cookie) => {
                SigevRecord::Thread { socket: saver.object(socket), cookie: Wire(*cookie) }
            }
        };
        Some(Self {
            process: subscriber.process.upgrade()?.save(saver),
            file: saver.weak(&subscriber.file)?,
            sigev,
        })
    }

    fn restore(self, loader: &mut Loader) -> Result<Subscriber> {
        let notice = match self.sigev {
            SigevRecord::None => Notice::Nothing,
            SigevRecord::Signal { signo, value } => {
                Notice::Signal(Signal::new(signo).map_err(|_| damaged("a signal is not valid"))?, value)
            }
            SigevRecord::Thread { socket, cookie: Wire(cookie) } => {
                Notice::Cookie(loader.object(socket)?, cookie)
            }
        };
        let process = Arc::downgrade(&loader.context.get::<RestoreSignalTarget>().0(self.process, loader)?);
        Ok(Subscriber { process, file: loader.weak(Some(self.file))?, notice })
    }
}

impl Save for Queue {
    const KIND: &'static str = "mqueue";
    type Record = QueueRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let attributes = (*self.attributes.lock()).into();
        let state = self.state.lock();
        let messages = state
            .by_priority
            .iter()
            .flat_map(|(priority, all)| all.iter().map(|it| (*priority, it.clone().into())));
        Ok(QueueRecord {
            attributes,
            maxmsg: self.max_messages,
            msgsize: self.max_size,
            creator: self.creator,
            messages: messages.collect(),
            notification: state.subscriber.as_ref().and_then(|it| NotificationRecord::new(it, saver)),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let QueueRecord { attributes, maxmsg, msgsize, creator, messages, notification } = record;
        let is_valid = (messages.len() as u64..=MAX_MESSAGES).contains(&maxmsg)
            && msgsize <= MAX_SIZE
            && messages.iter().all(|(_, text)| text.len() as u64 <= msgsize);
        check(is_valid, "a message queue's sizes are not valid")?;
        let mut state = State { count: messages.len() as u64, ..State::default() };
        for (priority, text) in messages {
            state.by_priority.entry(priority).or_default().push_back(text.into_vec());
        }
        let attributes = attributes.restore()?;
        let queue = Arc::new(Self {
            id: attributes.id,
            attributes: attributes.into(),
            max_messages: maxmsg,
            max_size: msgsize,
            creator,
            state: state.into(),
            waiters: Default::default(),
            charge: charge(loader, maxmsg * (msgsize + MESSAGE_COST))?,
        });
        if let Some((notification, queue)) = notification.zip(Some(queue.clone())) {
            loader.later(move |loader| {
                let subscriber = notification.restore(loader)?;
                queue.state.lock().subscriber = Some(subscriber);
                Ok(())
            });
        }
        Ok(queue)
    }
}
