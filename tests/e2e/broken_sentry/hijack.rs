//! Taking over a running Sentry, as an exploit would: the test makes host syscalls in it, and speaks on its sockets.

use crate::harness::status_field;
use abi::errno::*;
use gofer::protocol::{Reply, Request, WatchId};
use gofer::wire;
use rustix::net::{SocketAddrUnix, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Done(u64),
    Failed(Errno),
    /// By the filter, which would have ended the process.
    Refused,
}

/// The first thread of a process, which runs nothing but the test's calls until this is dropped.
pub struct Hijacked {
    pid: u32,
    original: libc::user_regs_struct,
    site: u64,
    /// The top of the free part of its stack.
    scratch: u64,
}

fn memory_of(pid: u32) -> File {
    File::options().read(true).write(true).open(format!("/proc/{pid}/mem")).unwrap()
}

/// The highest `syscall` instruction of a process, outside the host's own pages. A stub's is one that its filter trusts.
pub fn syscall_site(pid: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let search = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).unwrap());
        let mut code = vec![0; (end - start) as usize];
        memory_of(pid).read_exact_at(&mut code, start).ok()?;
        Some(start + code.windows(2).rposition(|pair| pair == b"\x0f\x05")? as u64)
    };
    maps.lines().rev().filter(|line| line.contains(" r-x") && !line.ends_with(']')).find_map(search).unwrap()
}

pub fn set_call(registers: &mut libc::user_regs_struct, site: u64, number: i64, arguments: &[u64]) {
    let all = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9] = all;
    (registers.rip, registers.rax, registers.orig_rax) = (site, number as u64, u64::MAX);
}

pub fn to_registers(bytes: [u8; size_of::<libc::user_regs_struct>()]) -> libc::user_regs_struct {
    // SAFETY: the structure is plain integers.
    unsafe { std::mem::transmute(bytes) }
}

pub fn to_bytes(registers: libc::user_regs_struct) -> [u8; size_of::<libc::user_regs_struct>()] {
    // SAFETY: the structure is plain integers, with no padding.
    unsafe { std::mem::transmute(registers) }
}

impl Hijacked {
    pub fn new(pid: u32) -> Self {
        let mut process = Self { pid, original: to_registers([0; _]), site: syscall_site(pid), scratch: 0 };
        assert!(process.request(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD as usize));
        assert!(process.request(libc::PTRACE_INTERRUPT, 0) && libc::WIFSTOPPED(process.wait()));
        process.original = process.registers();
        process.scratch = process.original.rsp - 256;
        process
    }

    fn request(&self, request: u32, data: usize) -> bool {
        // SAFETY: each caller passes a value, or the address of a whole set of registers.
        unsafe { libc::ptrace(request, self.pid, 0usize, data) == 0 }
    }

    fn wait(&self) -> i32 {
        let mut status = 0;
        // SAFETY: `status` is a live local.
        assert!(unsafe { libc::waitpid(self.pid as i32, &mut status, libc::__WALL) } > 0);
        status
    }

    fn registers(&self) -> libc::user_regs_struct {
        let mut registers = self.original;
        assert!(self.request(libc::PTRACE_GETREGS, &raw mut registers as usize));
        registers
    }

    /// Copies bytes into the process, and returns their address.
    pub fn put(&mut self, bytes: &[u8]) -> u64 {
        self.scratch = (self.scratch - bytes.len() as u64) & !15;
        memory_of(self.pid).write_all_at(bytes, self.scratch).unwrap();
        self.scratch
    }

