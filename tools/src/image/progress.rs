//! Shows the transfer of layers on standard error: as one line that is redrawn on a terminal, and otherwise as a line for
//! each finished layer.

use super::digest::Digest;
use std::io::{Read, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

const REDRAW: Duration = Duration::from_millis(100);
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Progress(Option<Mutex<State>>);

struct State {
    is_terminal: bool,
    layers: (usize, usize),
    bytes: (u64, u64),
    drawn: Option<Instant>,
}

/// A size as Docker prints it.
pub fn size(bytes: u64) -> String {
    let (mut value, mut units) = (bytes as f64, &["B", "kB", "MB", "GB", "TB"][..]);
    while value >= 999.5 && units.len() > 1 {
        (value, units) = (value / 1000.0, &units[1..]);
    }
    let decimals = if value < 99.95 && units.len() < 5 { 1 } else { 0 };
    format!("{value:.decimals$} {}", units[0])
}

impl Progress {
    pub fn new(is_shown: bool) -> Self {
        let is_terminal = rustix::termios::isatty(std::io::stderr());
        Self(is_shown.then(|| Mutex::new(State { is_terminal, layers: (0, 0), bytes: (0, 0), drawn: None })))
    }

    fn update(&self, change: impl FnOnce(&mut State) -> Option<String>) {
        let Some(mut state) = self.0.as_ref().and_then(|state| state.lock().ok()) else { return };
        let mut text = String::new();
        if let Some(line) = change(&mut state) {
            let erase = if state.drawn.take().is_some() { ERASE_LINE } else { "" };
            text = format!("{erase}cloison: {}\n", crate::text::escape(&line));
        }
        let State { is_terminal, layers, bytes, drawn } = &mut *state;
        if *is_terminal && layers.0 < layers.1 && drawn.is_none_or(|time| time.elapsed() >= REDRAW) {
            *drawn = Some(Instant::now());
            let (done, all) = (size(bytes.0), size(bytes.1));
            text += &format!("{ERASE_LINE}{} of {} layers, {done} of {all}", layers.0, layers.1);
        }
        // There is nowhere to report a failure to write to standard error.
        let _ = std::io::stderr().write_all(text.as_bytes());
    }

    pub fn say(&self, line: String) {
        self.update(|_| Some(line));
    }

    pub fn expect(&self, sizes: impl Iterator<Item = u64>) {
        self.update(|state| {
            let (count, sum) =
                sizes.fold((0, 0u64), |(count, sum), size| (count + 1, sum.saturating_add(size)));
            (state.layers, state.bytes) = ((0, count), (0, sum));
            None
        });
    }

    pub fn advance(&self, bytes: u64) {
        self.update(|state| {
            state.bytes.0 += bytes;
            None
        });
    }

    pub fn finish_layer(&self, digest: &Digest, what: &str) {
        self.update(|state| {
            state.layers.0 += 1;
            Some(format!("layer {}: {what}", digest.short()))
        });
    }

    pub fn counting<R: Read>(&self, source: R) -> impl Read {
        Counting(source, self)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.0.as_mut().and_then(|state| state.get_mut().ok()?.drawn).is_some() {
            let _ = std::io::stderr().write_all(ERASE_LINE.as_bytes());
        }
    }
}

struct Counting<'a, R>(R, &'a Progress);

impl<R: Read> Read for Counting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.advance(*count as u64))
    }
}
