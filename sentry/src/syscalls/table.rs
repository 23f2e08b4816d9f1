//! The one table of syscalls. It feeds dispatch, tracing, the stub's copying and the compatibility page.
//! Each family of handlers lists its rows with `syscalls!`; a number without a row gives `ENOSYS`.

use super::arguments::Arguments;
use crate::kernel::prelude::*;
use std::pin::Pin;

pub struct Syscall {
    pub number: u32,
    pub shapes: &'static [ArgType],
    pub handler: Handler,
    pub support: Support,
}

pub enum Handler {
    Immediate(fn(&Task, Arguments) -> SysResult<u64>),
    Waiting(for<'a> fn(&'a Task, Arguments) -> Pending<'a>),
}

pub type Pending<'a> = Pin<Box<dyn Future<Output = SysResult<u64>> + Send + 'a>>;

#[derive(Clone, Copy)]
pub enum Support {
    Full,
    /// With what is missing, as a sentence for users.
    Partial(&'static str),
    /// The syscall always fails, as on a Linux that is built without it or forbids it. Holds the reason.
    Refused(&'static str),
}

/// What an argument is: how a trace shows it, and what the stub copies into the slot beforehand.
#[derive(Clone, Copy)]
pub enum ArgType {
    Int,
    Long,
    Size,
    Hex,
    Octal,
    /// A descriptor, or `AT_FDCWD`.
    Descriptor,
    SignalNumber,
    /// Flags, with the function that names them: `flag_names::<OpenFlags>`.
    Flags(fn(u64) -> String),
    /// A pointer that is not followed.
    Pointer,
    /// A NUL-terminated string that the call reads.
    Text,
    /// A null-terminated array of such strings.
    TextList,
    /// A structure of this size that the call reads.
    In(usize),
    /// An array that the call reads, of elements of this size. The next argument counts them.
    InArray(usize),
    /// Bytes that the call reads. The next argument counts them.
    InBytes,
    /// Bytes that the call writes. Its result counts them.
    OutBytes,
}

pub fn flag_names<F: bitflags::Flags + super::arguments::Argument>(register: u64) -> String
where
    F::Bits: bitflags::parser::WriteHex,
{
    let mut text = String::new();
    let _ = bitflags::parser::to_writer(&F::decode(register), &mut text);
    if text.is_empty() { "0".into() } else { text.replace(' ', "") }
}

/// Defines `SYSCALLS` from rows such as these. The handler takes the task and one value for each shape.
///
/// ```text
/// lseek(Descriptor, Long, Int) => io::lseek, Full;
/// read(Descriptor, OutBytes, Size) => io::read.await, Full;
/// ```
macro_rules! syscalls {
    ($($name:ident($($shape:expr),*) => $($handler:ident)::+ $(.$wait:tt)?, $support:expr;)*) => {
        #[allow(unused_imports, unused_mut, unused_variables)]
        pub const SYSCALLS: &[$crate::syscalls::table::Syscall] = {
            use $crate::syscalls::arguments::Outcome;
            use $crate::syscalls::table::{Handler, ArgType::*, Support::*, Syscall, flag_names};
            &[$(Syscall {
                number: abi::sysno::$name,
                shapes: &[$($shape),*],
                handler: $crate::syscalls::table::syscalls!(@handler ($($handler)::+) ($($shape),*) $($wait)?),
                support: $support,
            }),*]
        };
    };
    (@handler ($handler:path) ($($shape:expr),*)) => {
        Handler::Immediate(|task, mut arguments| {
            $handler(task, $($crate::syscalls::table::syscalls!(@next arguments $shape)),*).map(Outcome::encode)
        })
    };
    (@handler ($handler:path) ($($shape:expr),*) await) => {
        Handler::Waiting(|task, mut arguments| {
            Box::pin(async move {
                $handler(task, $($crate::syscalls::table::syscalls!(@next arguments $shape)),*).await.map(Outcome::encode)
            })
        })
    };
    (@next $arguments:ident $shape:expr) => {
        $arguments.next()
    };
}
pub(crate) use syscalls;

const FAMILIES: &[&[Syscall]] = &[
    super::files::SYSCALLS,
    super::identity::SYSCALLS,
    super::ipc::SYSCALLS,
    super::memory::SYSCALLS,
    super::process::SYSCALLS,
    super::signals::SYSCALLS,
    super::sockets::SYSCALLS,
    super::streams::SYSCALLS,
    super::system::SYSCALLS,
    super::time::SYSCALLS,
];

pub static TABLE: [Option<&Syscall>; abi::sysno::LIMIT] = {
    let mut table = [None; abi::sysno::LIMIT];
    let mut families = FAMILIES;
    while let [family, later_families @ ..] = families {
        let mut rows = *family;
        while let [row, later_rows @ ..] = rows {
            assert!(table[row.number as usize].is_none(), "a syscall has two rows");
            table[row.number as usize] = Some(row);
            rows = later_rows;
        }
        families = later_families;
    }
    table
};
