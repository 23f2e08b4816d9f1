//! Error numbers. `use abi::errno::*` brings in `Errno`, `SysResult` and every name.

use std::{cell::Cell, fmt, io, panic::Location};

/// A Linux error number, or one of the restart codes that never reach a guest.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Errno(u16);

pub type SysResult<T> = Result<T, Errno>;

macro_rules! errors {
    ($($name:ident = $number:literal,)*) => {
        $(pub const $name: Errno = Errno($number);)*

        impl Errno {
            pub const fn name(self) -> &'static str {
                match self.0 {
                    $($number => stringify!($name),)*
                    _ => "E?",
                }
            }
        }
    };
}

errors! {
    EPERM = 1, ENOENT = 2, ESRCH = 3, EINTR = 4, EIO = 5, ENXIO = 6, E2BIG = 7, ENOEXEC = 8, EBADF = 9,
    ECHILD = 10, EAGAIN = 11, ENOMEM = 12, EACCES = 13, EFAULT = 14, ENOTBLK = 15, EBUSY = 16, EEXIST = 17,
    EXDEV = 18, ENODEV = 19, ENOTDIR = 20, EISDIR = 21, EINVAL = 22, ENFILE = 23, EMFILE = 24, ENOTTY = 25,
    ETXTBSY = 26, EFBIG = 27, ENOSPC = 28, ESPIPE = 29, EROFS = 30, EMLINK = 31, EPIPE = 32, EDOM = 33,
    ERANGE = 34, EDEADLK = 35, ENAMETOOLONG = 36, ENOLCK = 37, ENOSYS = 38, ENOTEMPTY = 39, ELOOP = 40,
    ENOMSG = 42, EIDRM = 43, ECHRNG = 44, EL2NSYNC = 45, EL3HLT = 46, EL3RST = 47, ELNRNG = 48,
    EUNATCH = 49, ENOCSI = 50, EL2HLT = 51, EBADE = 52, EBADR = 53, EXFULL = 54, ENOANO = 55, EBADRQC = 56,
    EBADSLT = 57, EBFONT = 59, ENOSTR = 60, ENODATA = 61, ETIME = 62, ENOSR = 63, ENONET = 64, ENOPKG = 65,
    EREMOTE = 66, ENOLINK = 67, EADV = 68, ESRMNT = 69, ECOMM = 70, EPROTO = 71, EMULTIHOP = 72,
    EDOTDOT = 73, EBADMSG = 74, EOVERFLOW = 75, ENOTUNIQ = 76, EBADFD = 77, EREMCHG = 78, ELIBACC = 79,
    ELIBBAD = 80, ELIBSCN = 81, ELIBMAX = 82, ELIBEXEC = 83, EILSEQ = 84, ERESTART = 85, ESTRPIPE = 86,
    EUSERS = 87, ENOTSOCK = 88, EDESTADDRREQ = 89, EMSGSIZE = 90, EPROTOTYPE = 91, ENOPROTOOPT = 92,
    EPROTONOSUPPORT = 93, ESOCKTNOSUPPORT = 94, EOPNOTSUPP = 95, EPFNOSUPPORT = 96, EAFNOSUPPORT = 97,
    EADDRINUSE = 98, EADDRNOTAVAIL = 99, ENETDOWN = 100, ENETUNREACH = 101, ENETRESET = 102,
    ECONNABORTED = 103, ECONNRESET = 104, ENOBUFS = 105, EISCONN = 106, ENOTCONN = 107, ESHUTDOWN = 108,
    ETOOMANYREFS = 109, ETIMEDOUT = 110, ECONNREFUSED = 111, EHOSTDOWN = 112, EHOSTUNREACH = 113,
    EALREADY = 114, EINPROGRESS = 115, ESTALE = 116, EUCLEAN = 117, ENOTNAM = 118, ENAVAIL = 119,
    EISNAM = 120, EREMOTEIO = 121, EDQUOT = 122, ENOMEDIUM = 123, EMEDIUMTYPE = 124, ECANCELED = 125,
    ENOKEY = 126, EKEYEXPIRED = 127, EKEYREVOKED = 128, EKEYREJECTED = 129, EOWNERDEAD = 130,
    ENOTRECOVERABLE = 131, ERFKILL = 132, EHWPOISON = 133,

    // A signal interrupted the call. It restarts, unless a handler runs that lacks SA_RESTART.
    ERESTARTSYS = 512,
    // The call always restarts.
    ERESTARTNOINTR = 513,
    // The call restarts unless a handler runs.
    ERESTARTNOHAND = 514,
    // Like ERESTARTNOHAND, and the call keeps the deadline that it had.
    ERESTART_RESTARTBLOCK = 516,
}

