#![no_main]

#[path = "../../../tools/src/policy/properties.rs"]
mod properties;

// That file names the module as the library's own tests do.
use cloison::policy;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    properties::policy(input);
});
