//! File capabilities, which are stored with the kernel's id of the root user whose namespace they count in.

use super::{VfsCaller, VfsPath};
use crate::auth::{Credentials, UserNamespace};
use crate::prelude::*;
use abi::capability::FileCaps;

fn count_in(capabilities: FileCaps, namespace: &UserNamespace) -> bool {
    let mut ancestry = std::iter::successors(Some(namespace), |it| it.parent().map(|parent| &**parent));
    ancestry.any(|namespace| namespace.is_root(capabilities.root))
}

/// What a program's file offers to `who`.
pub fn for_exec(who: &Credentials, program: &VfsPath) -> SysResult<Option<FileCaps>> {
    let stored = program.inode().capabilities().map(|value| FileCaps::parse(&value).or_errno(EINVAL));
    Ok(stored.transpose()?.filter(|capabilities| count_in(*capabilities, &who.namespace)))
}

/// The value to store for one that the task gave.
pub(super) fn from_user(task: &dyn VfsCaller, mut capabilities: FileCaps) -> SysResult<Vec<u8>> {
    capabilities.root = task.credentials().namespace.uids.to_kernel_id(capabilities.root).or_errno(EINVAL)?;
    Ok(capabilities.encode())
}

/// A stored value as the task sees it.
pub(super) fn to_user(task: &dyn VfsCaller, value: &[u8]) -> SysResult<Vec<u8>> {
    let (who, stored) = (task.credentials(), FileCaps::parse(value).or_errno(EINVAL)?);
    let root = who.namespace.uids.to_namespace_id(stored.root);
    let root = root.or_else(|| count_in(stored, &who.namespace).then_some(0)).or_errno(EOVERFLOW)?;
    Ok(FileCaps { root, ..stored }.encode())
}
