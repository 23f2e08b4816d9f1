//! Images: the store, its sources and `cloison image`.

mod layers;
pub mod layout;
pub mod mock;
mod registry;
mod store;
mod stored;
