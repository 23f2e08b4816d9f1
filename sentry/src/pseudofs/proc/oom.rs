//! /proc/PID/oom_score, and the two files that adjust it.

use super::ProcSubject;
use crate::kernel::prelude::*;
use crate::pseudofs::synthetic::line;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

const NEVER: i32 = -1000;
const FIRST: i32 = 1000;
/// The same two on the scale of `oom_adj`.
const OLD_NEVER: i32 = -17;
const OLD_FIRST: i32 = 15;

fn adjustment_of(subject: &ProcSubject) -> SysResult<i32> {
    Ok(subject.task()?.process.oom_score_adjustment.load(Relaxed))
}

fn parse(text: &[u8], range: RangeInclusive<i32>) -> SysResult<i32> {
    let value = str::from_utf8(text).ok().and_then(|text| text.trim_end_matches('\0').trim().parse().ok());
    value.filter(|value| range.contains(value)).or_errno(EINVAL)
}

fn adjust(writer: &Task, subject: &ProcSubject, value: i32) -> SysResult<()> {
    if value < 0 && !writer.credentials().has(Caps::SYS_RESOURCE) {
        return err(EACCES);
    }
    subject.task()?.process.oom_score_adjustment.store(value, Relaxed);
    Ok(())
}

/// The process's thousandths of the sandbox's memory and its adjustment, scaled from -1000..=2000 to 0..=2000.
pub fn score(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let (task, adjustment) = (subject.task()?, adjustment_of(subject)?);
    if adjustment == NEVER || task.memory().is_err() {
        return line(0);
    }
    let share = (task.resident().total.saturating_mul(1000) / task.kernel.memory_bytes().max(1)).min(1000);
    line((share as i32 + adjustment - NEVER) * 2 / 3)
}

pub fn adjustment(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    line(adjustment_of(subject)?)
}

pub fn set_adjustment(writer: &Task, subject: &ProcSubject, text: &[u8]) -> SysResult<()> {
    adjust(writer, subject, parse(text, NEVER..=FIRST)?)
}

pub fn old_adjustment(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    line((adjustment_of(subject)? * OLD_NEVER / NEVER).min(OLD_FIRST))
}

pub fn set_old_adjustment(writer: &Task, subject: &ProcSubject, text: &[u8]) -> SysResult<()> {
    let value = parse(text, OLD_NEVER..=OLD_FIRST)?;
    adjust(writer, subject, if value == OLD_FIRST { FIRST } else { value * NEVER / OLD_NEVER })
}
