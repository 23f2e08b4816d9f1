//! Copying values between the kernel and the calling task's memory. They never wait,
//! so they may be called with locks held.

use crate::prelude::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PATH_MAX: usize = 4096;

impl Task {
    /// Copies as much as is readable, and returns how much that was.
    pub fn read_some(&self, address: UserAddr, bytes: &mut [u8]) -> usize {
        self.with_space(|thread, _| {
            let fetched = thread.read_prefetched(address.0, bytes);
            if fetched == bytes.len() { fetched } else { thread.read(address.0, bytes) }
        })
        .unwrap_or(0)
    }

    /// Copies as much as is writable, and returns how much that was. Other threads may not see the bytes until
    /// this task sleeps or returns to the guest.
    pub fn write_some(&self, address: UserAddr, bytes: &[u8]) -> usize {
        self.with_space(|thread, memory| {
            let done = bytes.is_empty()
                || memory.is_privately_writable(address.0, bytes.len())
                    && thread.defer_write(address.0, bytes);
            if done { bytes.len() } else { thread.write(address.0, bytes) }
        })
        .unwrap_or(0)
    }

    /// Like `write`, but every thread sees the value at once.
    pub fn publish<T: IntoBytes + Immutable>(&self, pointer: UserPtr<T>, value: &T) -> SysResult<()> {
        let written = self.with_space(|thread, _| thread.write(pointer.addr().0, value.as_bytes()));
        if written == Some(size_of::<T>()) { Ok(()) } else { Err(EFAULT) }
    }

    /// Reads the memory of a task that need not be the caller, as much as is readable.
    pub fn read_remotely(&self, address: UserAddr, bytes: &mut [u8]) -> usize {
        self.with_space(|thread, _| thread.read(address.0, bytes)).unwrap_or(0)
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
    pub fn read_c_string(&self, address: UserAddr, limit: usize) -> SysResult<Vec<u8>> {
        let (mut text, mut chunk) = (Vec::new(), [0; 256]);
        while text.len() < limit {
            let (next, wanted) = (address.offset(text.len())?.0, chunk.len().min(limit - text.len()));
            let chunk = &mut chunk[..wanted];
            let count = self.with_space(|thread, _| match thread.read_prefetched(next, chunk) {
                0 => thread.read(next, chunk),
                fetched => fetched,
            });
            let read = &chunk[..count.filter(|count| *count > 0).ok_or(EFAULT)?];
            if let Ok(end) = std::ffi::CStr::from_bytes_until_nul(read) {
                text.extend(end.to_bytes());
                return Ok(text);
            }
            text.extend(read);
        }
        Err(ENAMETOOLONG)
    }

    /// It may be empty.
    pub fn read_path(&self, path: UserPath) -> SysResult<Vec<u8>> {
        self.read_c_string(path.0, PATH_MAX)
    }
}
