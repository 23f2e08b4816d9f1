//! Small helpers for locks and errors.

/// A panic ends the process, so no lock is ever poisoned.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Says what was being done when a host call failed.
pub fn failed<E: Into<std::io::Error>>(action: impl ToString) -> impl FnOnce(E) -> containerd_shim::Error {
    move |error| containerd_shim::Error::IoError { context: action.to_string(), err: error.into() }
}
