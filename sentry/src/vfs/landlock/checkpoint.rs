//! The records of Landlock's rulesets and domains.

use super::{Domain, Handled, MAX_LAYERS, Ruleset};
use crate::auth::Security;
use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::{kernel_task, restore_inode};
use abi::landlock::{AccessFs, AccessNet, Scope};

#[derive(Serialize, Deserialize)]
pub struct RulesetRecord {
    handled_access_fs: u64,
    handled_access_net: u64,
    scoped: u64,
    files: Vec<(Ref, u64)>,
    ports: Vec<(u16, u64)>,
}

impl Save for Ruleset {
    const KIND: &'static str = "landlock_ruleset";
    type Record = RulesetRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let rules = self.rules.read().0.clone();
        let files = rules.files.into_values().map(|(inode, access)| Ok((inode.save(saver)?, access.bits())));
        Ok(RulesetRecord {
            handled_access_fs: self.handled.fs.bits(),
            handled_access_net: self.handled.net.bits(),
            scoped: self.handled.scoped.bits(),
            files: files.collect::<Result<_>>()?,
            ports: rules.ports.into_iter().map(|(port, access)| (port, access.bits())).collect(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let unknown = || damaged("a Landlock ruleset has an unknown right");
        let handled = Handled {
            fs: AccessFs::from_bits(record.handled_access_fs).ok_or_else(unknown)?,
            net: AccessNet::from_bits(record.handled_access_net).ok_or_else(unknown)?,
            scoped: Scope::from_bits(record.scoped).ok_or_else(unknown)?,
        };
        let ruleset = Arc::new(Self::new(&*kernel_task(loader), handled).map_err(|_| out_of_memory())?);
        for (port, access) in record.ports {
            ruleset.allow_port(port, AccessNet::from_bits_truncate(access)).map_err(|_| out_of_memory())?;
        }
        // An inode of /proc leads back to a task's credentials.
        let this = ruleset.clone();
        loader.later(move |loader| {
            record.files.into_iter().try_for_each(|(inode, access)| {
                let inode = restore_inode(inode, loader)?;
                this.allow_inode(inode, AccessFs::from_bits_truncate(access)).map_err(|_| out_of_memory())
            })
        });
        Ok(ruleset)
    }
}

#[derive(Serialize, Deserialize)]
pub struct DomainRecord {
    parent: Option<Ref>,
    ruleset: Ref,
}

impl Save for Domain {
    const KIND: &'static str = "landlock_domain";
    type Record = DomainRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(DomainRecord {
            parent: self.parent.as_ref().map(|it| saver.object(it)),
            ruleset: saver.object(&self.ruleset),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let parent = loader.optional::<Self>(record.parent)?;
        let depth = std::iter::successors(parent.as_ref(), |it| it.parent.as_ref()).count();
        check(depth < MAX_LAYERS, "a Landlock domain has too many layers")?;
        Ok(Arc::new(Self { parent, ruleset: loader.object(record.ruleset)? }))
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.parent
    }
}

/// For `RestoreSecurity`.
pub fn restore_domain(number: Ref, loader: &mut Loader) -> Result<Arc<dyn Security>> {
    Ok(loader.object::<Domain>(number)?)
}
