//! The record of a tmpfs inode.

use super::DataRecord;
use crate::checkpoint::*;
use crate::fs::tmpfs::Store;
use crate::fs::tmpfs::data::Data;
use crate::fs::tmpfs::layer::{Lower, Origin};
use crate::fs::tmpfs::node::{Body, Node, UpperState};
use crate::prelude::*;
use crate::vfs::{AttributesRecord, InodeId, restore_inode, restore_kind};
use abi::file::{FileKind, PATH_MAX, Seals};
use hashbrown::HashSet;
use std::any::Any;

#[derive(Serialize, Deserialize)]
pub struct NodeRecord {
    store: Ref,
    ino: u64,
    /// The `S_IFMT` bits.
    kind: u32,
    /// The inode below the layer that it comes from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lower: Option<Ref>,
    /// While it is unchanged: the directory and the name that it was found under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    found_as: Option<(Ref, ByteBuf)>,
    /// `None` while it is unchanged.
    own: Option<OwnRecord>,
}

#[derive(Serialize, Deserialize)]
struct OwnRecord {
    stat: AttributesRecord,
    /// `None` while they are the lower inode's.
    xattrs: Option<Vec<(ByteBuf, ByteBuf)>>,
    body: BodyRecord,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum BodyRecord {
    /// Oldest first. An entry without an inode is a whiteout.
    Directory(Vec<(ByteBuf, Option<Ref>)>),
    /// Without `data`, the bytes are the lower inode's. `reserved` is what shared memory is charged in advance.
    Regular {
        data: Option<DataRecord>,
        seals: u32,
        reserved: u64,
    },
    Symlink(ByteBuf),
    Special,
}

/// In the context of a `Loader`: the directories that have a name or are a root. None may have two.
#[derive(Default)]
pub struct Named(pub HashSet<usize>);

fn is_name(name: &[u8]) -> bool {
    (1..=255).contains(&name.len())
        && !matches!(name, b"." | b"..")
        && !name.iter().any(|byte| matches!(byte, 0 | b'/'))
}

impl Node {
    fn save_body(self: &Arc<Self>, body: &Body, saver: &mut Saver) -> Result<BodyRecord> {
        Ok(match body {
            Body::Directory(entries) => {
                let entries = entries.read().in_order().into_iter();
                BodyRecord::Directory(
                    entries.map(|(name, node)| (name.into(), node.map(|it| saver.object(&it)))).collect(),
                )
            }
            Body::Regular(contents) => {
                let contents = contents.read();
                let (data, shared) = contents.data.as_ref().map(|data| data.save(saver)).transpose()?.unzip();
                if let Some((all, node)) = shared.zip(Some(self.clone())) {
                    saver.on_commit(move || {
                        let mut contents = node.contents().map(|contents| contents.write());
                        contents
                            .as_mut()
                            .and_then(|it| it.data.as_mut())
                            .into_iter()
                            .for_each(|data| data.share(all.clone(), &node.store));
                    });
                }
                let reserved = contents.reservation.as_ref().map_or(0, |charge| charge.bytes());
                BodyRecord::Regular { data, seals: contents.seals.bits(), reserved }
            }
            Body::Symlink(target) => BodyRecord::Symlink(target.clone().into()),
            Body::Special => BodyRecord::Special,
        })
    }

    fn restore_own(
        self: &Arc<Self>,
        OwnRecord { stat, xattrs, body }: OwnRecord,
        loader: &mut Loader,
    ) -> Result<()> {
        let attributes = stat.restore()?;
        let target = if let BodyRecord::Symlink(target) = &body { &target[..] } else { b"" };
        check(
            (attributes.kind, attributes.id) == (self.kind, self.id) && target.len() < PATH_MAX,
            "an inode is not valid",
        )?;
        let own = UpperState::new(&self.store, attributes, target, false).map_err(|_| out_of_memory())?;
        if let Some(xattrs) = xattrs {
            let all = xattrs.into_iter().map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
            own.metadata.write().set_xattrs(&self.store, all).map_err(|_| out_of_memory())?;
        }
        let node = self.clone();
        match (&self.own.get_or_init(|| own).body, body) {
            (Body::Directory(_), BodyRecord::Directory(entries)) => {
                loader.later(move |loader| node.restore_entries(entries, loader))
            }
            (Body::Regular(contents), BodyRecord::Regular { data, seals, reserved }) => {
                check(data.is_some() || self.lower.is_some(), "a file has no contents")?;
                let mut contents = contents.write();
                contents.data = data.map(|data| Data::restore(data, &self.store, loader)).transpose()?;
                let reserve = || self.store.space.charge(reserved).ok_or_else(out_of_memory);
                contents.reservation = (reserved > 0).then(reserve).transpose()?;
                let seals = Seals::from_bits_truncate(seals);
                // This seal leaves the writable mappings that the file has, so it waits until they are back.
                contents.seals = seals - Seals::FUTURE_WRITE;
                if seals.contains(Seals::FUTURE_WRITE) {
                    loader.finally(move |_| {
                        node.contents().inspect(|contents| contents.write().seals = seals);
                        Ok(())
                    });
                }
            }
            (Body::Symlink(_), BodyRecord::Symlink(_)) | (Body::Special, BodyRecord::Special) => {}
            _ => return Err(damaged("an inode is not valid")),
        }
        Ok(())
    }

