//! The host syscalls that gofer and Sentry may make, each with its reason. One that `fail`s never runs.

use super::seccomp::{Check, Rule, allow, allow_if, fail, none_of_bits, one_of};
use abi::errno::{EACCES, EINTR, EINVAL, ENOSYS};
use abi::sysno;

const fn flags(bits: i32) -> u32 {
    bits as u32
}

/// The `clone` flags with which the C library makes a thread. No others are allowed, so no process and no namespace.
const THREAD: u32 = flags(
    libc::CLONE_VM
        | libc::CLONE_FS
        | libc::CLONE_FILES
        | libc::CLONE_SIGHAND
        | libc::CLONE_THREAD
        | libc::CLONE_SYSVSEM
        | libc::CLONE_SETTLS
        | libc::CLONE_PARENT_SETTID
        | libc::CLONE_CHILD_CLEARTID,
);
/// Waits and wakes, without priority inheritance or requeueing.
const PLAIN_FUTEX: Check = Check {
    argument: 1,
    mask: flags(libc::FUTEX_CMD_MASK),
    values: &[flags(libc::FUTEX_WAIT), flags(libc::FUTEX_WAKE), flags(libc::FUTEX_WAIT_BITSET)],
};
const NOT_EXECUTABLE: Check = none_of_bits(2, flags(libc::PROT_EXEC));
const OWN_THREAD: Check = one_of(0, &[0]);
const UNIX: Check = one_of(0, &[flags(libc::AF_UNIX)]);
const SOCKET_KIND: u32 = 0xf;

pub const SENTRY: &[&[Rule]] = &[COMMON, THREADS, KERNEL];
pub const SENTRY_WITH_PTRACE: &[&[Rule]] = &[COMMON, THREADS, KERNEL, TRACING];
pub const GOFER: &[&[Rule]] = &[COMMON, GOFER_HEAP, THREADS, FILES];
pub const GOFER_WITH_SOCKETS: &[&[Rule]] = &[COMMON, GOFER_HEAP, THREADS, FILES, UNIX_SOCKETS];
pub const NETWORK_GOFER: &[&[Rule]] = &[COMMON, GOFER_HEAP, SOCKETS];
pub const IMAGE_JOB: &[&[Rule]] = &[COMMON, GOFER_HEAP, LAYERS];

/// What any Rust program needs, and the channels between gofer and Sentry.
const COMMON: &[Rule] = &[
    // The heap. No new code is ever mapped.
    allow(sysno::brk),
    allow_if(sysno::mmap, &[NOT_EXECUTABLE, none_of_bits(3, flags(libc::MAP_HUGETLB | libc::MAP_LOCKED))]),
    allow_if(sysno::mprotect, &[NOT_EXECUTABLE]),
    allow(sysno::mremap),
    allow(sysno::munmap),
    // Waiting, and ending.
    allow_if(sysno::futex, &[PLAIN_FUTEX]),
    allow(sysno::exit_group),
    // The host restarts a timed wait with this after a stop. It fails, and the caller waits again.
    fail(sysno::restart_syscall, EINTR),
    // The clocks that the host's vDSO cannot serve.
    allow(sysno::clock_gettime),
    // Messages, the log, and the descriptors that messages carry.
    allow(sysno::read),
    allow(sysno::write),
    allow_if(sysno::sendmsg, &[none_of_bits(2, !flags(libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT))]),
    allow_if(sysno::recvmsg, &[none_of_bits(2, !flags(libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT))]),
    allow(sysno::close),
    // Rust's standard library uses it to name a thread, and ignores a failure.
    fail(sysno::gettid, ENOSYS),
];

const GOFER_HEAP: &[Rule] = &[
    // Giving pages back. The C library also tries to guard a thread's stack with it.
    allow_if(sysno::madvise, &[one_of(2, &[flags(libc::MADV_DONTNEED)])]).or_fail(EINVAL),
];

