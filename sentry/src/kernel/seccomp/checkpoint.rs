//! The records of guests' seccomp filters.

use super::{Filter, Instruction, Mode, Program};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use zerocopy::{FromBytes, IntoBytes};

#[derive(Serialize, Deserialize)]
pub struct FilterRecord {
    /// `struct sock_filter`s.
    program: ByteBuf,
    is_logged: bool,
    earlier: Option<Ref>,
}

impl Save for Filter {
    const KIND: &'static str = "seccomp_filter";
    type Record = FilterRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let (program, is_logged) = (self.program.instructions().as_bytes().to_vec().into(), self.is_logged);
        Ok(FilterRecord { program, is_logged, earlier: self.earlier.as_ref().map(|it| saver.object(it)) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let rows =
            record.program.chunks(size_of::<Instruction>()).map(|row| Instruction::read_from_bytes(row).ok());
        let program = rows.collect::<Option<Vec<_>>>().and_then(|rows| Program::new(&rows).ok());
        let program = program.ok_or_else(|| damaged("a seccomp filter is not valid"))?;
        let charge = Kernel::of(loader).budget.charge((size_of::<Self>() + program.size()) as u64);
        let (earlier, _charge) = (loader.optional(record.earlier)?, charge.ok_or_else(out_of_memory)?);
        Ok(Arc::new(Self { program, is_logged: record.is_logged, earlier, _charge }))
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.earlier
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ModeRecord {
    Disabled,
    Strict,
    /// The newest filter.
    Filter(Ref),
}

impl Mode {
    pub fn save(&self, saver: &mut Saver) -> ModeRecord {
        match self {
            Self::Off => ModeRecord::Disabled,
            Self::Strict => ModeRecord::Strict,
            Self::Filtered(filter) => ModeRecord::Filter(saver.object(filter)),
        }
    }

    pub fn restore(record: ModeRecord, loader: &mut Loader) -> Result<Self> {
        Ok(match record {
            ModeRecord::Disabled => Self::Off,
            ModeRecord::Strict => Self::Strict,
            ModeRecord::Filter(filter) => Self::Filtered(loader.object(filter)?),
        })
    }
}