    pub fn put_words(&mut self, words: &[u64]) -> u64 {
        self.put(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
    }

    pub fn get<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        memory_of(self.pid).read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    /// The error is the signal that killed it. Any other signal is dropped.
    pub fn try_call(&self, number: i64, arguments: &[u64]) -> Result<Verdict, i32> {
        let mut registers = self.original;
        set_call(&mut registers, self.site, number, arguments);
        self.request(libc::PTRACE_SETREGS, &raw const registers as usize);
        let mut stops = 0;
        while stops < 2 {
            self.request(libc::PTRACE_SYSCALL, 0);
            match self.wait() {
                status if libc::WIFSTOPPED(status) => {
                    stops += u8::from(libc::WSTOPSIG(status) == SYSCALL_STOP)
                }
                status => return Err(libc::WTERMSIG(status)),
            }
        }
        let pending = u64::from_str_radix(&status_field(self.pid, "SigPnd").unwrap(), 16).unwrap();
        Ok(match self.registers().rax as i64 {
            _ if pending >> (libc::SIGSYS - 1) & 1 == 1 => Verdict::Refused,
            error @ -4095..0 => Verdict::Failed(Errno::from_raw(-error as i32)),
            value => Verdict::Done(value as u64),
        })
    }

    pub fn call(&self, number: i64, arguments: &[u64]) -> Verdict {
        self.try_call(number, arguments).unwrap()
    }
}

impl Drop for Hijacked {
    fn drop(&mut self) {
        // One more call drops the signal of a refusal.
        if self.request(libc::PTRACE_SETREGS, &raw const self.original as usize)
            && self.try_call(libc::SYS_sched_yield, &[]).is_ok()
        {
            self.request(libc::PTRACE_SETREGS, &raw const self.original as usize);
            self.request(libc::PTRACE_DETACH, 0);
        }
    }
}

/// A process's descriptors: the number of each, its name, and a copy.
pub fn descriptors(pid: u32) -> Vec<(u64, PathBuf, OwnedFd)> {
    let process = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).unwrap();
    let copy = |entry: fs::DirEntry| {
        let number: i32 = entry.file_name().to_str()?.parse().ok()?;
        let fd = pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok()?;
        Some((number as u64, entry.path().read_link().ok()?, fd))
    };
    let all: Vec<_> = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().filter_map(copy).collect();
    assert!(!all.is_empty());
    all
}

/// The Sentry's ends of the sockets that the supervisor made between it and `peer`.
pub fn links(supervisor: u32, sentry: u32, peer: u32) -> Vec<OwnedFd> {
    let sockets = |pid| {
        let is_link = |fd: &OwnedFd| {
            sockopt::socket_peercred(fd).is_ok_and(|it| it.pid.as_raw_pid() as u32 == supervisor)
        };
        let is_unix = |fd: &OwnedFd| sockopt::socket_domain(fd) == Ok(rustix::net::AddressFamily::UNIX);
        descriptors(pid).into_iter().map(|(.., fd)| fd).filter(is_unix).filter(is_link).collect::<Vec<_>>()
    };
    // An end that has been given a name can be told from the other.
    let name = |fd: &OwnedFd| {
        rustix::net::bind(fd, &SocketAddrUnix::new_unnamed()).unwrap();
        Some(rustix::net::getsockname(fd).unwrap())
    };
    let names: Vec<_> = sockets(peer).iter().map(name).collect();
    sockets(sentry)
        .into_iter()
        .filter(|fd| rustix::net::getpeername(fd).is_ok_and(|it| names.contains(&it)))
        .collect()
}

/// A channel to the file gofer, on which anything can be asked.
pub struct Channel {
    incoming: File,
    pub outgoing: File,
    descriptors: OwnedFd,
}

impl Channel {
    pub fn new(control: &OwnedFd) -> Self {
        wire::send(control, &0usize, &[]).unwrap();
        let [incoming, outgoing, descriptors] = wire::receive::<bool>(control).unwrap().1.try_into().unwrap();
        Self { incoming: incoming.into(), outgoing: outgoing.into(), descriptors }
    }

    pub fn ask(&mut self, request: &Request, fd: Option<BorrowedFd<'_>>) -> SysResult<(Reply, Vec<OwnedFd>)> {
        let mut frame = Vec::new();
        wire::encode(&((Vec::<WatchId>::new(), request), fd.is_some()), &mut frame).unwrap();
        fd.inspect(|fd| _ = wire::send_bytes(self.descriptors.as_fd(), &[0], &[*fd]).unwrap());
        self.outgoing.write_all(&frame).unwrap();
        let mut header = [0; wire::HEADER];
        self.incoming.read_exact(&mut header).unwrap();
        frame.resize(wire::body_length(header).unwrap(), 0);
        self.incoming.read_exact(&mut frame).unwrap();
        let (reply, has_fds): (Result<Reply, i32>, bool) = wire::decode(&frame).unwrap();
        let fds = has_fds.then(|| wire::receive_some(self.descriptors.as_fd(), &mut [0]).unwrap().1);
        Ok((reply.map_err(Errno::from_raw)?, fds.unwrap_or_default()))
    }
}