const THREADS: &[Rule] = &[
    // Starting, pinning and ending.
    allow_if(sysno::clone, &[one_of(0, &[THREAD])]),
    allow(sysno::rt_sigprocmask),
    allow_if(sysno::sched_setaffinity, &[OWN_THREAD]),
    allow(sysno::exit),
    // A contended lock, and the worker that spins.
    allow(sysno::sched_yield),
    // The C library ends the process if a new thread cannot register as the first one did.
    allow(sysno::rseq),
    // A filter cannot read the flags of clone3, so the C library must fall back on clone.
    fail(sysno::clone3, ENOSYS),
    // The C library and Rust's try these in a new thread, and ignore a failure.
    fail(sysno::set_robust_list, ENOSYS),
    fail(sysno::sigaltstack, ENOSYS),
    fail(sysno::rt_sigaction, ENOSYS),
    fail(sysno::prctl, ENOSYS),
    fail(sysno::sched_getaffinity, ENOSYS),
];

const NOTIFY_RECEIVE: u32 = 0xc050_2100;
const NOTIFY_SEND: u32 = 0xc018_2101;
const NOTIFY_ADD_DESCRIPTOR: u32 = 0x4018_2103;
const NOTIFY_SET_FLAGS: u32 = 0x4008_2104;

const KERNEL: &[Rule] = &[
    // Approving the stubs' injected calls, and asking whether inotify or a pipe holds anything.
    allow_if(
        sysno::ioctl,
        &[one_of(
            1,
            &[NOTIFY_RECEIVE, NOTIFY_SEND, NOTIFY_ADD_DESCRIPTOR, NOTIFY_SET_FLAGS, libc::FIONREAD as u32],
        )],
    ),
    // Guest memory. Only stubs are in the Sentry's PID namespace.
    allow(sysno::process_vm_readv),
    allow(sysno::process_vm_writev),
    // As in a gofer, and also for freed slots and the headroom under a memory limit.
    allow_if(
        sysno::madvise,
        &[one_of(2, &[flags(libc::MADV_DONTNEED), flags(libc::MADV_REMOVE), flags(libc::MADV_FREE)])],
    )
    .or_fail(EINVAL),
    // Interrupting, ending and reaping stubs.
    allow(sysno::kill),
    allow(sysno::wait4),
    // Workers ask for short time slices.
    allow_if(sysno::sched_setattr, &[OWN_THREAD]),
    // Which core a worker is on, where the host has no vDSO.
    allow(sysno::getcpu),
    // The monitor waits for descriptors and timers.
    allow(sysno::epoll_ctl),
    allow(sysno::epoll_pwait),
    allow(sysno::timerfd_settime),
    // The readiness of the caller's streams.
    allow(sysno::ppoll),
    // Ending one direction of a stream that the network gofer has connected. No call here could connect it again.
    allow_if(sysno::shutdown, &[one_of(1, &[flags(libc::SHUT_WR)])]),
    // Shared memory, and tmpfs files that are mapped.
    allow_if(sysno::memfd_create, &[none_of_bits(1, libc::MFD_HUGETLB)]),
    // The contents of files that the gofer has opened.
    allow(sysno::pread64),
    allow(sysno::pwritev2),
    allow(sysno::lseek),
    allow(sysno::fstat),
    allow(sysno::ftruncate),
    allow(sysno::fallocate),
    allow(sysno::fsync),
    allow(sysno::fdatasync),
    // Guests' locks, mirrored on the host; the access mode of a stream; and a copy to close, for its error.
    allow(sysno::flock),
    allow_if(
        sysno::fcntl,
        &[one_of(
            1,
            &[
                flags(libc::F_OFD_SETLK),
                flags(libc::F_OFD_GETLK),
                flags(libc::F_GETFL),
                flags(libc::F_GETFD),
                flags(libc::F_DUPFD_CLOEXEC),
            ],
        )],
    ),
    // Guests' random bytes.
    allow(sysno::getrandom),
    // malloc looks for its settings in /proc and /sys.
    fail(sysno::openat, EACCES),
];

