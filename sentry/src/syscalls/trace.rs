//! `--strace`: a line for each syscall, with its arguments decoded and its result.

use super::table::{ArgType, TABLE};
use crate::kernel::prelude::*;
use abi::signal::Signal;
use abi::sysno;

const SHOWN_BYTES: usize = 48;
const SHOWN_TEXT: usize = 1024;
const SHOWN_STRINGS: usize = 32;

/// A call whose inputs have been decoded, before it could change them.
pub struct Call {
    name: String,
    shapes: &'static [ArgType],
    arguments: [u64; 6],
    shown: Vec<String>,
    began: std::time::Instant,
}

fn quoted(bytes: &[u8], is_cut: bool) -> String {
    format!("\"{}\"{}", bytes.escape_ascii(), if is_cut { "..." } else { "" })
}

fn pointer(value: u64) -> String {
    if value == 0 { "NULL".into() } else { format!("{value:#x}") }
}

fn bytes(task: &Task, address: u64, count: u64) -> String {
    let mut bytes = vec![0; SHOWN_BYTES.min(count as usize)];
    task.read_bytes(UserAddr(address), &mut bytes)
        .map_or_else(|_| pointer(address), |()| quoted(&bytes, count > SHOWN_BYTES as u64))
}

fn text(task: &Task, address: u64) -> String {
    match task.read_c_string(UserAddr(address), SHOWN_TEXT) {
        Ok(text) => quoted(&text, false),
        Err(ENAMETOOLONG) => bytes(task, address, u64::MAX),
        Err(_) => pointer(address),
    }
}

fn text_list(task: &Task, address: u64) -> String {
    let list = UserAddr(address).cast::<u64>();
    let entries = (0..).map_while(|index| {
        list.at(index).and_then(|entry| task.read(entry)).ok().filter(|entry| *entry != 0)
    });
    let mut shown: Vec<_> = entries.take(SHOWN_STRINGS + 1).map(|entry| text(task, entry)).collect();
    shown.iter_mut().skip(SHOWN_STRINGS).for_each(|extra| *extra = "...".into());
    format!("[{}]", shown.join(", "))
}

fn show(task: &Task, shape: ArgType, value: u64, next: u64) -> String {
    match shape {
        ArgType::Descriptor if value as i32 == Fd::CWD.0 => "AT_FDCWD".into(),
        ArgType::Int | ArgType::Descriptor => (value as i32).to_string(),
        ArgType::Long => (value as i64).to_string(),
        ArgType::Size => value.to_string(),
        ArgType::Hex => format!("{value:#x}"),
        ArgType::Octal => format!("0{:o}", value as u32),
        ArgType::SignalNumber => Signal::new(value as i32)
            .map_or_else(|_| (value as i32).to_string(), |signal| format!("{signal:?}")),
        ArgType::Flags(names) => names(value),
        ArgType::Text => text(task, value),
        ArgType::TextList => text_list(task, value),
        ArgType::InBytes => bytes(task, value, next),
        ArgType::Pointer | ArgType::In(_) | ArgType::InArray(_) | ArgType::OutBytes => pointer(value),
    }
}

impl Call {
    pub fn begin(task: &Task, number: u32, arguments: [u64; 6]) -> Self {
        let shapes =
            TABLE.get(number as usize).copied().flatten().map_or(&[ArgType::Hex; 6][..], |row| row.shapes);
        let next = |index| arguments.get(index + 1).copied().unwrap_or(0);
        let shown = shapes
            .iter()
            .zip(arguments)
            .enumerate()
            .map(|(index, (shape, value))| show(task, *shape, value, next(index)))
            .collect();
        Errno::forget_origin();
        Self {
            name: sysno::name(number).map_or_else(|| format!("syscall_{number}"), Into::into),
            shapes,
            arguments,
            shown,
            began: std::time::Instant::now(),
        }
    }

    pub fn end(mut self, task: &Task, result: SysResult<u64>) {
        // Before anything else can make an error.
        let origin =
            result.err().and_then(Errno::origin).map(|it| format!(" at {}:{}", it.file(), it.line()));
        let took = self.began.elapsed().as_secs_f64();
        for ((shape, value), shown) in self.shapes.iter().zip(self.arguments).zip(&mut self.shown) {
            if let (ArgType::OutBytes, Ok(count)) = (shape, result) {
                *shown = bytes(task, value, count);
            }
        }
        let result = match result {
            _ if task.is_exiting() => "?".into(),
            Ok(value) if value > u32::MAX.into() => format!("{value:#x}"),
            Ok(value) => value.to_string(),
            Err(code) if code.is_restart() => format!("? {code:?}"),
            Err(error) => format!("-1 {error:?} ({error})"),
        };
        log::info!(target: "strace", "[{}] {}({}) = {result} <{took:.6}>{}", task.tid(), self.name, self.shown.join(", "), origin.unwrap_or_default());
    }
}

pub fn trace_fault(task: &Task, fault: &platform::Fault) {
    let rip = task.context.lock().instruction_pointer();
    log::info!(target: "strace", "[{}] --- {:?} code {} for {:#x} at {rip:#x} ---", task.tid(), fault.signal, fault.code, fault.address);
}
