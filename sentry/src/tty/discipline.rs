//! The line discipline: from keys to what a program reads, with editing, echo, signals and flow control.
//! It is plain data, and knows nothing of tasks or of waiting.

use super::output::{Output, Stop, TAB_WIDTH, is_continuation};
use crate::base::Sink;
use abi::errno::SysResult;
use abi::raw::general::*;
use abi::signal::Signal;
use abi::terminal::{PacketStatus, Termios};
use std::collections::VecDeque;

/// The most input that is processed and unread. A line may have its newline beyond this.
pub(super) const INPUT_CAPACITY: usize = 4095;
/// The most keys that wait to be processed.
pub const BACKLOG_CAPACITY: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Erase {
    Character,
    Word,
    Line,
}

pub struct Discipline {
    pub(super) termios: Termios,
    pub output: Output,
    pub(super) backlog: VecDeque<u8>,
    /// No key will come any more, so a read that would wait gives the end of the file.
    pub(super) has_input_ended: bool,
    /// What a program may read.
    pub(super) input: VecDeque<u8>,
    /// In canonical mode, the lengths of the lines in `input`. An empty one is an end of file.
    pub(super) lines: VecDeque<usize>,
    /// The line that is being typed.
    pub(super) editing: Vec<u8>,
    pub(super) next_is_literal: bool,
    /// Between the `\` and the `/` of `ECHOPRT`.
    pub(super) is_printing_erasures: bool,
    /// Signals for the foreground group, which the `Terminal` takes and sends.
    pub signals: Vec<Signal>,
    /// The status for a master in packet mode, which the `Terminal` takes.
    pub status: PacketStatus,
}

impl Discipline {
    pub fn new(termios: Termios) -> Self {
        Self {
            termios,
            output: Output::default(),
            backlog: VecDeque::new(),
            has_input_ended: false,
            input: VecDeque::new(),
            lines: VecDeque::new(),
            editing: Vec::new(),
            next_is_literal: false,
            is_printing_erasures: false,
            signals: Vec::new(),
            status: PacketStatus::empty(),
        }
    }

    pub fn termios(&self) -> Termios {
        self.termios
    }

    fn local(&self, flag: u32) -> bool {
        self.termios.local & flag != 0
    }

    fn input_flag(&self, flag: u32) -> bool {
        self.termios.input & flag != 0
    }

    fn is_key(&self, byte: u8, index: u32) -> bool {
        byte != 0 && byte == self.termios.character(index)
    }

    pub fn is_canonical(&self) -> bool {
        self.local(ICANON) && !self.local(EXTPROC)
    }

    fn has_usual_flow_control(&self) -> bool {
        self.input_flag(IXON) && self.is_key(b'\x13', VSTOP) && self.is_key(b'\x11', VSTART)
    }

    pub fn set_termios(&mut self, termios: Termios) {
        let (was_canonical, had_flow_control) = (self.is_canonical(), self.has_usual_flow_control());
        if (self.termios.local | termios.local) & EXTPROC != 0 {
            self.status |= PacketStatus::NEW_SETTINGS;
        }
        self.termios = termios;
        if self.is_canonical() != was_canonical {
            // What was typed stays: as it is for a raw reader, and as one line for a canonical one.
            self.input.extend(self.editing.drain(..));
            self.lines.clear();
            if self.is_canonical() && !self.input.is_empty() {
                self.lines.push_back(self.input.len());
            }
            (self.next_is_literal, self.is_printing_erasures) = (false, false);
        }
        if self.has_usual_flow_control() != had_flow_control {
            self.status.set(PacketStatus::NO_FLOW_CONTROL, had_flow_control);
            self.status.set(PacketStatus::FLOW_CONTROL, !had_flow_control);
        }
        if !self.input_flag(IXON) {
            self.start_output(Stop::ByKey);
        }
        self.process_backlog();
    }

    pub fn stop_output(&mut self, by: Stop) {
        if self.output.stop(by) {
            self.status = (self.status - PacketStatus::STARTED) | PacketStatus::STOPPED;
        }
    }

