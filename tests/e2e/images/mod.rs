//! Images: the store, its sources and `cloison image`.

pub mod layout;
mod store;
