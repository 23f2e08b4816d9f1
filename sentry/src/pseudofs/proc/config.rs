//! /proc/config.gz: which of Linux's optional parts this kernel has, for the scripts that check before they start.

use super::ProcSubject;
use crate::kernel::RELEASE;
use crate::kernel::prelude::*;
use zerocopy::IntoBytes;

const PRESENT: &str = "64BIT X86 X86_64 SMP MMU NUMA MULTIUSER SYSVIPC POSIX_MQUEUE CROSS_MEMORY_ATTACH \
    HIGH_RES_TIMERS POSIX_TIMERS IKCONFIG IKCONFIG_PROC NAMESPACES UTS_NS IPC_NS USER_NS PID_NS NET_NS \
    SYSFS_SYSCALL FUTEX FUTEX_PI EPOLL SIGNALFD TIMERFD EVENTFD SHMEM AIO ADVISE_SYSCALLS MEMBARRIER KCMP CHECKPOINT_RESTORE \
    SECCOMP SECCOMP_FILTER BINFMT_ELF BINFMT_SCRIPT COREDUMP ELF_CORE NET UNIX INET IPV6 IP_MULTICAST TTY \
    UNIX98_PTYS FILE_LOCKING FSNOTIFY DNOTIFY INOTIFY_USER PROC_FS PROC_SYSCTL PROC_PAGE_MONITOR PROC_CHILDREN \
    CGROUPS CGROUP_SCHED CFS_BANDWIDTH CGROUP_PIDS MEMCG CGROUP_BPF BPF_SYSCALL OVERLAY_FS \
    VETH BRIDGE DUMMY NETFILTER NF_CONNTRACK NF_NAT NF_TABLES NF_TABLES_INET NFT_COMPAT NFT_NAT NFT_MASQ \
    NETFILTER_XT_MATCH_ADDRTYPE NETFILTER_XT_MATCH_CONNTRACK NETFILTER_XT_MARK NETFILTER_XT_TARGET_MASQUERADE \
    SYSFS TMPFS TMPFS_XATTR FS_POSIX_ACL TMPFS_POSIX_ACL \
    MEMFD_CREATE CACHESTAT_SYSCALL SECURITY SECURITY_NETWORK SECURITY_PATH SECURITY_LANDLOCK";
/// The options that are reported as not set: those that programs most often ask about.
const ABSENT: &str = "MODULES IA32_EMULATION X86_X32_ABI MODIFY_LDT_SYSCALL TIME_NS RSEQ \
    IO_URING USERFAULTFD PERF_EVENTS KEYS AUDIT SWAP KSM HUGETLBFS BLOCK FANOTIFY QUOTA \
    FUSE_FS PACKET BRIDGE_NETFILTER IP_NF_IPTABLES_LEGACY IP_SET VXLAN TUN KVM";

pub fn compressed(_: &Task, _: &ProcSubject) -> SysResult<Vec<u8>> {
    let heading = format!("#\n# Linux/x86 {RELEASE} Kernel Configuration\n#\n");
    let present = PRESENT.split(' ').map(|name| format!("CONFIG_{name}=y\n"));
    let absent = ABSENT.split(' ').map(|name| format!("# CONFIG_{name} is not set\n"));
    Ok(gzip([heading].into_iter().chain(present).chain(absent).collect::<String>().as_bytes()))
}

/// One stored block, which holds up to 64 KiB.
fn gzip(text: &[u8]) -> Vec<u8> {
    const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3];
    const LAST_STORED_BLOCK: u8 = 1;
    let shift = |sum: u32, _| (sum >> 1) ^ ((sum & 1) * 0xedb8_8320);
    let checksum = !text.iter().fold(!0, |sum, byte| (0..8).fold(sum ^ u32::from(*byte), shift));
    let length = text.len() as u16;
    [
        &HEADER[..],
        &[LAST_STORED_BLOCK],
        [length, !length].as_bytes(),
        text,
        [checksum, length.into()].as_bytes(),
    ]
    .concat()
}