    pub fn start_output(&mut self, by: Stop) {
        if self.output.start(by) {
            self.status = (self.status - PacketStatus::STOPPED) | PacketStatus::STARTED;
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.output.write(&self.termios, bytes)
    }

    pub fn flush_input(&mut self) {
        self.backlog.clear();
        self.flush_processed_input();
    }

    fn flush_processed_input(&mut self) {
        self.input.clear();
        self.lines.clear();
        self.editing.clear();
        (self.next_is_literal, self.is_printing_erasures) = (false, false);
        self.status |= PacketStatus::FLUSHED_INPUT;
    }

    /// How many bytes a program could read, in all.
    pub fn available(&self) -> usize {
        self.input.len()
    }

    /// Whether a canonical read would return.
    pub fn has_line(&self) -> bool {
        !self.lines.is_empty() || self.has_input_ended
    }

    pub fn has_input_ended(&self) -> bool {
        self.has_input_ended
    }

    pub fn end_input(&mut self) {
        self.has_input_ended = true;
    }

    /// Gives what there is, but at most one line in canonical mode.
    pub fn read(&mut self, sink: &mut dyn Sink) -> SysResult<usize> {
        if self.has_input_ended && self.lines.is_empty() && !self.editing.is_empty() {
            self.end_line(None);
        }
        let limit = self.lines.front().copied().unwrap_or(self.input.len());
        let count = sink.put(&self.input.make_contiguous()[..limit])?;
        self.input.drain(..count);
        if let Some(rest) = self.lines.pop_front().map(|length| length - count).filter(|rest| *rest > 0) {
            self.lines.push_front(rest);
        }
        self.process_backlog();
        Ok(count)
    }

    pub fn receive_room(&self) -> usize {
        BACKLOG_CAPACITY.saturating_sub(self.backlog.len())
    }

    /// The caller keeps within `receive_room`.
    pub fn receive_input(&mut self, keys: &[u8]) {
        self.backlog.extend(keys);
        self.process_backlog();
    }

    /// Whether it edits and echoes lines, as a terminal does that no program has changed.
    pub fn is_cooked(&self) -> bool {
        self.is_canonical() && self.local(ECHO)
    }

    /// For keys that another terminal has echoed.
    pub fn receive_without_echo(&mut self, keys: &[u8]) {
        let local = self.termios.local;
        self.termios.local &= !(ECHO | ECHONL);
        self.receive_input(keys);
        self.termios.local = local;
    }

    /// Keys wait while a reader could make room. A line that fills the buffer alone can still be edited and
    /// ended, and loses what else is typed.
    fn process_backlog(&mut self) {
        while (self.input.len() + self.lines.len() + self.editing.len() < INPUT_CAPACITY
            || self.is_canonical() && self.lines.is_empty())
            && let Some(key) = self.backlog.pop_front()
        {
            self.process(key);
        }
    }

    fn process(&mut self, mut key: u8) {
        if self.input_flag(ISTRIP) {
            key &= 0x7f;
        }
        if self.input_flag(IUCLC) && self.local(IEXTEN) {
            key.make_ascii_lowercase();
        }
        if self.local(EXTPROC) {
            return self.input.push_back(key);
        }
        if std::mem::take(&mut self.next_is_literal) {
            return self.accept(key);
        }
        if self.input_flag(IXON) && self.is_key(key, VSTART) {
            return self.start_output(Stop::ByKey);
        }
        if self.input_flag(IXON) && self.is_key(key, VSTOP) {
            return self.stop_output(Stop::ByKey);
        }
        let signals = [(VINTR, Signal::INT), (VQUIT, Signal::QUIT), (VSUSP, Signal::TSTP)];
        if self.local(ISIG)
            && let Some((_, signal)) = signals.into_iter().find(|(index, _)| self.is_key(key, *index))
        {
            return self.interrupt(key, signal);
        }
        if self.input_flag(IXON) && self.input_flag(IXANY) {
            self.start_output(Stop::ByKey);
        }
        let is_return = key == b'\r';
        match key {
            b'\r' if self.input_flag(IGNCR) => return,
            b'\r' if self.input_flag(ICRNL) => key = b'\n',
            b'\n' if self.input_flag(INLCR) => key = b'\r',
            _ => {}
        }
        if self.is_canonical() {
            self.edit(key);
        } else if is_return && key == b'\n' {
            self.echo_if(ECHO, b"\n");
            self.input.push_back(key);
        } else {
            self.accept(key);
        }
    }

    fn interrupt(&mut self, key: u8, signal: Signal) {
        if !self.signals.contains(&signal) {
            self.signals.push(signal);
        }
        if !self.local(NOFLSH) {
            self.flush_processed_input();
            self.output.clear();
            self.status |= PacketStatus::FLUSHED_OUTPUT;
        }
        self.start_output(Stop::ByKey);
        self.echo_key(key);
    }

    fn edit(&mut self, key: u8) {
        let is_extended = self.local(IEXTEN);
        if self.is_key(key, VERASE) {
            self.erase(key, Erase::Character);
        } else if is_extended && self.is_key(key, VWERASE) {
            self.erase(key, Erase::Word);
        } else if self.is_key(key, VKILL) {
            self.erase(key, Erase::Line);
        } else if is_extended && self.is_key(key, VLNEXT) {
            self.next_is_literal = true;
            self.end_printed_erasures();
            if self.local(ECHOCTL) {
                self.echo_if(ECHO, b"^\x08");
            }
        } else if is_extended && self.local(ECHO) && self.is_key(key, VREPRINT) {
            self.end_printed_erasures();
            self.echo_key(key);
            self.echo_if(ECHO, b"\n");
            self.editing.clone().into_iter().for_each(|typed| self.echo_key(typed));
        } else if key == b'\n' {
            self.echo_if(ECHO | ECHONL, b"\n");
            self.end_line(Some(key));
        } else if self.is_key(key, VEOF) {
            self.end_line(None);
        } else if self.is_key(key, VEOL) || is_extended && self.is_key(key, VEOL2) {
            self.echo_key(key);
            self.end_line(Some(key));
        } else {
            self.accept(key);
        }
    }

    /// Takes a key that has no special meaning.
    fn accept(&mut self, key: u8) {
        self.end_printed_erasures();
        if self.editing.is_empty() {
            self.output.line_start = self.output.column;
        }
        self.echo_key(key);
        // With `PARMRK` this byte starts the report of an error, so a real one is doubled.
        let copies = std::iter::repeat_n(key, if key == 0xff && self.input_flag(PARMRK) { 2 } else { 1 });
        if !self.is_canonical() {
            self.input.extend(copies);
        } else if self.editing.len() < INPUT_CAPACITY {
            self.editing.extend(copies);
        }
    }

    fn end_line(&mut self, terminator: Option<u8>) {
        self.editing.extend(terminator);
        self.lines.push_back(self.editing.len());
        self.input.extend(self.editing.drain(..));
    }

    fn echo_if(&mut self, flags: u32, bytes: &[u8]) {
        if self.local(flags) {
            bytes.iter().for_each(|byte| self.output.put(&self.termios, *byte));
        }
    }

    /// The columns that the echo of a key other than a tab takes.
    fn width(&self, key: u8) -> usize {
        match key.is_ascii_control() {
            true => 2 * usize::from(self.local(ECHOCTL)),
            false => usize::from(!is_continuation(&self.termios, key)),
        }
    }

    fn echo_key(&mut self, key: u8) {
        if self.local(ECHO) && key != b'\t' && self.width(key) == 2 {
            self.output.put_raw(&[b'^', key ^ 0x40]);
            self.output.column += 2;
        } else {
            self.echo_if(ECHO, &[key]);
        }
    }

    fn end_printed_erasures(&mut self) {
        if std::mem::take(&mut self.is_printing_erasures) {
            self.echo_if(ECHO, b"/");
        }
    }

    fn erase(&mut self, key: u8, extent: Erase) {
        if self.editing.is_empty() {
            return;
        }
        if extent == Erase::Line && ![ECHOK, ECHOKE, ECHOE].into_iter().all(|flag| self.local(flag)) {
            self.editing.clear();
            self.end_printed_erasures();
            self.echo_key(key);
            if self.local(ECHOK) {
                self.echo_if(ECHO, b"\n");
            }
            return;
        }
        let mut is_in_word = false;
        while let Some(start) = self.editing.iter().rposition(|byte| !is_continuation(&self.termios, *byte)) {
            let first = self.editing[start];
            let is_letter = first == b'_' || char::from(first).is_alphanumeric();
            if extent == Erase::Word && is_in_word && !is_letter {
                break;
            }
            is_in_word |= is_letter;
            let character = self.editing.split_off(start);
            if extent == Erase::Character && !self.local(ECHOE | ECHOPRT) {
                self.echo_key(key);
            } else if self.local(ECHO) {
                self.show_erasure(&character);
            }
            if extent == Erase::Character {
                break;
            }
        }
        if self.editing.is_empty() {
            self.end_printed_erasures();
        }
    }

    /// Takes back the echo of a character that has just left the line.
    fn show_erasure(&mut self, character: &[u8]) {
        if self.local(ECHOPRT) {
            if !std::mem::replace(&mut self.is_printing_erasures, true) {
                self.echo_if(ECHO, b"\\");
            }
            character.iter().for_each(|byte| self.echo_key(*byte));
        } else if character.starts_with(b"\t") {
            // The tab began at a column known from the tab before it, or else from the start of the line.
            let last_tab = self.editing.iter().rposition(|byte| *byte == b'\t');
            let (origin, since) = last_tab.map_or((self.output.line_start, 0), |index| (0, index + 1));
            let column = origin + self.editing[since..].iter().map(|byte| self.width(*byte)).sum::<usize>();
            let width = TAB_WIDTH - column % TAB_WIDTH;
            self.output.put_raw(&[b'\x08'; TAB_WIDTH][..width]);
            self.output.column = self.output.column.saturating_sub(width);
        } else {
            for _ in 0..character.first().map_or(0, |first| self.width(*first)) {
                self.echo_if(ECHO, b"\x08 \x08");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUB: &str = "\x08 \x08";

    fn with(change: impl FnOnce(&mut Termios)) -> Discipline {
        let mut termios = Termios::STANDARD;
        change(&mut termios);
        Discipline::new(termios)
    }

    fn screen(line: &mut Discipline) -> String {
        let text = String::from_utf8(line.output.front().to_vec()).unwrap();
        line.output.consume(text.len());
        text
    }

    fn read(line: &mut Discipline, room: usize) -> String {
        let mut bytes = vec![0; room];
        let count = line.read(&mut &mut bytes[..]).unwrap();
        String::from_utf8(bytes[..count].to_vec()).unwrap()
    }

    #[test]
    fn a_line_is_edited_before_it_can_be_read() {
        let mut line = with(|_| {});
        line.receive_input(b"junk\x15one two \x17thrx\x7f");
        assert!(!line.has_line());
        line.receive_input(b"ee\rnext\r");
        assert_eq!(screen(&mut line), format!("junk{0}one two {0}thrx{RUB}ee\r\nnext\r\n", RUB.repeat(4)));
        assert_eq!([3, 99, 99].map(|room| read(&mut line, room)), ["one", " three\n", "next\n"]);
    }

    #[test]
    fn end_of_file_ends_a_line_and_alone_reads_as_nothing() {
        let mut line = with(|_| {});
        line.receive_input(b"ab\x04\x04");
        assert_eq!(read(&mut line, 2), "ab");
        assert!(line.has_line());
        assert_eq!(read(&mut line, 2), "");
        assert!(!line.has_line());
    }

    #[test]
    fn erasing_takes_back_the_columns_that_a_character_took() {
        let mut line = with(|termios| termios.input |= IUTF8);
        line.write(b"$ ");
        line.receive_input("é\x01\t\x7f\x7f\x7f\x7f\n".as_bytes());
        assert_eq!(screen(&mut line), format!("$ é^A\t\x08\x08\x08{}\r\n", RUB.repeat(3)));
        assert_eq!(read(&mut line, 9), "\n");
    }

    #[test]
    fn an_interrupt_discards_input_unless_it_is_quoted_or_turned_off() {
        let mut line = with(|_| {});
        line.receive_input(b"lost\n\x03\x16\x03\n");
        assert_eq!(line.signals, [Signal::INT]);
        assert_eq!(screen(&mut line), "^C^\x08^C\r\n");
        assert_eq!(read(&mut line, 9), "\x03\n");
        let mut raw = with(|termios| termios.local = 0);
        raw.receive_input(b"\x03");
        assert_eq!((read(&mut raw, 9).as_str(), raw.signals.len()), ("\x03", 0));
    }

    #[test]
    fn stopped_output_refuses_writes_and_holds_echoes() {
        let mut line = with(|_| {});
        line.receive_input(b"a\x13b");
        assert_eq!((line.write(b"x"), screen(&mut line).as_str()), (0, "a"));
        line.receive_input(b"\x11");
        assert_eq!((line.write(b"x"), screen(&mut line).as_str()), (1, "bx"));
    }

    #[test]
    fn an_overlong_line_is_cut_but_raw_input_only_waits() {
        let mut line = with(|_| {});
        line.receive_input(&[&[b'a'; 5000][..], b"\n"].concat());
        assert_eq!(read(&mut line, 9000), "a".repeat(4095) + "\n");
        let mut raw = with(|termios| termios.local = 0);
        raw.receive_input(&[b'a'; 5000]);
        assert_eq!([(); 2].map(|()| read(&mut raw, 9000).len()), [4095, 905]);
    }

    #[test]
    fn typed_input_survives_a_change_of_mode() {
        let mut line = with(|_| {});
        line.receive_input(b"a\nb");
        line.set_termios(Termios { local: 0, ..Termios::STANDARD });
        assert_eq!(line.available(), 3);
        line.set_termios(Termios::STANDARD);
        assert_eq!(read(&mut line, 9), "a\nb");
    }
}
