#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    cloison::properties::dockerfile(input);
});
