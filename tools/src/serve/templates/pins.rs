//! Keeps what a build has made in the stores for as long as a sandbox or another build is starting from it.

use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

type Removal = Box<dyn FnOnce() + Send>;

/// By the build's id.
#[derive(Default)]
pub struct Pins(Mutex<HashMap<String, Weak<Pin>>>);

#[derive(Default)]
pub struct Pin(Mutex<Option<Removal>>);

impl Pins {
    pub fn pin(&self, build: &str) -> Arc<Pin> {
        let mut pins = self.0.lock();
        pins.retain(|_, pin| pin.strong_count() > 0);
        pins.get(build).and_then(Weak::upgrade).unwrap_or_else(|| {
            let pin = Arc::default();
            pins.insert(build.into(), Arc::downgrade(&pin));
            pin
        })
    }

    /// Runs `remove` once nothing pins the build, which may be at once.
    pub fn when_free(&self, build: &str, remove: impl FnOnce() + Send + 'static) {
        *self.pin(build).0.lock() = Some(Box::new(remove));
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.get_mut().take().into_iter().for_each(|remove| remove());
    }
}
