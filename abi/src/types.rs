//! Typed forms of the values that a guest passes in registers.

use crate::errno::*;
use std::{fmt, marker::PhantomData};

pub type Pid = i32;
pub type Uid = u32;
pub type Gid = u32;

crate::wire_structs! {
    /// An address in a guest. It may be anything.
    #[derive(Default, PartialOrd, Ord, Hash)]
    pub struct UserAddr(pub u64);

    /// A guest's file descriptor number.
    #[derive(PartialOrd, Ord, Hash)]
    pub struct Fd(pub i32);
}

impl UserAddr {
    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The address `bytes` further on, or `EFAULT` if that wraps.
    pub fn offset(self, bytes: usize) -> SysResult<Self> {
        self.0.checked_add(bytes as u64).map(Self).or_errno(EFAULT)
    }

    pub const fn cast<T>(self) -> UserPtr<T> {
        UserPtr(self, PhantomData)
    }
}

impl Fd {
    /// `AT_FDCWD`
    pub const CWD: Self = Self(-100);
}

/// The guest address of a NUL-terminated path.
#[derive(Clone, Copy, Debug)]
pub struct UserPath(pub UserAddr);

/// The guest address of a `T`.
pub struct UserPtr<T>(UserAddr, PhantomData<fn() -> T>);

impl<T> UserPtr<T> {
    pub const NULL: Self = UserAddr(0).cast();

    pub const fn addr(self) -> UserAddr {
        self.0
    }

    pub const fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// The element at `index` of the array that starts here.
    pub fn at(self, index: usize) -> SysResult<Self> {
        Ok(self.0.offset(index.checked_mul(size_of::<T>()).or_errno(EFAULT)?)?.cast())
    }
}

impl<T> Clone for UserPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for UserPtr<T> {}

impl<T> fmt::Debug for UserPtr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0.0)
    }
}
