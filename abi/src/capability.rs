//! Capabilities.

bitflags::bitflags! {
    /// A set of capabilities. `from_name` takes the names without `CAP_`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Caps: u64 {
        const CHOWN = 1 << 0;
        const DAC_OVERRIDE = 1 << 1;
        const DAC_READ_SEARCH = 1 << 2;
        const FOWNER = 1 << 3;
        const FSETID = 1 << 4;
        const KILL = 1 << 5;
        const SETGID = 1 << 6;
        const SETUID = 1 << 7;
        const SETPCAP = 1 << 8;
        const LINUX_IMMUTABLE = 1 << 9;
        const NET_BIND_SERVICE = 1 << 10;
        const NET_BROADCAST = 1 << 11;
        const NET_ADMIN = 1 << 12;
        const NET_RAW = 1 << 13;
        const IPC_LOCK = 1 << 14;
        const IPC_OWNER = 1 << 15;
        const SYS_MODULE = 1 << 16;
        const SYS_RAWIO = 1 << 17;
        const SYS_CHROOT = 1 << 18;
        const SYS_PTRACE = 1 << 19;
        const SYS_PACCT = 1 << 20;
        const SYS_ADMIN = 1 << 21;
        const SYS_BOOT = 1 << 22;
        const SYS_NICE = 1 << 23;
        const SYS_RESOURCE = 1 << 24;
        const SYS_TIME = 1 << 25;
        const SYS_TTY_CONFIG = 1 << 26;
        const MKNOD = 1 << 27;
        const LEASE = 1 << 28;
        const AUDIT_WRITE = 1 << 29;
        const AUDIT_CONTROL = 1 << 30;
        const SETFCAP = 1 << 31;
        const MAC_OVERRIDE = 1 << 32;
        const MAC_ADMIN = 1 << 33;
        const SYSLOG = 1 << 34;
        const WAKE_ALARM = 1 << 35;
        const BLOCK_SUSPEND = 1 << 36;
        const AUDIT_READ = 1 << 37;
        const PERFMON = 1 << 38;
        const BPF = 1 << 39;
        const CHECKPOINT_RESTORE = 1 << 40;
    }
}

/// The extended attribute that holds a file's capabilities.
pub const XATTR_NAME: &[u8] = b"security.capability";

/// `struct vfs_ns_cap_data`, decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileCaps {
    pub permitted: Caps,
    pub inheritable: Caps,
    pub is_effective: bool,
    /// They count only in a user namespace whose root this is, and in those below it.
    pub root: u32,
}

const EFFECTIVE: u32 = 1;
const REVISION_2: u32 = 0x0200_0000;
const REVISION_3: u32 = 0x0300_0000;

impl FileCaps {
    /// In revision 2, unless `root` needs revision 3.
    pub fn encode(self) -> Vec<u8> {
        let (revision, count) = if self.root == 0 { (REVISION_2, 5) } else { (REVISION_3, 6) };
        let [low, high] =
            [0, 32].map(|shift| [self.permitted, self.inheritable].map(|set| (set.bits() >> shift) as u32));
        let words = [revision | u32::from(self.is_effective), low[0], low[1], high[0], high[1], self.root];
        words.into_iter().take(count).flat_map(u32::to_le_bytes).collect()
    }

    /// Reads revision 2 or 3.
    pub fn parse(value: &[u8]) -> Option<Self> {
        let (words, []) = value.as_chunks() else { return None };
        let word = |index: usize| words.get(index).map(|word| u32::from_le_bytes(*word));
        let set =
            |low| Some(Caps::from_bits_truncate(u64::from(word(low)?) | u64::from(word(low + 2)?) << 32));
        let root = match (word(0)? & !EFFECTIVE, words.len()) {
            (REVISION_2, 5) => 0,
            (REVISION_3, 6) => word(5)?,
            _ => return None,
        };
        Some(Self { permitted: set(1)?, inheritable: set(2)?, is_effective: word(0)? & EFFECTIVE != 0, root })
    }
}
