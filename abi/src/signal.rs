//! Signals, their sets, and the structures that describe them.

use crate::{Pid, Uid, errno::*};
use std::{fmt, ops};
use zerocopy::FromZeros;

/// A signal number from 1 to 64.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signal(u8);

macro_rules! signals {
    ($($name:ident = $number:literal,)*) => {
        impl Signal {
            $(pub const $name: Self = Self($number);)*
        }

        impl fmt::Debug for Signal {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($number => f.write_str(concat!("SIG", stringify!($name))),)*
                    number => write!(f, "SIGRT_{}", number - 32),
                }
            }
        }
    };
}

signals! {
    HUP = 1, INT = 2, QUIT = 3, ILL = 4, TRAP = 5, ABRT = 6, BUS = 7, FPE = 8, KILL = 9, USR1 = 10, SEGV = 11,
    USR2 = 12, PIPE = 13, ALRM = 14, TERM = 15, STKFLT = 16, CHLD = 17, CONT = 18, STOP = 19, TSTP = 20,
    TTIN = 21, TTOU = 22, URG = 23, XCPU = 24, XFSZ = 25, VTALRM = 26, PROF = 27, WINCH = 28, IO = 29,
    PWR = 30, SYS = 31,
}

impl Signal {
    pub const COUNT: usize = 64;

    pub const fn new(number: i32) -> SysResult<Self> {
        if number >= 1 && number <= Self::COUNT as i32 { Ok(Self(number as u8)) } else { Err(EINVAL) }
    }

    /// As `new`, for calls where 0 means no signal.
    pub fn or_none(number: i32) -> SysResult<Option<Self>> {
        if number == 0 { Ok(None) } else { Self::new(number).map(Some) }
    }

    pub const fn number(self) -> i32 {
        self.0 as i32
    }

    /// The signal's index in a table of `COUNT` entries.
    pub const fn index(self) -> usize {
        self.0 as usize - 1
    }

    pub const fn is_realtime(self) -> bool {
        self.0 >= 32
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (1..=Self::COUNT as u8).map(Self)
    }
}

crate::wire_structs! {
    #[derive(Default)]
    pub struct SignalSet(pub u64);

    /// The kernel's `struct sigaction`.
    #[derive(Default)]
    pub struct SigAction {
        pub handler: u64,
        pub flags: u64,
        pub restorer: u64,
        pub mask: SignalSet,
    }

    /// `stack_t`
    #[derive(Default)]
    pub struct SignalStack {
        pub base: u64,
        pub flags: u32,
        pub padding: u32,
        pub size: u64,
    }

    /// `siginfo_t`. The meaning of `fields` depends on the signal and the code.
    pub struct SigInfo {
        pub number: i32,
        pub errno: i32,
        pub code: i32,
        pub padding: i32,
        pub fields: [u64; 14],
    }

    /// What a signalfd gives.
    pub struct SignalFdInfo {
        pub number: i32,
        pub errno: i32,
        pub code: i32,
        pub pid: Pid,
        pub uid: Uid,
        pub fd: i32,
        pub timer: i32,
        pub band: u32,
        pub overruns: i32,
        pub trap_number: u32,
        pub status: i32,
        pub integer: i32,
        pub pointer: u64,
        pub user_time: u64,
        pub system_time: u64,
        pub address: u64,
        pub padding: [u64; 6],
    }

    /// `struct sigevent`
    pub struct SigEvent {
        pub value: u64,
        pub signal: i32,
        pub notify: u32,
        pub thread: Pid,
        pub padding: [i32; 11],
    }
}

impl SignalSet {
    pub const EMPTY: Self = Self(0);
    pub const UNBLOCKABLE: Self = Self::of(&[Signal::KILL, Signal::STOP]);
    pub const STOPS: Self = Self::of(&[Signal::STOP, Signal::TSTP, Signal::TTIN, Signal::TTOU]);
    /// The signals that an instruction raises.
    pub const SYNCHRONOUS: Self =
        Self::of(&[Signal::SEGV, Signal::BUS, Signal::ILL, Signal::TRAP, Signal::FPE, Signal::SYS]);

    pub const fn of(mut signals: &[Signal]) -> Self {
        let mut bits = 0;
        while let [first, rest @ ..] = signals {
            bits |= 1 << first.index();
            signals = rest;
        }
        Self(bits)
    }

    pub const fn contains(self, signal: Signal) -> bool {
        self.0 >> signal.index() & 1 != 0
    }

    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn lowest(self) -> Option<Signal> {
        (self.0 != 0).then(|| Signal(self.0.trailing_zeros() as u8 + 1))
    }
}

impl From<Signal> for SignalSet {
    fn from(signal: Signal) -> Self {
        Self(1 << signal.index())
    }
}

impl<T: Into<Self>> ops::BitOr<T> for SignalSet {
    type Output = Self;
    fn bitor(self, other: T) -> Self {
        Self(self.0 | other.into().0)
    }
}

