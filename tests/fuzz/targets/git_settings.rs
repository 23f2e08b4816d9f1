#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    gofer::properties::git_settings(input);
});
