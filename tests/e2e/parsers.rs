//! The fuzzers' properties, on seeded inputs. That of the policy is a unit test of the binary.

use crate::mutation::{check, samples};

macro_rules! properties {
    ($library:ident: $($name:ident),*) => {$(
        #[test]
        fn $name() {
            check($library::properties::$name, &samples(stringify!($name)));
        }
    )*};
}

properties!(sentry: archive, elf, erofs, script, filter, signal_frame);
properties!(gofer: messages, dns, inspection, git_settings);
properties!(cloison: dockerfile, layer);
