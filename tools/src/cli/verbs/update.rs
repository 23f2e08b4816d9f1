//! `cloison update`

use crate::cli::Global;
use crate::container::Container;
use crate::oci;
use anyhow::Result;
use client::LinuxResources;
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
    /// The unused CPU time that may be spent above the quota
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_burst: Option<u64>,
    /// With 1, the container runs only when no other wants the CPU
    #[arg(long, value_name = "0|1")]
    cpu_idle: Option<i64>,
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
    blkio_weight: Option<u16>,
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
    fn resources(self) -> Result<LinuxResources> {
        let mut all = self.resources.as_deref().map(oci::load_resources).transpose()?.unwrap_or_default();
        let memory = all.memory_mut().get_or_insert_default();
        memory.set_limit(self.memory.or(memory.limit()));
        memory.set_swap(self.memory_swap.or(memory.swap()));
        memory.set_reservation(self.memory_reservation.or(memory.reservation()));
        let cpu = all.cpu_mut().get_or_insert_default();
        cpu.set_quota(self.cpu_quota.or(cpu.quota()));
        cpu.set_period(self.cpu_period.or(cpu.period()));
        cpu.set_burst(self.cpu_burst.or(cpu.burst()));
        cpu.set_idle(self.cpu_idle.or(cpu.idle()));
        cpu.set_shares(self.cpu_share.or(cpu.shares()));
        cpu.set_cpus(self.cpuset_cpus.or(cpu.cpus().clone()));
        cpu.set_mems(self.cpuset_mems.or(cpu.mems().clone()));
        let block_io = all.block_io_mut().get_or_insert_default();
        block_io.set_weight(self.blkio_weight.or(block_io.weight()));
        if let Some(limit) = self.pids_limit {
            all.pids_mut().get_or_insert_default().set_limit(limit);
        }
        Ok(all)
    }
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    let container = Container::open(&global.state_root(), &arguments.id)?;
    let resources = arguments.resources()?;
    container.connect()?.update(resources)?;
    Ok(0)
}
