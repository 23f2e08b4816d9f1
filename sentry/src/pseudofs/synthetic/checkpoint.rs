//! The records of generated file systems, their inodes and their open files.

use super::{Generated, Item, Node, Subject, Synthetic};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::vfs::{FileOps, FileSystem, Inode, InodeId, Restorer, VfsPath};
use abi::file::{DeviceId, OpenFlags};
use std::any::Any;
use std::marker::PhantomData;

const TEXT_KIND: &str = "generated_file";

#[derive(Serialize, Deserialize)]
pub struct NodeRecord<R> {
    dev: u64,
    /// Its directory, and its name there. The root has none.
    entry: Option<(Ref, ByteBuf)>,
    subject: R,
}

impl<S> Item<S> {
    /// What has this name in the directory, whether or not it exists now.
    fn child(&self, name: &[u8]) -> Option<&'static Self> {
        let (table, series) = self.entries();
        let fixed = table.iter().find(|(known, _)| known.as_bytes() == name).map(|(_, item)| item);
        fixed.or(if let Self::Named(names) = self {
            Some(&names.item)
        } else {
            series.map(|series| &series.item)
        })
    }
}

impl<S: Subject> Save for Node<S> {
    const KIND: &'static str = S::INODE_KIND;
    type Record = NodeRecord<S::Record>;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let entry = self.entry.as_ref().map(|(parent, name)| (saver.object(parent), name.to_vec().into()));
        Ok(NodeRecord { dev: self.id.device.encode(), entry, subject: self.subject.save(saver) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let subject = S::restore(record.subject, loader)?;
        let Some((parent, name)) = record.entry else {
            return Ok(Self::new(InodeId::new(DeviceId::decode(record.dev), 1), S::root(), subject, None));
        };
        let parent = loader.object::<Self>(parent)?;
        let missing =
            || Error(format!("this cloison's {} lacks {:?}", S::NAME, String::from_utf8_lossy(&name)));
        Ok(parent.child(&name, parent.item.child(&name).ok_or_else(missing)?, subject))
    }
}

#[derive(Serialize, Deserialize)]
pub struct SyntheticRecord {
    root: Ref,
}

impl<S: Subject> Save for Synthetic<S> {
    const KIND: &'static str = S::NAME;
    type Record = SyntheticRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(SyntheticRecord { root: saver.object(&self.root) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { root: loader.object(record.root)? }))
    }
}

#[derive(Serialize, Deserialize)]
struct GeneratedRecord {
    /// What later reads must agree with.
    text: Option<ByteBuf>,
}

impl<S: Subject> Generated<S> {
    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let text = self.text.lock().as_ref().map(|text| text.0.clone().into());
        saver.record(TEXT_KIND, &GeneratedRecord { text })
    }

    fn restore(node: Arc<Node<S>>, number: Ref, loader: &mut Loader) -> Result<Self> {
        let (GeneratedRecord { text }, budget) =
            (loader.record(number, TEXT_KIND)?, &Kernel::of(loader).budget);
        let charged = |text: ByteBuf| {
            budget.charge(text.len() as u64).map(|charge| Arc::new((text.into_vec(), charge)))
        };
        let text = text.map(|text| charged(text).ok_or_else(out_of_memory)).transpose()?;
        let file = Self { node: node.clone(), text: Mutex::new(text), changes: Arc::default() };
        if let (Item::Watched(_, _, listen), changes) = (node.item, file.changes.clone()) {
            // The subject's task may not have its namespaces yet. One that has exited has nothing more to report.
            loader.later(move |_| {
                listen(&node.subject).into_iter().for_each(|listener| _ = changes.set(listener));
                Ok(())
            });
        }
        Ok(file)
    }
}

/// The subject of any inode of this kind of file system.
pub fn subject_in<S: Subject>(location: &VfsPath) -> Result<S> {
    let node = (&**location.inode() as &dyn Any).downcast_ref::<Node<S>>();
    node.map(|node| node.subject.clone()).ok_or_else(|| damaged("an open file has the wrong inode"))
}

pub struct SyntheticRestorer<S>(pub PhantomData<fn() -> S>);

impl<S: Subject> Restorer for SyntheticRestorer<S> {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        Ok(loader.object_if::<Node<S>>(number)?.map(|it| it as _))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        Ok(loader.object_if::<Synthetic<S>>(number)?.map(|it| it as _))
    }

    fn file_ops(
        &self,
        number: Ref,
        (location, _): (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        match (location.inode().clone() as Arc<dyn Any + Send + Sync>).downcast::<Node<S>>() {
            Ok(node) if loader.kind(number)? == TEXT_KIND => {
                Ok(Some(Box::new(Generated::restore(node, number, loader)?)))
            }
            _ => Ok(None),
        }
    }
}
