//! Output that is too long for one reply. It is kept outside the sandbox, so it survives a rollback and a full disk.

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

/// The most bytes of an output or a file in one reply.
pub const PAGE: usize = HEAD + TAIL;
const HEAD: usize = 8 << 10;
/// The end of an output more often has the error.
const TAIL: usize = 16 << 10;
/// How much is kept of one output, besides its tail.
const MAX_SIZE: usize = 8 << 20;
const MAX_OUTPUTS: usize = 16;

#[derive(Default)]
pub struct Output {
    start: Vec<u8>,
    tail: VecDeque<u8>,
    size: u64,
}

/// The latest outputs that a reply has named, with their ids.
#[derive(Default)]
pub struct Outputs(Mutex<VecDeque<(u64, Arc<Mutex<Output>>)>>);

/// The bytes without a last character that is cut short.
pub fn whole_characters(bytes: &[u8]) -> &[u8] {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    &bytes[..bytes.len() - if is_cut { last.len() } else { 0 }]
}

/// Adds a line in brackets, which tells it from the text.
pub fn add_note(text: &mut String, note: impl std::fmt::Display) {
    let separator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    text.push_str(&format!("{separator}[{note}]\n"));
}

impl Output {
    pub fn push(&mut self, bytes: &[u8]) {
        self.start.extend(&bytes[..bytes.len().min(MAX_SIZE - self.start.len())]);
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        self.size += bytes.len() as u64;
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn last_line(&self) -> String {
        let tail = Vec::from(self.tail.clone());
        String::from_utf8_lossy(&tail).lines().last().unwrap_or_default().into()
    }

    /// All of it, or else its start and its end.
    fn summary(&self, id: u64) -> String {
        if self.size <= PAGE as u64 {
            return String::from_utf8_lossy(&self.start).into();
        }
        let head = whole_characters(&self.start[..HEAD]);
        let tail = Vec::from_iter(self.tail.iter().copied().skip_while(|byte| byte & 0xc0 == 0x80));
        let (offset, mut text) = (head.len(), String::from_utf8_lossy(head).into_owned());
        let cut = self.size - (offset + tail.len()) as u64;
        add_note(
            &mut text,
            format_args!("{cut} bytes are cut here: call read_output with id {id} and offset {offset}"),
        );
        text + &String::from_utf8_lossy(&tail)
    }

    fn page(&self, id: u64, offset: usize) -> Result<String> {
        let kept = self.start.len();
        ensure!(offset <= kept, "the output has only {kept} bytes");
        let page = &self.start[offset..];
        let page = if page.len() > PAGE { whole_characters(&page[..PAGE]) } else { page };
        let (next, mut text) = (offset + page.len(), String::from_utf8_lossy(page).into_owned());
        if next < kept {
            add_note(
                &mut text,
                format_args!("{} bytes follow: call read_output with id {id} and offset {next}", kept - next),
            );
        } else if self.size > kept as u64 {
            let lost = self.size - kept as u64;
            add_note(&mut text, format_args!("{lost} more bytes were not kept: send such output to a file"));
        }
        Ok(text)
    }
}

impl std::io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.push(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Outputs {
    /// The text for a reply. If that is cut, the output is kept.
    pub fn show(&self, output: Output) -> String {
        if output.size <= PAGE as u64 { output.summary(0) } else { self.keep(output).0 }
    }

    /// The text for a reply, the output's id, and the output for as long as it is kept.
    pub fn keep(&self, output: Output) -> (String, u64, Weak<Mutex<Output>>) {
        let mut kept = self.0.lock();
        let id = kept.back().map_or(1, |(last, _)| last + 1);
        let (text, output) = (output.summary(id), Arc::new(Mutex::new(output)));
        if kept.len() == MAX_OUTPUTS {
            kept.pop_front();
        }
        kept.push_back((id, output.clone()));
        (text, id, Arc::downgrade(&output))
    }

    pub fn read(&self, id: u64, offset: usize) -> Result<String> {
        let kept = self.0.lock();
        let found = kept.iter().find(|(known, _)| *known == id);
        let (_, output) =
            found.with_context(|| format!("there is no output {id}: the last {MAX_OUTPUTS} are kept"))?;
        output.lock().page(id, offset)
    }
}
