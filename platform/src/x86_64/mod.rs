//! Vector registers, and the patching of syscall sites. The stub's own assembly is in stub/code.

pub mod fp;
pub mod patch;
