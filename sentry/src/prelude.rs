//! The imports that nearly every module needs.

pub use crate::base::unsupported;
pub use crate::caller::{Caller, CallerExt, UserCopy};
pub use abi::{Fd, Gid, Pid, Uid, UserAddr, UserPath, UserPtr, capability::Caps, errno::*};
pub use platform::sync::{Mutex, RwLock};
pub use std::sync::{Arc, Weak};
