//! A terminal's output queue: what programs write and what is echoed, after output processing.

use abi::raw::general::*;
use abi::terminal::Termios;
use std::collections::VecDeque;

/// Programs' writes wait while this much is unread.
pub const CAPACITY: usize = 32 << 10;
/// Echoes may go this far beyond it, and are then lost.
const ECHO_ALLOWANCE: usize = 4096;
pub const TAB_WIDTH: usize = 8;

/// What stopped the output. Only the same mechanism restarts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stop {
    ByKey,
    ByProgram,
}

#[derive(Default)]
pub struct Output {
    pub(super) bytes: VecDeque<u8>,
    /// If it is stopped, also how many of the bytes came before that. The rest are echoes, held back.
    pub(super) stop: Option<(Stop, usize)>,
    /// How many bytes the master has read in all.
    pub consumed: u64,
    pub column: usize,
    /// Where the line that is being typed began.
    pub line_start: usize,
}

pub fn is_continuation(termios: &Termios, byte: u8) -> bool {
    termios.input & IUTF8 != 0 && byte & 0xc0 == 0x80
}

impl Output {
    pub fn has_room(&self) -> bool {
        self.stop.is_none() && self.bytes.len() < CAPACITY
    }

    /// How many bytes the master may read.
    pub fn available(&self) -> usize {
        self.stop.map_or(self.bytes.len(), |(_, before)| before)
    }

    pub fn front(&mut self) -> &[u8] {
        let available = self.available();
        &self.bytes.make_contiguous()[..available]
    }

    pub fn consume(&mut self, count: usize) {
        self.bytes.drain(..count);
        self.consumed += count as u64;
        if let Some((_, before)) = &mut self.stop {
            *before -= count;
        }
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.stop = self.stop.map(|(by, _)| (by, 0));
    }

    /// Returns whether output was running.
    pub fn stop(&mut self, by: Stop) -> bool {
        let old = self.stop;
        self.stop = Some(old.map_or((by, self.bytes.len()), |(old, before)| (old.max(by), before)));
        old.is_none()
    }

    /// Returns whether output was restarted.
    pub fn start(&mut self, by: Stop) -> bool {
        self.stop.take_if(|(stopped_by, _)| *stopped_by == by).is_some()
    }

    /// Takes a program's bytes while there is room, and says how many.
    pub fn write(&mut self, termios: &Termios, bytes: &[u8]) -> usize {
        if termios.output & OPOST == 0 && self.has_room() {
            let count = bytes.len().min(CAPACITY - self.bytes.len());
            self.bytes.extend(&bytes[..count]);
            return count;
        }
        for (count, byte) in bytes.iter().enumerate() {
            if !self.has_room() {
                return count;
            }
            self.put(termios, *byte);
        }
        bytes.len()
    }

    /// Adds bytes as they are, leaving the column to the caller.
    pub fn put_raw(&mut self, bytes: &[u8]) {
        if self.bytes.len() < CAPACITY + ECHO_ALLOWANCE {
            self.bytes.extend(bytes);
        }
    }

    /// Adds a byte, translated as the output flags say.
    pub fn put(&mut self, termios: &Termios, mut byte: u8) {
        let has = |flag| termios.output & flag != 0;
        match byte {
            _ if !has(OPOST) => {}
            b'\n' => {
                if has(ONLCR) {
                    self.put_raw(b"\r");
                }
                if has(ONLCR | ONLRET) {
                    self.column = 0;
                }
                self.line_start = self.column;
            }
            b'\r' if has(ONOCR) && self.column == 0 => return,
            b'\r' => {
                if has(OCRNL) {
                    byte = b'\n';
                }
                if !has(OCRNL) || has(ONLRET) {
                    (self.column, self.line_start) = (0, 0);
                }
            }
            b'\t' => {
                let width = TAB_WIDTH - self.column % TAB_WIDTH;
                self.column += width;
                if termios.output & TABDLY == XTABS {
                    return self.put_raw(&[b' '; TAB_WIDTH][..width]);
                }
            }
            b'\x08' => self.column = self.column.saturating_sub(1),
            _ if byte.is_ascii_control() => {}
            _ => {
                if has(OLCUC) {
                    byte.make_ascii_uppercase();
                }
                self.column += usize::from(!is_continuation(termios, byte));
            }
        }
        self.put_raw(&[byte]);
    }
}
