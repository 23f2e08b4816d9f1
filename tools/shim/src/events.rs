//! Publishes events to containerd, in order, from a thread of its own. No request waits for containerd to take one.

use containerd_shim::event::Event;
use containerd_shim::protos::protobuf::MessageDyn;
use containerd_shim::protos::ttrpc::context;
use containerd_shim::publisher::RemotePublisher;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

const ATTEMPTS: u32 = 5;
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// Later events are lost. containerd asks for each task's state when it comes back.
const MAX_QUEUED: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

enum Item {
    /// With its topic.
    Event(String, Box<dyn MessageDyn>),
    /// Dropped once all before it are done with.
    Flush(#[expect(dead_code)] mpsc::Sender<()>),
}

pub struct Events(SyncSender<Item>);

impl Events {
    pub fn new(mut publisher: RemotePublisher, namespace: &str) -> Self {
        let ((sender, queue), namespace) = (mpsc::sync_channel(MAX_QUEUED), namespace.to_owned());
        std::thread::spawn(move || {
            for item in queue {
                if let Item::Event(topic, event) = item {
                    send(&mut publisher, &namespace, &topic, &*event);
                }
            }
        });
        Self(sender)
    }

    pub fn publish(&self, event: impl Event) {
        let topic = event.topic();
        if self.0.try_send(Item::Event(topic.clone(), Box::new(event))).is_err() {
            log::warn!("cannot publish {topic}: too many events are waiting");
        }
    }

    /// Waits briefly for containerd to take the events so far.
    pub fn flush(&self) {
        let (marker, dropped) = mpsc::channel();
        drop(self.0.try_send(Item::Flush(marker)));
        let _ = dropped.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn send(publisher: &mut RemotePublisher, namespace: &str, topic: &str, event: &dyn MessageDyn) {
    for attempt in 0..ATTEMPTS {
        let context = context::with_timeout(TIMEOUT.as_nanos() as i64);
        let Err(error) = publisher.publish(context, topic, namespace, event.clone_box()) else { return };
        log::warn!("cannot publish {topic}: {error}");
        // containerd may have been restarted.
        std::thread::sleep(RETRY_DELAY * attempt);
        if let Ok(new) = RemotePublisher::new(std::env::var("TTRPC_ADDRESS").unwrap_or_default()) {
            *publisher = new;
        }
    }
}
