//! `cloison events`

use super::output::print;
use crate::cli::Global;
use crate::container::Container;
use anyhow::{Context, Result, ensure};
use client::protocol::Stats;
use serde_json::json;
use std::time::{Duration, Instant};

/// How often the cgroup's count of OOM kills is read.
const OOM_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the figures once, and exit
    #[arg(long)]
    stats: bool,
    /// How often to print the figures
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// The container
    id: String,
}

pub fn run(global: &Global, Arguments { stats, interval, id }: Arguments) -> Result<u8> {
    ensure!(!interval.is_zero(), "--interval cannot be zero");
    let container = Container::open(&global.state_root(), &id)?;
    let client = container.connect()?;
    let cgroup = container.record()?.cgroup.context("the container has no cgroup to measure")?;
    let figures = || {
        let Stats { cpu, memory, pids } = client.stats()?;
        let data =
            json!({"cpu": cpu.unwrap_or_default(), "memory": memory.unwrap_or_default(), "pids": pids});
        anyhow::Ok(json!({"type": "stats", "id": id, "data": data}))
    };
    if stats {
        return print(figures()?);
    }
    let (mut kills, mut last_report) = (cgroup.oom_kills(), Instant::now());
    loop {
        std::thread::sleep(OOM_POLL_INTERVAL.min(interval));
        let (is_alive, now_killed) = (container.is_alive(), cgroup.oom_kills());
        if now_killed > std::mem::replace(&mut kills, now_killed) {
            print(json!({"type": "oom", "id": id}))?;
        }
        if !is_alive {
            return Ok(0);
        }
        // The request fails if the container is ending, which the next round notices.
        if last_report.elapsed() >= interval
            && let Ok(figures) = figures()
        {
            print(figures)?;
            last_report = Instant::now();
        }
    }
}