    fn restore_entries(&self, entries: Vec<(ByteBuf, Option<Ref>)>, loader: &mut Loader) -> Result<()> {
        for (name, child) in entries {
            let child = loader.optional::<Self>(child)?;
            let is_valid = child.as_ref().is_none_or(|child| {
                Arc::ptr_eq(&child.store, &self.store)
                    && child.own.get().is_some()
                    && (child.kind != FileKind::Directory
                        || loader.context.state::<Named>().0.insert(Arc::as_ptr(child).addr()))
            });
            check(is_valid && is_name(&name), "a directory's entry is not valid")?;
            self.entries().or_errno(ENOTDIR)?.write().set(&name, child).map_err(|_| out_of_memory())?;
        }
        Ok(())
    }
}

impl Save for Node {
    const KIND: &'static str = "tmpfs_inode";
    type Record = NodeRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let origin = self
            .lower
            .as_ref()
            .and_then(|it| it.origin.lock().as_ref().map(|it| (it.parent.clone(), it.name.to_vec())));
        let lower = self.lower.as_ref().map(|lower| lower.inode.clone().save(saver)).transpose()?;
        let save_own = |own: &UpperState| -> Result<_> {
            let body = self.save_body(&own.body, saver)?;
            let metadata = own.metadata.read();
            let xattrs = metadata
                .xattrs
                .clone()
                .map(|all| all.into_iter().map(|(name, value)| (name.into(), value.into())).collect());
            Ok(OwnRecord { stat: metadata.attributes.into(), xattrs, body })
        };
        let own = self.own.get().map(|own| &**own).map(save_own).transpose()?;
        let found_as = origin.map(|(parent, name)| (saver.object(&parent), name.into()));
        Ok(NodeRecord {
            store: saver.object(&self.store),
            ino: self.id.number,
            kind: self.kind as u32,
            lower,
            found_as,
            own,
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let (store, kind) = (loader.object::<Store>(record.store)?, restore_kind(record.kind)?);
        let restore_origin = |(parent, name): (Ref, ByteBuf)| -> Result<_> {
            let parent = loader.object::<Self>(parent)?;
            check(is_name(&name) && Arc::ptr_eq(&parent.store, &store), "an inode's name is not valid")?;
            Ok(Origin { parent, name: name.into_vec().into() })
        };
        let origin = record.found_as.map(restore_origin).transpose()?;
        let lower = record.lower.map(|lower| restore_inode(lower, loader)).transpose()?;
        let is_valid = lower.as_ref().map_or(record.own.is_some(), |lower| {
            let is_layer = (&**lower as &dyn Any).downcast_ref::<Self>().is_some_and(|it| it.lower.is_some());
            lower.kind() == kind && store.layer.is_some() && !is_layer
        });
        check(is_valid && kind != FileKind::Anonymous, "an inode is not valid")?;
        let node = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            id: InodeId::new(store.device, record.ino),
            store,
            kind,
            lower: lower.map(|inode| Lower { inode, origin: Mutex::new(origin) }),
            own: Default::default(),
        });
        node.store.layer.iter().for_each(|layer| layer.adopt(&node));
        record.own.map(|own| node.restore_own(own, loader)).transpose()?;
        Ok(node)
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.found_as.as_ref().map(|(parent, _)| *parent)
    }
}
