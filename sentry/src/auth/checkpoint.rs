//! The records of credentials and of user namespaces.

use super::id_map::{Extent, IdMap, MAX_EXTENTS};
use super::ns_common::COST;
use super::ucounts::{MAX_NAMESPACES, Ucount, Ucounts};
use super::{Credentials, Ids, MAX_DEPTH, NamespaceKind, NsCommon, Security, UserNamespace};
use crate::base::{Budget, Charge};
use crate::checkpoint::*;
use abi::capability::Caps;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// As Linux's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65_536;

/// The `Loader`'s context has the kernel's budget as an `Arc<Budget>`, and this.
#[derive(Clone)]
pub struct InitialUserNamespace(pub Arc<UserNamespace>);

/// For the `Loader`'s context: restores what `Security::save` saved.
#[derive(Clone, Copy)]
pub struct RestoreSecurity(pub fn(Ref, &mut Loader) -> Result<Arc<dyn Security>>);

impl RestoreSecurity {
    pub fn optional(number: Option<Ref>, loader: &mut Loader) -> Result<Option<Arc<dyn Security>>> {
        number.map(|number| loader.context.get::<Self>().0(number, loader)).transpose()
    }
}

fn charge(loader: &Loader) -> Result<Charge> {
    loader.context.get::<Arc<Budget>>().charge(COST).ok_or_else(out_of_memory)
}

#[derive(Serialize, Deserialize)]
pub struct UserNamespaceRecord {
    number: u64,
    /// The initial namespace has none.
    parent: Option<Ref>,
    next_number: u64,
    /// Lines of /proc/PID/uid_map, with the initial namespace's ids outside.
    uid_map: Vec<[u32; 3]>,
    gid_map: Vec<[u32; 3]>,
    creator: u32,
    creator_had_setfcap: bool,
    allows_setgroups: bool,
    /// The limits that have been lowered, by the names of /proc/PID/ns.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    max_namespaces: BTreeMap<String, u32>,
}

fn kind_named(name: &str) -> Result<NamespaceKind> {
    let kind = NamespaceKind::ALL.into_iter().find(|kind| kind.name() == name);
    kind.ok_or_else(|| damaged("a kind of namespace is not known"))
}

fn restore_limits(ucounts: &Ucounts, limits: &BTreeMap<String, u32>) -> Result<()> {
    limits.iter().try_for_each(|(name, limit)| kind_named(name).map(|kind| ucounts.set_limit(kind, *limit)))
}

fn restore_map(lines: Vec<[u32; 3]>) -> Result<IdMap> {
    let is_valid = |&[inside, outside, count]: &[u32; 3]| inside.max(outside).checked_add(count).is_some();
    check(lines.len() <= MAX_EXTENTS && lines.iter().all(is_valid), "a map of ids is not valid")?;
    let extents: Box<[_]> =
        lines.into_iter().map(|[inside, outside, count]| Extent { inside, outside, count }).collect();
    Ok(if extents.is_empty() { IdMap::default() } else { IdMap(extents.into()) })
}

