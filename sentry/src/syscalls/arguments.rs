//! Decodes registers into a handler's typed arguments, and encodes its result for `rax`.

use crate::kernel::prelude::*;

/// A type that a handler may take. As in Linux, an `int` is the low half of its register.
pub trait Argument {
    fn decode(register: u64) -> Self;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Argument for $integer {
            fn decode(register: u64) -> Self {
                register as Self
            }
        }

        impl Outcome for $integer {
            fn encode(self) -> u64 {
                self as u64
            }
        }
    )*};
}

integers!(i32, u32, i64, u64, usize);

/// Lets handlers take these `bitflags` types. Unknown bits are kept, for the handler to judge.
macro_rules! flag_arguments {
    ($($flags:ty),* $(,)?) => {$(
        impl $crate::syscalls::arguments::Argument for $flags {
            fn decode(register: u64) -> Self {
                Self::from_bits_retain($crate::syscalls::arguments::Argument::decode(register))
            }
        }
    )*};
}
pub(crate) use flag_arguments;

flag_arguments!(
    abi::file::OpenFlags,
    abi::memory::Protection,
    abi::memory::MapFlags,
    abi::memory::RemapFlags
);

impl Argument for Fd {
    fn decode(register: u64) -> Self {
        Self(register as i32)
    }
}

impl Argument for UserAddr {
    fn decode(register: u64) -> Self {
        Self(register)
    }
}

impl Argument for UserPath {
    fn decode(register: u64) -> Self {
        Self(UserAddr(register))
    }
}

impl<T> Argument for UserPtr<T> {
    fn decode(register: u64) -> Self {
        UserAddr(register).cast()
    }
}

/// A type that a handler may return.
pub trait Outcome {
    fn encode(self) -> u64;
}

impl Outcome for () {
    fn encode(self) -> u64 {
        0
    }
}

impl Outcome for Fd {
    fn encode(self) -> u64 {
        self.0.encode()
    }
}

impl Outcome for UserAddr {
    fn encode(self) -> u64 {
        self.0
    }
}

/// The argument registers, taken in order.
#[derive(Clone, Copy)]
pub struct Arguments(pub [u64; 6]);

impl Arguments {
    pub fn next<T: Argument>(&mut self) -> T {
        let [first, b, c, d, e, f] = self.0;
        self.0 = [b, c, d, e, f, 0];
        T::decode(first)
    }
}
