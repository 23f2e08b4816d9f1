//! Credentials, user namespaces, and the part of every namespace that says who owns it.
//!
//! The kernel keeps every user and group id as the initial user namespace numbers it, and translates where an id
//! crosses to or from a guest. The locks here are leaves.

mod checkpoint;
mod credentials;
mod id_map;
mod ns_common;
mod ucounts;
mod user_namespace;

pub use checkpoint::{InitialUserNamespace, NsRecord, RestoreSecurity};
pub use credentials::{Credentials, FilePrivileges, Ids, Security, secure};
pub use id_map::{IdKind, NOBODY};
pub use ns_common::{MAX_DEPTH, NamespaceKind, NsCommon, SimpleNamespace};
pub use ucounts::MAX_NAMESPACES;
pub use user_namespace::UserNamespace;