const TRACING: &[Rule] = &[
    // Stopping stubs at each syscall, and reading and setting their registers.
    allow_if(
        sysno::ptrace,
        &[one_of(
            0,
            &[
                libc::PTRACE_SYSEMU,
                libc::PTRACE_CONT,
                libc::PTRACE_GETREGS,
                libc::PTRACE_SETREGS,
                libc::PTRACE_GETREGSET,
                libc::PTRACE_SETREGSET,
                libc::PTRACE_GETSIGINFO,
                libc::PTRACE_GETEVENTMSG,
                libc::PTRACE_GET_SYSCALL_INFO,
            ],
        )],
    ),
];

const FILES: &[Rule] = &[
    // Pinning and opening files.
    allow(sysno::open),
    allow(sysno::openat),
    allow(sysno::openat2),
    allow_if(
        sysno::fcntl,
        &[one_of(1, &[flags(libc::F_DUPFD_CLOEXEC), flags(libc::F_GETFD), flags(libc::F_GETFL)])],
    ),
    // Reading names and attributes.
    allow(sysno::statx),
    allow(sysno::fstatfs),
    allow(sysno::readlinkat),
    allow(sysno::getdents64),
    allow(sysno::lseek),
    allow(sysno::inotify_add_watch),
    allow(sysno::inotify_rm_watch),
    // Changing names. No device is ever made.
    allow(sysno::mkdirat),
    allow_if(
        sysno::mknodat,
        &[Check { argument: 2, mask: libc::S_IFMT, values: &[libc::S_IFIFO, libc::S_IFSOCK] }],
    ),
    allow(sysno::symlinkat),
    allow(sysno::linkat),
    allow(sysno::unlinkat),
    allow_if(sysno::renameat2, &[none_of_bits(4, libc::RENAME_WHITEOUT)]),
    // Changing attributes.
    allow(sysno::fchmodat),
    allow(sysno::fchownat),
    allow(sysno::utimensat),
    allow(sysno::ftruncate),
    allow(sysno::fsync),
    // A guest's sync, which must reach the files that it has closed.
    allow(sysno::syncfs),
    // Extended attributes.
    allow(sysno::getxattr),
    allow(sysno::setxattr),
    allow(sysno::listxattr),
    allow(sysno::llistxattr),
    allow(sysno::removexattr),
    // The keys of the hash tables in which git's settings are read.
    allow(sysno::getrandom),
    // New channels to the Sentry. A datagram socket could send to a host's socket in an export.
    allow(sysno::pipe2),
    allow_if(
        sysno::socketpair,
        &[UNIX, Check { argument: 1, mask: SOCKET_KIND, values: &[flags(libc::SOCK_STREAM)] }],
    ),
];

const UNIX_SOCKETS: &[Rule] = &[
    // Streams between a pod's containers. The gofer's root and its network namespace are empty, so only its exports
    // have any address.
    allow_if(
        sysno::socket,
        &[UNIX, Check { argument: 1, mask: SOCKET_KIND, values: &[flags(libc::SOCK_STREAM)] }],
    ),
    allow(sysno::bind),
    allow(sysno::listen),
    allow(sysno::ppoll),
    allow(sysno::accept4),
    allow(sysno::connect),
    // Whether the other end is a gofer's.
    allow(sysno::getpeername),
    allow_if(
        sysno::getsockopt,
        &[one_of(1, &[flags(libc::SOL_SOCKET)]), one_of(2, &[flags(libc::SO_PEERCRED)])],
    ),
];

