//! Images: the store, its sources and `cloison image`.

mod build;
mod layers;
pub mod layout;
pub mod mock;
pub mod programs;
mod registry;
mod run;
mod store;
mod stored;
