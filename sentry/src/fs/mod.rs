//! The file systems, and the building of a sandbox's tree from its configuration.

mod cgroup;
mod copy_up;
pub mod dev;
pub mod host;
pub mod proc;
mod setup;
pub mod synthetic;
pub mod sys;
mod sys_network;
pub mod tmpfs;

pub use dev::open_null;
pub use setup::mount_all;
pub use tmpfs::shared_memory;

/// Those that a guest can mount.
pub const KINDS: [&str; 5] = ["sysfs", "tmpfs", "proc", "devpts", "mqueue"];
