//! Publishes events to containerd, in order.

use crate::util::lock;
use containerd_shim::event::Event;
use containerd_shim::protos::ttrpc::context;
use containerd_shim::publisher::RemotePublisher;
use std::sync::Mutex;
use std::time::Duration;

const ATTEMPTS: u32 = 5;
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(200);

pub struct Events {
    publisher: Mutex<RemotePublisher>,
    namespace: String,
}

impl Events {
    pub fn new(publisher: RemotePublisher, namespace: &str) -> Self {
        Self { publisher: publisher.into(), namespace: namespace.into() }
    }

    pub fn publish(&self, event: impl Event + Clone) {
        let mut publisher = lock(&self.publisher);
        for attempt in 0..ATTEMPTS {
            let context = context::with_timeout(TIMEOUT.as_nanos() as i64);
            let Err(error) =
                publisher.publish(context, &event.topic(), &self.namespace, Box::new(event.clone()))
            else {
                return;
            };
            log::warn!("cannot publish {}: {error}", event.topic());
            // containerd may have been restarted.
            std::thread::sleep(RETRY_DELAY * attempt);
            if let Ok(new) = RemotePublisher::new(std::env::var("TTRPC_ADDRESS").unwrap_or_default()) {
                *publisher = new;
            }
        }
    }
}