const SOCKETS: &[Rule] = &[
    // TCP, UDP and ping, and no other kind of socket.
    allow_if(
        sysno::socket,
        &[
            one_of(0, &[flags(libc::AF_INET), flags(libc::AF_INET6)]),
            Check {
                argument: 1,
                mask: SOCKET_KIND,
                values: &[flags(libc::SOCK_STREAM), flags(libc::SOCK_DGRAM)],
            },
            one_of(2, &[0, flags(libc::IPPROTO_ICMP), flags(libc::IPPROTO_ICMPV6)]),
        ],
    ),
    allow(sysno::connect),
    allow(sysno::bind),
    allow(sysno::listen),
    allow(sysno::accept4),
    allow(sysno::shutdown),
    allow(sysno::getsockname),
    allow(sysno::writev),
    allow(sysno::sendto),
    allow(sysno::recvfrom),
    // The outcome of a connection; and no delay, keep-alive, linger, reuse, dual stack, broadcast and error reports.
    allow_if(
        sysno::getsockopt,
        &[one_of(1, &[flags(libc::SOL_SOCKET)]), one_of(2, &[flags(libc::SO_ERROR)])],
    ),
    allow_if(
        sysno::setsockopt,
        &[one_of(
            2,
            &[
                flags(libc::TCP_NODELAY),
                flags(libc::SO_KEEPALIVE),
                flags(libc::SO_LINGER),
                flags(libc::SO_REUSEADDR),
                flags(libc::IPV6_V6ONLY),
                flags(libc::SO_BROADCAST),
                flags(libc::IP_RECVERR),
                flags(libc::IPV6_RECVERR),
            ],
        )],
    ),
    // Channels and relays. A pair of datagram sockets could send to the host's abstract names.
    allow_if(
        sysno::socketpair,
        &[
            UNIX,
            Check {
                argument: 1,
                mask: SOCKET_KIND,
                values: &[flags(libc::SOCK_STREAM), flags(libc::SOCK_SEQPACKET)],
            },
        ],
    ),
    // Waiting for all of them. Debug builds also check that a descriptor is open and does not block.
    allow(sysno::epoll_ctl),
    allow(sysno::epoll_wait),
    // Waiting until the supervisor's socket has room for an event.
    allow(sysno::ppoll),
    allow_if(
        sysno::fcntl,
        &[one_of(1, &[flags(libc::F_DUPFD_CLOEXEC), flags(libc::F_GETFD), flags(libc::F_GETFL)])],
    ),
    // The ids of DNS queries, and the keys of TLS.
    allow(sysno::getrandom),
    // malloc looks for its settings in /proc and /sys.
    fail(sysno::openat, EACCES),
];

const LAYERS: &[Rule] = &[
    // Reading and writing a blob, and skipping through an archive.
    allow(sysno::pread64),
    allow(sysno::pwrite64),
    allow(sysno::ftruncate),
    allow(sysno::lseek),
    // Debug builds check that a descriptor is open.
    allow_if(sysno::fcntl, &[one_of(1, &[flags(libc::F_GETFD)])]),
    // malloc looks for its settings in /proc and /sys.
    fail(sysno::openat, EACCES),
];

#[cfg(test)]
mod tests {
    use super::*;

    fn names(lists: &[&[Rule]]) -> Vec<&'static str> {
        let mut names: Vec<_> = lists.concat().iter().filter_map(Rule::reaches_host).collect();
        names.sort_unstable();
        names
    }

    #[test]
    fn the_threat_model_has_the_exact_lists() {
        let page = include_str!("../../../docs/reference/threat-model.md");
        for (who, lists) in [
            ("Sentry", SENTRY),
            ("Sentry, also under ptrace", &SENTRY_WITH_PTRACE[SENTRY.len()..]),
            ("File gofer", GOFER),
            ("File gofer, also with a pod's emptyDir", &GOFER_WITH_SOCKETS[GOFER.len()..]),
            ("Network gofer", NETWORK_GOFER),
            ("A process that unpacks an image", IMAGE_JOB),
        ] {
            let names = names(lists);
            let row = format!("\n| {who} | {} | `{}` |\n", names.len(), names.join(" "));
            assert!(page.contains(&row), "docs/reference/threat-model.md lacks:{row}");
        }
        assert!(names(SENTRY_WITH_PTRACE).len() <= 45);
    }
}
