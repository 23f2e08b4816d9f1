//! Copying values between the kernel and the calling task's memory. Any thread may use these, and they
//! never wait, so they may be called with locks held.

use crate::prelude::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PATH_MAX: usize = 4096;

impl Task {
    /// Copies as much as is readable, and returns how much that was.
    pub fn read_some(&self, _address: UserAddr, _bytes: &mut [u8]) -> usize {
        todo!()
    }

    /// Copies as much as is writable, and returns how much that was.
    pub fn write_some(&self, _address: UserAddr, _bytes: &[u8]) -> usize {
        todo!()
    }

    pub fn read_bytes(&self, address: UserAddr, bytes: &mut [u8]) -> SysResult<()> {
        if self.read_some(address, bytes) == bytes.len() { Ok(()) } else { Err(EFAULT) }
    }

    pub fn write_bytes(&self, address: UserAddr, bytes: &[u8]) -> SysResult<()> {
        if self.write_some(address, bytes) == bytes.len() { Ok(()) } else { Err(EFAULT) }
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, pointer: UserPtr<T>) -> SysResult<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(pointer.addr(), value.as_mut_bytes())?;
        Ok(value)
    }

    /// `None` for a null pointer.
    pub fn read_optional<T: FromBytes + IntoBytes>(&self, pointer: UserPtr<T>) -> SysResult<Option<T>> {
        if pointer.is_null() { Ok(None) } else { self.read(pointer).map(Some) }
    }

    /// The caller must have bounded `count`.
    pub fn read_array<T: FromBytes + IntoBytes>(&self, first: UserPtr<T>, count: usize) -> SysResult<Vec<T>> {
        let mut values = T::new_vec_zeroed(count).map_err(|_| ENOMEM)?;
        self.read_bytes(first.addr(), values.as_mut_bytes())?;
        Ok(values)
    }

    pub fn write<T: IntoBytes + Immutable>(&self, pointer: UserPtr<T>, value: &T) -> SysResult<()> {
        self.write_bytes(pointer.addr(), value.as_bytes())
    }

    /// Does nothing for a null pointer.
    pub fn write_optional<T: IntoBytes + Immutable>(&self, pointer: UserPtr<T>, value: &T) -> SysResult<()> {
        if pointer.is_null() { Ok(()) } else { self.write(pointer, value) }
    }

    pub fn write_array<T: IntoBytes + Immutable>(&self, first: UserPtr<T>, values: &[T]) -> SysResult<()> {
        self.write_bytes(first.addr(), values.as_bytes())
    }

    /// The bytes before a NUL. `ENAMETOOLONG` if there is none in the first `limit` bytes.
    pub fn read_c_string(&self, _address: UserAddr, _limit: usize) -> SysResult<Vec<u8>> {
        todo!()
    }

    /// It may be empty.
    pub fn read_path(&self, path: UserPath) -> SysResult<Vec<u8>> {
        self.read_c_string(path.0, PATH_MAX)
    }
}
