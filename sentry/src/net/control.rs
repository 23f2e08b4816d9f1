//! Control messages: the ancillary data of sendmsg(2) and recvmsg(2).

use super::options::TimeUnit;
use super::unix::Rights;
use crate::caller::ProcessKey;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::raw::net::{SO_TIMESTAMP_OLD, SO_TIMESTAMPNS_OLD};
use abi::socket::*;
use abi::time::{Timespec, Timeval};
use std::time::Duration;
use zerocopy::{FromBytes, IntoBytes};

/// `optmem_max`: the most control data that one call may pass.
pub const MAX_CONTROL: usize = 128 << 10;
/// `SCM_MAX_FD`
const MAX_DESCRIPTORS: usize = 253;
const SCM_PIDFD: i32 = 4;
const HEADER: usize = size_of::<ControlHeader>();
const ALIGNMENT: usize = size_of::<u64>();

#[derive(Default)]
pub struct Ancillary {
    pub rights: Option<Arc<Rights>>,
    pub credentials: Option<PeerCredentials>,
    /// Who sent it, for `SCM_PIDFD`.
    pub(super) sender: Option<ProcessKey>,
    /// When it arrived, by the wall clock.
    pub(super) time: Option<(Duration, TimeUnit)>,
    /// Control messages of levels other than `SOL_SOCKET`, each with its level and kind.
    pub(super) others: Vec<(i32, i32, Vec<u8>)>,
}

/// The level, kind and data of each message.
fn split(mut bytes: &[u8]) -> SysResult<Vec<(i32, i32, &[u8])>> {
    let mut messages = Vec::new();
    while let Ok((header, _)) = ControlHeader::read_from_prefix(bytes) {
        let length = header.length as usize;
        messages.push((header.level, header.kind, bytes.get(HEADER..length).or_errno(EINVAL)?));
        bytes = bytes.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
    }
    Ok(messages)
}

/// Checks `SCM_CREDENTIALS`: a task may send only its own ids, unless it is privileged. Returns them in the kernel's
/// ids.
fn check_credentials(task: &dyn VfsCaller, claim: PeerCredentials) -> SysResult<PeerCredentials> {
    let (uid, gid) = (task.uid_from_user(claim.uid)?, task.gid_from_user(claim.gid)?);
    let (credentials, pid) = (task.credentials(), task.pid_from_user(claim.pid));
    for (is_own, namespace, capability) in [
        (pid == Ok(task.pid()), task.pid_namespace().ns.owner(), Caps::SYS_ADMIN),
        (credentials.uid.includes(uid), &credentials.namespace, Caps::SETUID),
        (credentials.gid.includes(gid), &credentials.namespace, Caps::SETGID),
    ] {
        if !is_own {
            credentials.require_in(namespace, capability)?;
        }
    }
    let pid = pid.ok().filter(|pid| task.task_exists(*pid)).or_errno(ESRCH)?;
    Ok(PeerCredentials { pid, uid, gid })
}

/// Translates the credentials into `task`'s namespaces.
pub fn credentials_to_user(
    task: &dyn VfsCaller,
    PeerCredentials { pid, uid, gid }: PeerCredentials,
) -> PeerCredentials {
    PeerCredentials { pid: task.pid_to_user(pid), uid: task.uid_to_user(uid), gid: task.gid_to_user(gid) }
}

impl Ancillary {
    pub fn parse(task: &dyn crate::net::NetCaller, bytes: &[u8]) -> SysResult<Self> {
        let (mut files, mut credentials, mut others) = (Vec::new(), None, Vec::new());
        for message in split(bytes)? {
            match message {
                (SOL_SOCKET, SCM_RIGHTS, data) => {
                    let (numbers, _) = data.as_chunks();
                    if files.len() + numbers.len() > MAX_DESCRIPTORS {
                        return err(EINVAL);
                    }
                    for number in numbers {
                        files.push(task.files().get_any(Fd(i32::from_ne_bytes(*number)))?);
                    }
                }
                (SOL_SOCKET, SCM_CREDENTIALS, data) => {
                    let claim = PeerCredentials::read_from_bytes(data).or_errno(EINVAL)?;
                    credentials = Some(check_credentials(task, claim)?);
                }
                (SOL_SOCKET, ..) => return err(EINVAL),
                (level, kind, data) => others.push((level, kind, data.to_vec())),
            }
        }
        let rights = if files.is_empty() { None } else { Some(Rights::new(task, files)?) };
        Ok(Self { rights, credentials, sender: None, time: None, others })
    }

