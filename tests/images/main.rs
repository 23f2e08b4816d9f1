//! Images, against real registries and other tools. They need root, and the packages that `.ci/images` installs.

#[path = "../engines/machine.rs"]
mod machine;

mod debian;
mod dockerfiles;
mod sources;