impl<T: Into<Self>> ops::Sub<T> for SignalSet {
    type Output = Self;
    fn sub(self, other: T) -> Self {
        Self(self.0 & !other.into().0)
    }
}

impl ops::BitAnd for SignalSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl ops::Not for SignalSet {
    type Output = Self;
    fn not(self) -> Self {
        Self(!self.0)
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ActionFlags: u64 {
        const NOCLDSTOP = 0x1;
        const NOCLDWAIT = 0x2;
        const SIGINFO = 0x4;
        const EXPOSE_TAGBITS = 0x800;
        const RESTORER = 0x0400_0000;
        const ONSTACK = 0x0800_0000;
        const RESTART = 0x1000_0000;
        const NODEFER = 0x4000_0000;
        const RESETHAND = 0x8000_0000;
    }
}

impl SignalStack {
    pub const ON_STACK: u32 = 1;
    pub const DISABLE: u32 = 2;
    pub const AUTO_DISARM: u32 = 1 << 31;
    /// `MINSIGSTKSZ`
    pub const MIN_SIZE: u64 = 2048;
}

impl SigAction {
    pub const DEFAULT: u64 = 0;
    pub const IGNORE: u64 = 1;

    pub const fn has(&self, flags: ActionFlags) -> bool {
        self.flags & flags.bits() != 0
    }
}

/// Values of `SigInfo::code`.
pub mod code {
    pub const USER: i32 = 0;
    pub const KERNEL: i32 = 0x80;
    pub const QUEUE: i32 = -1;
    pub const TIMER: i32 = -2;
    pub const MESSAGE_QUEUE: i32 = -3;
    pub const TKILL: i32 = -6;

    pub const SEGV_MAPERR: i32 = 1;
    pub const SEGV_ACCERR: i32 = 2;

    pub const CHILD_EXITED: i32 = 1;
    pub const CHILD_KILLED: i32 = 2;
    pub const CHILD_DUMPED: i32 = 3;
    pub const CHILD_TRAPPED: i32 = 4;
    pub const CHILD_STOPPED: i32 = 5;
    pub const CHILD_CONTINUED: i32 = 6;
}

const fn pair(low: u32, high: u32) -> u64 {
    low as u64 | (high as u64) << 32
}

impl SigInfo {
    pub fn new(signal: Signal, code: i32, fields: &[u64]) -> Self {
        let mut info = Self { number: signal.number(), code, ..Self::new_zeroed() };
        info.fields.iter_mut().zip(fields).for_each(|(field, value)| *field = *value);
        info
    }

    /// A signal that the kernel raises on nobody's behalf.
    pub fn kernel(signal: Signal) -> Self {
        Self::new(signal, code::KERNEL, &[])
    }

    pub fn from_sender(signal: Signal, code: i32, pid: Pid, uid: Uid) -> Self {
        Self::new(signal, code, &[pair(pid as u32, uid)])
    }

    pub fn fault(signal: Signal, code: i32, address: u64) -> Self {
        Self::new(signal, code, &[address])
    }

    pub fn timer(signal: Signal, id: i32, overruns: i32, value: u64) -> Self {
        Self::new(signal, code::TIMER, &[pair(id as u32, overruns as u32), value])
    }

    /// `ticks` is the child's user and system time.
    pub fn child(signal: Signal, code: i32, pid: Pid, uid: Uid, status: i32, ticks: [u64; 2]) -> Self {
        Self::new(signal, code, &[pair(pid as u32, uid), pair(status as u32, 0), ticks[0], ticks[1]])
    }

    /// Every constructor takes a valid signal, and callers check one that a guest supplies.
    pub fn signal(&self) -> Signal {
        Signal::new(self.number).unwrap_or(Signal::KILL)
    }

    pub const fn address(&self) -> u64 {
        self.fields[0]
    }

    /// For a signal from a POSIX timer.
    pub const fn timer_id(&self) -> Option<i32> {
        if self.code == code::TIMER { Some(self.fields[0] as i32) } else { None }
    }

    pub const fn overruns(&self) -> i32 {
        (self.fields[0] >> 32) as i32
    }

    /// Whether it starts with a process and a user.
    pub fn has_sender(&self) -> bool {
        let is_from_child = (code::CHILD_EXITED..=code::CHILD_CONTINUED).contains(&self.code)
            && self.signal() == Signal::CHLD;
        is_from_child || matches!(self.code, code::USER | code::QUEUE | code::MESSAGE_QUEUE | code::TKILL)
    }

    pub const fn with_sender(mut self, pid: Pid, uid: Uid) -> Self {
        self.fields[0] = pair(pid as u32, uid);
        self
    }

    pub const fn sender_pid(&self) -> Pid {
        self.fields[0] as Pid
    }

    pub const fn sender_uid(&self) -> Uid {
        (self.fields[0] >> 32) as Uid
    }
}
