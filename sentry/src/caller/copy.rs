//! Copying values between the kernel and the calling task's memory. They never wait,
//! so they may be called with locks held.

use super::Caller;
use abi::{UserAddr, UserPath, UserPtr, errno::*};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PATH_MAX: usize = 4096;

pub trait UserCopy: Caller {
    fn read_bytes(&self, address: UserAddr, bytes: &mut [u8]) -> SysResult<()> {
        if self.read_some(address, bytes) == bytes.len() { Ok(()) } else { err(EFAULT) }
    }

    fn write_bytes(&self, address: UserAddr, bytes: &[u8]) -> SysResult<()> {
        if self.write_some(address, bytes) == bytes.len() { Ok(()) } else { err(EFAULT) }
    }

    fn read<T: FromBytes + IntoBytes>(&self, pointer: UserPtr<T>) -> SysResult<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(pointer.addr(), value.as_mut_bytes())?;
        Ok(value)
    }

    /// `None` for a null pointer.
    fn read_optional<T: FromBytes + IntoBytes>(&self, pointer: UserPtr<T>) -> SysResult<Option<T>> {
        if pointer.is_null() { Ok(None) } else { self.read(pointer).map(Some) }
    }

    /// Reads a structure that has grown with Linux's releases. The guest's has `size` bytes, and the first had `least`.
    fn read_extensible<T: FromBytes + IntoBytes>(
        &self,
        pointer: UserPtr<T>,
        size: usize,
        least: usize,
    ) -> SysResult<T> {
        if size as u64 > abi::memory::PAGE_SIZE {
            return err(E2BIG);
        }
        if size < least {
            return err(EINVAL);
        }
        let mut bytes = self.read_array(pointer.addr().cast::<u8>(), size)?;
        bytes.resize(size.max(size_of::<T>()), 0);
        let (value, unknown) = T::read_from_prefix(&bytes).or_errno(EINVAL)?;
        if unknown.iter().all(|byte| *byte == 0) { Ok(value) } else { err(E2BIG) }
    }

    /// The caller must have bounded `count`.
    fn read_array<T: FromBytes + IntoBytes>(&self, first: UserPtr<T>, count: usize) -> SysResult<Vec<T>> {
        let mut values = T::new_vec_zeroed(count).or_errno(ENOMEM)?;
        self.read_bytes(first.addr(), values.as_mut_bytes())?;
        Ok(values)
    }

    fn write<T: IntoBytes + Immutable>(&self, pointer: UserPtr<T>, value: &T) -> SysResult<()> {
        self.write_bytes(pointer.addr(), value.as_bytes())
    }

    /// Does nothing for a null pointer.
    fn write_optional<T: IntoBytes + Immutable>(&self, pointer: UserPtr<T>, value: &T) -> SysResult<()> {
        if pointer.is_null() { Ok(()) } else { self.write(pointer, value) }
    }

    fn write_array<T: IntoBytes + Immutable>(&self, first: UserPtr<T>, values: &[T]) -> SysResult<()> {
        self.write_bytes(first.addr(), values.as_bytes())
    }

    /// The bytes before a NUL. `ENAMETOOLONG` if there is none in the first `limit` bytes.
    fn read_c_string(&self, address: UserAddr, limit: usize) -> SysResult<Vec<u8>> {
        let (mut text, mut chunk) = (Vec::new(), [0; 256]);
        while text.len() < limit {
            let (next, wanted) = (address.offset(text.len())?, chunk.len().min(limit - text.len()));
            let chunk = &mut chunk[..wanted];
            let count @ 1.. = self.read_start(next, chunk) else { return err(EFAULT) };
            let read = &chunk[..count];
            if let Ok(end) = std::ffi::CStr::from_bytes_until_nul(read) {
                text.extend(end.to_bytes());
                return Ok(text);
            }
            text.extend(read);
        }
        err(ENAMETOOLONG)
    }

    /// The path may be empty.
    fn read_path(&self, path: UserPath) -> SysResult<Vec<u8>> {
        self.read_c_string(path.0, PATH_MAX)
    }
}

impl<T: Caller + ?Sized> UserCopy for T {}
