//! The file systems that store files. Those whose files are generated are in `pseudofs`.

pub mod dev;
pub mod erofs;
pub mod host;
pub mod overlay;
pub mod tmpfs;

/// The file system types that a guest can mount.
pub const KINDS: [&str; 7] = ["sysfs", "tmpfs", "proc", "devpts", "mqueue", "cgroup2", "overlay"];