impl Save for UserNamespace {
    const KIND: &'static str = "user_namespace";
    type Record = UserNamespaceRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let lines = |map: &IdMap| map.extents().iter().map(|it| [it.inside, it.outside, it.count]).collect();
        let limits =
            NamespaceKind::ALL.into_iter().map(|kind| (kind.name().into(), self.ucounts.limit(kind)));
        Ok(UserNamespaceRecord {
            number: self.number,
            parent: self.parent().map(|parent| saver.object(parent)),
            next_number: self.next_number.load(Relaxed),
            uid_map: lines(&self.uids),
            gid_map: lines(&self.gids),
            creator: self.creator,
            creator_had_setfcap: self.creator_could_set_file_capabilities,
            allows_setgroups: *self.allows_setgroups.lock(),
            max_namespaces: limits.filter(|(_, limit)| *limit != MAX_NAMESPACES).collect(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let Some(parent) = loader.optional::<Self>(record.parent)? else {
            let InitialUserNamespace(initial) = loader.context.get();
            initial.next_number.store(record.next_number, Relaxed);
            return restore_limits(&initial.ucounts, &record.max_namespaces).map(|()| initial);
        };
        check(parent.ancestry().count() <= MAX_DEPTH + 1, "user namespaces nest too deeply")?;
        let ucounts = Ucounts::default();
        restore_limits(&ucounts, &record.max_namespaces)?;
        Ok(Arc::new(Self {
            number: record.number,
            ucounts,
            _ucount: Some(Ucount::regardless(&parent, record.creator, NamespaceKind::User)),
            next_number: parent.next_number.clone(),
            parent: Some(parent),
            uids: restore_map(record.uid_map)?,
            gids: restore_map(record.gid_map)?,
            creator: record.creator,
            creator_could_set_file_capabilities: record.creator_had_setfcap,
            allows_setgroups: record.allows_setgroups.into(),
            _charge: Some(charge(loader)?),
        }))
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.parent
    }
}

/// Part of the record of every namespace but a user namespace.
#[derive(Serialize, Deserialize)]
pub struct NsRecord {
    number: u64,
    owner: Ref,
    /// The user for whom it counts, and its kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ucount: Option<(u32, String)>,
}

impl NsRecord {
    pub fn new(ns: &NsCommon, saver: &mut Saver) -> Self {
        let ucount = ns.ucount.as_ref().map(|it| (it.creator, it.kind.name().into()));
        Self { number: ns.number, owner: saver.object(ns.owner()), ucount }
    }

    /// Whether it is the one that the new kernel has made already, and that is to be filled.
    pub fn is_initial(&self, kind: NamespaceKind) -> bool {
        self.number == kind.initial_number()
    }

    pub fn restore(&self, loader: &mut Loader) -> Result<NsCommon> {
        let owner = loader.object(self.owner)?;
        let count = |(creator, kind): &(u32, String)| {
            kind_named(kind).map(|kind| Ucount::regardless(&owner, *creator, kind))
        };
        Ok(NsCommon {
            number: self.number,
            ucount: self.ucount.as_ref().map(count).transpose()?,
            owner,
            _charge: Some(charge(loader)?),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct CredentialsRecord {
    user_namespace: Ref,
    program_namespace: Ref,
    /// Real, effective, saved and file system.
    uids: [u32; 4],
    gids: [u32; 4],
    groups: Vec<u32>,
    effective: u64,
    permitted: u64,
    inheritable: u64,
    bounding: u64,
    ambient: u64,
    securebits: u32,
    no_new_privs: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    landlock_domain: Option<Ref>,
}

impl Save for Credentials {
    const KIND: &'static str = "credentials";
    type Record = CredentialsRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let [uids, gids] = [self.uid, self.gid].map(|ids| [ids.real, ids.effective, ids.saved, ids.fs]);
        Ok(CredentialsRecord {
            user_namespace: saver.object(&self.namespace),
            program_namespace: saver.object(&self.program_namespace),
            uids,
            gids,
            groups: self.groups.clone(),
            effective: self.effective.bits(),
            permitted: self.permitted.bits(),
            inheritable: self.inheritable.bits(),
            bounding: self.bounding.bits(),
            ambient: self.ambient.bits(),
            securebits: self.secure_bits,
            no_new_privs: self.no_new_privileges,
            landlock_domain: self.security.clone().map(|it| it.save(saver)),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        check(
            record.groups.len() <= MAX_GROUPS && record.groups.is_sorted(),
            "a list of groups is not valid",
        )?;
        let [uid, gid] =
            [record.uids, record.gids].map(|[real, effective, saved, fs]| Ids { real, effective, saved, fs });
        Ok(Arc::new(Self {
            namespace: loader.object(record.user_namespace)?,
            program_namespace: loader.object(record.program_namespace)?,
            uid,
            gid,
            groups: record.groups,
            effective: Caps::from_bits_truncate(record.effective),
            permitted: Caps::from_bits_truncate(record.permitted),
            inheritable: Caps::from_bits_truncate(record.inheritable),
            bounding: Caps::from_bits_truncate(record.bounding),
            ambient: Caps::from_bits_truncate(record.ambient),
            secure_bits: record.securebits,
            no_new_privileges: record.no_new_privs,
            security: RestoreSecurity::optional(record.landlock_domain, loader)?,
        }))
    }
}
