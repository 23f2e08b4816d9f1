//! The records of an image and of its inodes. The supervisor has checked that it is the same image.

use super::{Erofs, Node, Store};
use crate::checkpoint::*;
use crate::config::ImageFiles;
use crate::prelude::*;
use abi::file::DeviceId;

#[derive(Serialize, Deserialize)]
pub struct StoreRecord {
    dev: u64,
}

impl Save for Store {
    const KIND: &'static str = "image";
    type Record = StoreRecord;

    fn save(self: &Arc<Self>, _: &mut Saver) -> Result<Self::Record> {
        Ok(StoreRecord { dev: self.device.encode() })
    }

    /// The `Loader`'s context has the image as an `Option<ImageFiles>`.
    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let files = loader.context.state::<Option<ImageFiles>>().take();
        let store = Self::new(
            DeviceId::decode(record.dev),
            files.ok_or_else(|| Error("the snapshot needs its image".into()))?,
        )?;
        loader.context.get::<&platform::Platform>().allow_inheriting(&store.blobs);
        Ok(store)
    }
}

#[derive(Serialize, Deserialize)]
pub struct NodeRecord {
    image: Ref,
    nid: u64,
}

impl Save for Node {
    const KIND: &'static str = "erofs_inode";
    type Record = NodeRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(NodeRecord { image: saver.object(&self.store), nid: self.inode.nid })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        loader
            .object::<Store>(record.image)?
            .node(record.nid)
            .map_err(|_| damaged("the image lacks one of its files"))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ErofsRecord {
    root: Ref,
}

impl Save for Erofs {
    const KIND: &'static str = "erofs";
    type Record = ErofsRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(ErofsRecord { root: saver.object(&self.root) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { root: loader.object(record.root)? }))
    }
}

pub struct ErofsRestorer;

impl crate::vfs::Restorer for ErofsRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn crate::vfs::Inode>>> {
        Ok(loader.object_if::<Node>(number)?.map(|it| it as _))
    }

    fn file_system(
        &self,
        number: Ref,
        loader: &mut Loader,
    ) -> Result<Option<Arc<dyn crate::vfs::FileSystem>>> {
        Ok(loader.object_if::<Erofs>(number)?.map(|it| it as _))
    }
}
