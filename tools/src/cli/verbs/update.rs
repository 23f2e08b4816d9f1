//! `cloison update`

use crate::cgroup::Resources;
use crate::cli::Global;
use crate::container::Container;
use crate::oci;
use crate::supervisor::requests::Request;
use anyhow::{Context, Result};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "Example:\n  cloison update --memory 1g --pids-limit 200 web"
)]
pub struct Arguments {
    /// A file that holds a linux.resources object, or - for standard input. Other options override it
    #[arg(short, long, value_name = "FILE")]
    resources: Option<PathBuf>,
    /// The limit on memory, or -1 for none
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory: Option<i64>,
    /// The limit on memory and swap together
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory_swap: Option<i64>,
    /// The memory that is reclaimed last
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory_reservation: Option<i64>,
    /// The CPU time allowed in each period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_quota: Option<i64>,
    /// The period of --cpu-quota
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_period: Option<u64>,
    /// The container's weight against others, for CPU time
    #[arg(long, value_name = "SHARES")]
    cpu_share: Option<u64>,
    /// The CPUs to run on
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// The memory nodes to use
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// The container's weight against others, for disks
    #[arg(long, value_name = "WEIGHT")]
    blkio_weight: Option<u64>,
    /// The limit on processes and threads
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,
    /// The container
    id: String,
}

fn parse_limit(text: &str) -> Result<i64, &'static str> {
    let size = crate::cgroup::parse_size(text).and_then(|size| size.try_into().ok());
    size.or((text == "-1").then_some(-1)).ok_or("expected a size such as 512m, or -1")
}

impl Arguments {
    fn resources(self) -> Result<Resources> {
        fn set<T>(field: &mut T, value: Option<T>) {
            value.into_iter().for_each(|value| *field = value);
        }
        let mut all = self.resources.as_deref().map(oci::load_resources).transpose()?.unwrap_or_default();
        set(&mut all.memory.limit, self.memory);
        set(&mut all.memory.swap, self.memory_swap);
        set(&mut all.memory.reservation, self.memory_reservation);
        set(&mut all.cpu.quota, self.cpu_quota);
        set(&mut all.cpu.period, self.cpu_period);
        set(&mut all.cpu.shares, self.cpu_share);
        set(&mut all.cpu.cpus, self.cpuset_cpus);
        set(&mut all.cpu.mems, self.cpuset_mems);
        set(&mut all.block_io.weight, self.blkio_weight);
        set(&mut all.pids.limit, self.pids_limit);
        Ok(all)
    }
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    let container = Container::open(&global.state_root(), &arguments.id)?;
    let resources = arguments.resources()?;
    let connection = container.connect()?;
    let outcome =
        container.record()?.cgroup.context("the container has no cgroup to limit")?.update(&resources);
    // A failed update may have changed some of the limits.
    connection.ask(&Request::Relimit { tasks: resources.task_limit().filter(|_| outcome.is_ok()) })?;
    outcome.map(|()| 0)
}
