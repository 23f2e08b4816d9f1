//! A program's arguments or environment.

use crate::kernel::prelude::*;
use abi::resource::Resource;

/// `MAX_ARG_STRLEN`
const MAX_STRING: usize = 128 << 10;
const POINTERS_AT_ONCE: usize = 64;
/// Strings mostly lie side by side, so this much is read around each that is not yet at hand.
const WINDOW: usize = 4096;

/// Strings end to end, each with its NUL.
#[derive(Default)]
pub struct Strings {
    bytes: Vec<u8>,
    count: usize,
}

impl Strings {
    /// What both lists may take together, pointers included.
    pub fn limit(task: &Task) -> usize {
        (task.limit(Resource::Stack).soft / 4).clamp(128 << 10, 6 << 20) as usize
    }

    /// Reads a null-terminated array of pointers. `E2BIG` if it takes more than `room`.
    pub fn read(task: &Task, mut list: UserAddr, room: usize) -> SysResult<Self> {
        let mut strings = Self::default();
        let (mut window, mut window_start, mut window_length) = ([0; WINDOW], 0, 0);
        while !list.is_null() {
            let mut pointers = [0u64; POINTERS_AT_ONCE];
            let count =
                task.read_some(list, zerocopy::IntoBytes::as_mut_bytes(&mut pointers)) / size_of::<u64>();
            for &pointer in pointers.get(..count).filter(|read| !read.is_empty()).or_errno(EFAULT)? {
                if pointer == 0 {
                    return Ok(strings);
                }
                if pointer.wrapping_sub(window_start) >= window_length as u64 {
                    window_start = abi::memory::page_down(pointer);
                    window_length = task.read_some(UserAddr(window_start), &mut window);
                }
                let at_hand =
                    window[..window_length].get((pointer - window_start) as usize..).unwrap_or_default();
                match std::ffi::CStr::from_bytes_until_nul(at_hand) {
                    Ok(text) => strings.push(text.to_bytes()),
                    Err(_) => strings.push(
                        &task
                            .read_c_string(UserAddr(pointer), MAX_STRING)
                            .map_err(|error| if error == EFAULT { error } else { errno(E2BIG) })?,
                    ),
                }
                if strings.size() > room {
                    return err(E2BIG);
                }
            }
            list = list.offset(count * size_of::<u64>())?;
        }
        Ok(strings)
    }

    pub fn push(&mut self, text: &[u8]) {
        self.bytes.extend(text.split(|byte| *byte == 0).next().unwrap_or(text));
        self.bytes.push(0);
        self.count += 1;
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// What they take on a stack.
    pub fn size(&self) -> usize {
        self.bytes.len() + self.count * size_of::<u64>()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Where each string is, if the first is at `start`; and then a null.
    pub(super) fn pointers(&self, start: u64) -> impl Iterator<Item = u64> {
        let strings = self.bytes.split_inclusive(|byte| *byte == 0);
        strings.scan(start, |next, text| Some(std::mem::replace(next, *next + text.len() as u64))).chain([0])
    }

    pub(super) fn replace_first<'a>(&mut self, with: impl Iterator<Item = &'a [u8]>) {
        let mut new: Self = with.collect();
        new.bytes.extend(self.bytes.iter().skip_while(|byte| **byte != 0).skip(1));
        new.count += self.count.saturating_sub(1);
        *self = new;
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for Strings {
    fn from_iter<I: IntoIterator<Item = T>>(texts: I) -> Self {
        let mut strings = Self::default();
        texts.into_iter().for_each(|text| strings.push(text.as_ref()));
        strings
    }
}