impl Errno {
    /// An error from outside the Sentry. What is not a real error number becomes `EIO`.
    pub const fn from_raw(number: i32) -> Self {
        if number > 0 && number <= EHWPOISON.0 as i32 { Self(number as u16) } else { EIO }
    }

    pub const fn raw(self) -> i32 {
        self.0 as i32
    }

    /// The value that a failed syscall leaves in `rax`.
    pub const fn to_register(self) -> u64 {
        -(self.0 as i64) as u64
    }

    /// Splits the `rax` of a finished syscall into a value or an error.
    pub const fn from_register(value: u64) -> SysResult<u64> {
        if value > -4096i64 as u64 { Err(Self(value.wrapping_neg() as u16)) } else { Ok(value) }
    }

    pub const fn is_restart(self) -> bool {
        matches!(self, ERESTARTSYS | ERESTARTNOINTR | ERESTARTNOHAND | ERESTART_RESTARTBLOCK)
    }
}

thread_local! {
    /// The error that this thread made last, and where. It is kept apart so that an `Errno` can be matched as a constant.
    static LAST: Cell<Option<(Errno, &'static Location<'static>)>> = const { Cell::new(None) };
}

/// Records that the caller's line makes this error, for `--strace`.
#[track_caller]
#[inline]
pub fn errno(error: Errno) -> Errno {
    LAST.set(Some((error, Location::caller())));
    error
}

/// `Err(errno(error))`. Use it to make an error, and plain `Err` to pass one on.
#[track_caller]
#[inline]
pub fn err<T>(error: Errno) -> SysResult<T> {
    Err(errno(error))
}

pub trait OrErrno<T> {
    /// Turns `None`, or any error, into `err(error)`.
    #[track_caller]
    fn or_errno(self, error: Errno) -> SysResult<T>;
}

impl<T> OrErrno<T> for Option<T> {
    #[inline]
    fn or_errno(self, error: Errno) -> SysResult<T> {
        // Not in a closure, which would hide the caller.
        if let Some(value) = self { Ok(value) } else { err(error) }
    }
}

impl<T, E> OrErrno<T> for Result<T, E> {
    #[inline]
    fn or_errno(self, error: Errno) -> SysResult<T> {
        self.ok().or_errno(error)
    }
}

impl Errno {
    /// The line that made this error, if it is the last that this thread has made.
    pub fn origin(self) -> Option<&'static Location<'static>> {
        LAST.get().filter(|(error, _)| *error == self).map(|(_, origin)| origin)
    }

    pub fn forget_origin() {
        LAST.set(None);
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The usual message, in lower case: container engines match on that spelling.
impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = io::Error::from(*self).to_string();
        let message = text.split(" (os error").next().unwrap_or(&text);
        let (first, rest) = message.split_at_checked(1).unwrap_or((message, ""));
        write!(f, "{}{rest}", first.to_lowercase())
    }
}

impl std::error::Error for Errno {}

impl From<io::Error> for Errno {
    #[track_caller]
    fn from(error: io::Error) -> Self {
        errno(error.raw_os_error().map_or(EIO, Self::from_raw))
    }
}

impl From<rustix::io::Errno> for Errno {
    #[track_caller]
    fn from(error: rustix::io::Errno) -> Self {
        errno(Self::from_raw(error.raw_os_error()))
    }
}

impl From<Errno> for io::Error {
    fn from(error: Errno) -> Self {
        Self::from_raw_os_error(error.raw())
    }
}
