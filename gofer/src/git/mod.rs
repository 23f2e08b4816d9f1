//! Git's on-disk formats, and the rules on which of their contents may pass between the host and a guest. Nothing here
//! opens a file.

pub mod config;
pub mod credentials;
pub mod index;
pub mod journal;
pub mod layout;
pub mod programs;
pub mod proposal;
pub mod settings;
pub mod todo;
