//! The policy's reader is part of the binary, so its modules are compiled again here.
#![no_main]
#![allow(dead_code)]

#[path = "../../tools/src"]
mod tools {
    pub mod network;
    pub mod plan;
    pub mod policy;
}
#[path = "../../tools/src/policy/properties.rs"]
mod properties;

use tools::*;

/// Parsing uses neither.
mod audit {
    pub struct AuditPlan;

    pub fn sha256(_: &[&[u8]]) -> String {
        unreachable!()
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    properties::policy(input);
});
