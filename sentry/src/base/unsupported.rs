//! Logs a guest's use of an unsupported feature, once for each feature.

use abi::errno::{Errno, errno};
use platform::sync::Mutex;

/// Logs, once for each `what`, that a guest asked for something that is not implemented, and returns `error`.
#[track_caller]
pub fn unsupported(what: &'static str, error: Errno) -> Errno {
    static REPORTED: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut reported = REPORTED.lock();
    if !reported.contains(&what) {
        reported.push(what);
        log::info!("not supported: {what}");
    }
    errno(error)
}
