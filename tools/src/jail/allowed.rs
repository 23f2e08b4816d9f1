//! The host syscalls that gofer and Sentry may make, each with its reason.

use super::seccomp::{Check, Rule, allow, allow_if, fail, none_of_bits, one_of};
use abi::errno::{EACCES, ENOSYS};
use abi::sysno;

const fn flags(bits: i32) -> u32 {
    bits as u32
}

/// How the C library makes a thread. Nothing else passes: no process and no namespace.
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

/// What any Rust program with threads needs, and the channels between gofer and Sentry.
pub const COMMON: &[Rule] = &[
    // The heap and the stacks of threads. No new code is ever mapped.
    allow(sysno::brk),
    allow_if(sysno::mmap, &[NOT_EXECUTABLE]),
    allow_if(sysno::mprotect, &[NOT_EXECUTABLE]),
    allow(sysno::mremap),
    allow(sysno::munmap),
    allow_if(
        sysno::madvise,
        &[one_of(2, &[flags(libc::MADV_DONTNEED), flags(libc::MADV_REMOVE), flags(libc::MADV_DONTFORK)])],
    ),
    // Threads: starting, pinning, locking and ending.
    allow_if(sysno::clone, &[one_of(0, &[THREAD])]),
    allow(sysno::rt_sigprocmask),
    allow(sysno::sched_setaffinity),
    allow(sysno::sched_yield),
    allow_if(sysno::futex, &[PLAIN_FUTEX]),
    allow(sysno::exit),
    allow(sysno::exit_group),
    // The C library ends the process if a new thread cannot register as the first one did.
    allow(sysno::rseq),
    // A timed wait goes on after a stop.
    allow(sysno::restart_syscall),
    // Where the host's vDSO cannot serve.
    allow(sysno::clock_gettime),
    allow(sysno::getcpu),
    // Messages, the log, and the descriptors that messages carry.
    allow(sysno::read),
    allow(sysno::write),
    allow_if(sysno::sendmsg, &[none_of_bits(2, !flags(libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT))]),
    allow_if(sysno::recvmsg, &[none_of_bits(2, !flags(libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT))]),
    allow(sysno::close),
    // A filter cannot read the flags of clone3, so the C library must fall back on clone.
    fail(sysno::clone3, ENOSYS),
    // What the libraries set up for a new thread, and do without.
    fail(sysno::set_robust_list, ENOSYS),
    fail(sysno::sigaltstack, ENOSYS),
    fail(sysno::rt_sigaction, ENOSYS),
    fail(sysno::prctl, ENOSYS),
    // The C library asks for these when it looks for a thread's stack, and fails hard without them.
    allow(sysno::sched_getaffinity),
    allow(sysno::gettid),
];

const NOTIFY_RECEIVE: u32 = 0xc050_2100;
const NOTIFY_SEND: u32 = 0xc018_2101;
const NOTIFY_IS_VALID: u32 = 0x4008_2102;
const NOTIFY_ADD_DESCRIPTOR: u32 = 0x4018_2103;
const NOTIFY_SET_FLAGS: u32 = 0x4008_2104;

pub const SENTRY: &[Rule] = &[
    // Approving the stubs' ordered calls, and asking whether inotify or a pipe holds anything.
    allow_if(
        sysno::ioctl,
        &[one_of(
            1,
            &[
                NOTIFY_RECEIVE,
                NOTIFY_SEND,
                NOTIFY_IS_VALID,
                NOTIFY_ADD_DESCRIPTOR,
                NOTIFY_SET_FLAGS,
                libc::FIONREAD as u32,
            ],
        )],
    ),
    // Guest memory. Only stubs are in the Sentry's PID namespace.
    allow(sysno::process_vm_readv),
    allow(sysno::process_vm_writev),
    // Interrupting, ending and reaping stubs.
    allow(sysno::kill),
    allow(sysno::tgkill),
    allow(sysno::wait4),
    // Workers ask for short time slices.
    allow(sysno::sched_setattr),
    // The monitor waits for descriptors and timers.
    allow(sysno::epoll_ctl),
    allow(sysno::epoll_pwait),
    allow(sysno::timerfd_settime),
    // The readiness of the caller's streams.
    allow(sysno::ppoll),
    // Ending one direction of a stream that the network gofer has connected. No call here could connect it again.
    allow_if(sysno::shutdown, &[one_of(1, &[flags(libc::SHUT_WR)])]),
    // Shared memory, and tmpfs files that are mapped.
    allow(sysno::memfd_create),
    // The contents of files that the gofer has opened.
    allow(sysno::pread64),
    allow(sysno::pwrite64),
    allow(sysno::pwritev2),
    allow(sysno::lseek),
    allow(sysno::fstat),
    allow(sysno::ftruncate),
    allow(sysno::fallocate),
    allow(sysno::fsync),
    allow(sysno::fdatasync),
    // Guests' locks, mirrored on the host; and the access mode of a stream.
    allow(sysno::flock),
    allow_if(
        sysno::fcntl,
        &[one_of(
            1,
            &[flags(libc::F_OFD_SETLK), flags(libc::F_OFD_GETLK), flags(libc::F_GETFL), flags(libc::F_GETFD)],
        )],
    ),
    // The resolution of the clocks that guests read.
    allow(sysno::clock_getres),
    // Guests' random bytes.
    allow(sysno::getrandom),
    // malloc looks for its settings in /proc and /sys.
    fail(sysno::openat, EACCES),
];

pub const SENTRY_WITH_PTRACE: &[Rule] = &[
    // Stopping stubs at each syscall, and reading and setting their registers.
    allow(sysno::ptrace),
];

pub const GOFER: &[Rule] = &[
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
    // Extended attributes.
    allow(sysno::getxattr),
    allow(sysno::setxattr),
    allow(sysno::listxattr),
    allow(sysno::removexattr),
    // New channels to the Sentry.
    allow(sysno::pipe2),
    allow_if(sysno::socketpair, &[one_of(0, &[flags(libc::AF_UNIX)])]),
];

const SOCKET_KIND: u32 = 0xf;

pub const NETWORK_GOFER: &[Rule] = &[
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
    // The outcome of a connection; and no delay, keep-alive, reuse, dual stack, broadcast and error reports.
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
            one_of(0, &[flags(libc::AF_UNIX)]),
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
    // For the supervisor to take an event.
    allow(sysno::ppoll),
    allow_if(sysno::fcntl, &[one_of(1, &[flags(libc::F_GETFD), flags(libc::F_GETFL)])]),
    // The ids of DNS queries, and the keys of TLS.
    allow(sysno::getrandom),
    // malloc looks for its settings in /proc and /sys.
    fail(sysno::openat, EACCES),
];
