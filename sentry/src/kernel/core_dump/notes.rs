//! The notes of a core file: what a debugger needs besides the memory.

use crate::kernel::prelude::*;
use crate::mm::{MemoryManager, Vma};
use abi::elf::note;
use abi::memory::PAGE_SIZE;
use abi::signal::SigInfo;
use abi::time::Timeval;
use platform::FpState;
use std::ops::Range;
use zerocopy::IntoBytes;

/// `kernel.core_file_note_size_limit`
const MAX_FILES_NOTE: usize = 4 << 20;

fn encode(kind: u32, parts: &[&[u8]]) -> Vec<u8> {
    encode_for(b"CORE\0", kind, parts)
}

fn encode_for(owner: &[u8], kind: u32, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let mut bytes = [owner.len() as u32, body.len() as u32, kind].as_bytes().to_vec();
    for part in [owner, &body] {
        bytes.extend(part);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

/// `first`, then the ids of the parent, the group and the session.
fn ids(task: &Task, first: Pid) -> [Pid; 4] {
    let process = &task.process;
    [first, process.parent_pid(), process.group().id, process.session().id].map(|id| task.pid_to_user(id))
}

/// `struct elf_prstatus`, and the vector registers.
pub async fn of_thread(task: &Task, info: &SigInfo) -> Vec<u8> {
    let xsave = async { task.thread()?.fp_state().await }.await.map(FpState::to_area);
    let (own, children) = (task.cpu_time(), task.process.children_usage().cpu);
    let mut notes = encode(
        note::STATUS,
        &[
            [info.number, 0, 0, info.number].as_bytes(),
            [task.pending_signals().0, task.signal_mask().0].as_bytes(),
            ids(task, task.tid()).as_bytes(),
            [own.user, own.system, children.user, children.system].map(Timeval::from).as_bytes(),
            task.user_regs().general().as_bytes(),
            u64::from(xsave.is_ok()).as_bytes(),
        ],
    );
    if let Ok(xsave) = xsave {
        for (kind, owner, contents) in crate::arch::user_regs::fp_notes(&xsave) {
            notes.extend(encode_for(owner, kind, &[contents]));
        }
    }
    notes
}

pub fn of_process(
    task: &Task,
    memory: &MemoryManager,
    info: &SigInfo,
    vmas: &[(Range<u64>, Vma)],
) -> Vec<u8> {
    let (layout, who) = (memory.layout(), task.credentials());
    let (mut name, mut command) = (task.info.lock().name.clone(), [0; 80]);
    name.resize(16, 0);
    let length = layout.arguments.end.saturating_sub(layout.arguments.start).min(79) as usize;
    let length = task.read_remotely(UserAddr(layout.arguments.start), &mut command[..length]);
    command[..length].iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
    let nice = task.info.lock().scheduling.nice as u8;
    // `struct elf_prpsinfo`
    let summary = encode(
        note::PROCESS,
        &[
            &[0, b'R', 0, nice],
            &[0; 12],
            [task.uid_to_user(who.uid.real), task.gid_to_user(who.gid.real)].as_bytes(),
            ids(task, task.process.pid).as_bytes(),
            &name,
            &command,
        ],
    );
    let vector = encode(note::AUXILIARY_VECTOR, &[layout.auxiliary_vector.as_bytes()]);
    [summary, encode(note::SIGNAL, &[info.as_bytes()]), vector, mapped_files(task, vmas)].concat()
}

/// Nothing if it would be too large.
fn mapped_files(task: &Task, vmas: &[(Range<u64>, Vma)]) -> Vec<u8> {
    let (mut places, mut paths) = (Vec::new(), Vec::new());
    for (range, mapped) in vmas.iter().filter_map(|(range, vma)| Some((range, vma.file.as_ref()?))) {
        places.push([range.start, range.end, mapped.offset_of(range.start) / PAGE_SIZE]);
        paths.extend(mapped.file.location.path(task).into_iter().chain([0]));
        if paths.len() > MAX_FILES_NOTE {
            return Vec::new();
        }
    }
    encode(note::FILES, &[[places.len() as u64, PAGE_SIZE].as_bytes(), places.as_bytes(), &paths])
}