    /// Lays it out for a buffer of `room` bytes, and gives the task the descriptors that fit there.
    pub fn deliver(
        self,
        task: &dyn VfsCaller,
        room: usize,
        flags: MessageFlags,
        open_pidfd: impl FnOnce(ProcessKey) -> SysResult<Fd>,
    ) -> Layout {
        let mut layout = Layout { bytes: Vec::new(), room, is_cut: false };
        match self.time {
            Some((time, TimeUnit::Micros)) => {
                layout.add(SO_TIMESTAMP_OLD as i32, Timeval::from(time).as_bytes())
            }
            Some((time, TimeUnit::Nanos)) => {
                layout.add(SO_TIMESTAMPNS_OLD as i32, Timespec::from(time).as_bytes())
            }
            None => {}
        }
        for (level, kind, data) in &self.others {
            layout.add_at(*level, *kind, data);
        }
        if let Some(credentials) = self.credentials {
            layout.add(SCM_CREDENTIALS, credentials_to_user(task, credentials).as_bytes());
        }
        if let Some(rights) = self.rights {
            let (files, table) = (rights.files(), task.files());
            let fitting = (room - layout.bytes.len()).saturating_sub(HEADER) / size_of::<Fd>();
            let install = |file: &Arc<crate::vfs::File>| {
                table.insert(task, file.clone(), flags.contains(MessageFlags::CMSG_CLOEXEC))
            };
            let fds: Vec<Fd> = files.iter().take(fitting).map_while(|file| install(file).ok()).collect();
            layout.is_cut |= fds.len() < files.len();
            if !fds.is_empty() {
                layout.add(SCM_RIGHTS, fds.as_bytes());
            }
        }
        match self.sender {
            Some(_) if room - layout.bytes.len() < HEADER + size_of::<Fd>() => layout.is_cut = true,
            Some(sender) => {
                let number = open_pidfd(sender).map_or_else(|error| -error.raw(), |fd| fd.0);
                layout.add(SCM_PIDFD, number.as_bytes())
            }
            None => {}
        }
        layout
    }
}

pub struct Layout {
    pub bytes: Vec<u8>,
    room: usize,
    /// `MSG_CTRUNC`
    pub is_cut: bool,
}

impl Layout {
    fn add(&mut self, kind: i32, data: &[u8]) {
        self.add_at(SOL_SOCKET, kind, data);
    }

    fn add_at(&mut self, level: i32, kind: i32, data: &[u8]) {
        let length = (HEADER + data.len()).min(self.room - self.bytes.len());
        self.is_cut |= length < HEADER + data.len();
        if length >= HEADER {
            self.bytes.extend(ControlHeader { length: length as u64, level, kind }.as_bytes());
            self.bytes.extend(&data[..length - HEADER]);
            self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT).min(self.room), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(room: usize) -> Layout {
        let mut layout = Layout { bytes: Vec::new(), room, is_cut: false };
        layout.add(1, b"abc");
        layout.add(2, b"defgh");
        layout
    }

    #[test]
    fn messages_are_padded_and_cut_to_the_room() {
        let whole = layout(100);
        assert_eq!((whole.bytes.len(), whole.is_cut), (48, false));
        assert_eq!(split(&whole.bytes).unwrap(), [(1, 1, &b"abc"[..]), (1, 2, b"defgh")]);
        let cut = layout(42);
        assert!(cut.is_cut);
        assert_eq!(split(&cut.bytes).unwrap()[1], (1, 2, &b"de"[..]));
        assert_eq!(layout(39).bytes.len(), 24);
    }

    #[test]
    fn a_length_outside_the_buffer_or_its_header_is_refused() {
        for length in [0, 15, 17, u64::MAX] {
            assert_eq!(split(ControlHeader { length, level: 1, kind: 1 }.as_bytes()), Err(EINVAL));
        }
    }
}
