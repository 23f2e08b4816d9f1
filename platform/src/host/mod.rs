//! Safe wrappers for host calls that rustix lacks.

pub mod lock;
