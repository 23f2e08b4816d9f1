//! Safe wrappers for host calls that rustix lacks.
