//! Building blocks that know nothing of tasks or files.

mod budget;
pub mod clock;
mod id;
mod io;
mod unsupported;
mod wait;

pub use budget::{Budget, Charge, PerUser, Quota};
pub use id::{ObjectId, ObjectIds};
pub use io::{SCRATCH_SIZE, Sink, Source, in_steps, with_scratch, with_whole_buffer};
pub use unsupported::unsupported;
pub use wait::{Notify, WaitError, WaitQueue, Watch, Watcher};

pub type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;
