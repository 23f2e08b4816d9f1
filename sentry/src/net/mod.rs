//! Sockets.

/// The state that all sockets share.
#[derive(Default)]
pub struct Network {}
